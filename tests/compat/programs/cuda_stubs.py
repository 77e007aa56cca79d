"""Lets the CPU kernels of torchvision and torchaudio load beside PyTorch's CPU build.

Their wheels are linked against CUDA's libraries too. Empty libraries take the place of those.
"""

import ctypes
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

# The pattern of the symbols that each library must define.
LIBRARIES = {
    "libcudart.so.13": r"(\w+)@libcudart\.so\.13",
    "libc10_cuda.so": r"\b_ZNK?3c104cuda\w+",
    "libtorch_cuda.so": r"\b_ZN2at4cuda\w+|\b\w*torch_\w*cuda\w*",
}


def load():
    import torch

    if torch.version.cuda:
        return
    specs = filter(None, map(importlib.util.find_spec, ("torchvision", "torchaudio")))
    extensions = [path for spec in specs for path in Path(spec.origin).parent.rglob("*.so")]
    undefined = subprocess.check_output(["nm", "-D", "--undefined-only", *extensions], text=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, pattern in LIBRARIES.items():
            symbols = set(re.findall(pattern, undefined))
            source = "".join(f"long {symbol}(void) {{ return 0; }}\n" for symbol in symbols)
            flags = "-shared", "-fPIC", f"-Wl,-soname,{name},--default-symver", "-xc", "-"
            subprocess.run(
                ["cc", *flags, "-o", name], input=source.encode(), cwd=folder, check=True
            )
            ctypes.CDLL(f"{folder}/{name}")
