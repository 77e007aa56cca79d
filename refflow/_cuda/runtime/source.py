"""The source of one kernel: a few definitions, then a template of `cuda_src/`."""

from __future__ import annotations

from typing import NamedTuple

from refflow._cuda.runtime import driver

BLOCK_THREADS = 256
PACK_BYTES = 16  # The most that a thread can load with one instruction.
BLOCKS_PER_MULTIPROCESSOR = 8  # The most that a multiprocessor can run at once.


class Source(NamedTuple):
    name: str
    text: str

    def load(self) -> driver.Function:
        return driver.function(self.text, self.name)


def instantiate(template: str, name: str, definitions: dict[str, object]) -> Source:
    name = f"{name}_kernel"
    lines = [f"#define {macro} {value}" for macro, value in {"KERNEL": name, **definitions}.items()]
    return Source(name, "\n".join([*lines, f'#include "{template}"\n']))


def full_grid() -> int:
    """Returns how many blocks keep the GPU busy. Kernels loop over any remaining work."""
    return driver.gpu().multiprocessors * BLOCKS_PER_MULTIPROCESSOR


def pieces(total: int, size: int) -> int:
    """Returns how many pieces of `size` it takes to cover `total`."""
    return -(-total // size)
