"""Finding the PTX in a cubin: an ELF file, in which `-lineinfo` leaves a copy for debuggers."""

import struct

from .ptx import Unsupported

PTX_SECTION = b".nv_debug_ptx_txt\0"


def extract_ptx(cubin: bytes) -> str:
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    entry_size, count, names_section = struct.unpack_from("<HHH", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + i * entry_size) for i in range(count)]
    _, names, _ = sections[names_section]
    for name, start, size in sections:
        if cubin.startswith(PTX_SECTION, names + name):
            return cubin[start : start + size].replace(b"\0", b"\n").decode()
    raise Unsupported("a cubin without PTX; compile with -lineinfo")
