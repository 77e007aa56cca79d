"""Read a cubin on stdin, and build the shared library that the one argument names."""

import os
import subprocess
import sys

# The driver runs this folder as a script, from the folder in which it was installed.
INSTALLED = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
sys.path[0] = INSTALLED

from translator.cubin import extract_ptx  # noqa: E402
from translator.module import translate  # noqa: E402
from translator.ptx import Unsupported, parse  # noqa: E402

# Integers wrap, memory has no type, and each instruction rounds for itself.
FLAGS = "-Og -w -fwrapv -fno-strict-aliasing -ffp-contract=off -fno-math-errno -pipe -shared -fPIC"


def build(source: str, library: str) -> None:
    draft = f"{library}.{os.urandom(8).hex()}"
    inputs = [f"-I{INSTALLED}/driver", "-xc", "-", "-xnone", f"{INSTALLED}/libcuda.so.1", "-lm"]
    subprocess.run(["cc", *FLAGS.split(), *inputs, "-o", draft], input=source.encode(), check=True)
    os.replace(draft, library)  # atomic, for other processes that load the same module


try:
    build(translate(parse(extract_ptx(sys.stdin.buffer.read()))), sys.argv[1])
except Unsupported as error:
    sys.exit(f"stand-in GPU: not supported: {error}")
