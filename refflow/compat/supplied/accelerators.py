"""`torch.accelerator`, and the namespaces of the devices that refflow lacks, which answer no."""

from __future__ import annotations

import os
from typing import Any

import refflow
from refflow.compat import catalog
from refflow.compat.supplied.inert import ignored, never
from refflow.core import random

_OTHER_DEVICES = "mps", "mtia", "xpu"
_OTHER_LIBRARIES = "cusparselt kleidiai mkl mkldnn nnpack openmp"


def get_device_module(device: Any = None) -> Any:
    return getattr(refflow, refflow.device(device or current_accelerator() or "cpu").type)


def current_accelerator(check_available: bool = False) -> refflow.device | None:
    return refflow.device("cuda") if refflow.cuda.is_available() else None


class _DefaultGenerators:
    """The generator of each GPU. They are counted only on demand, since that loads the driver."""

    def __len__(self) -> int:
        return refflow.cuda.device_count()

    def __getitem__(self, index: int) -> refflow.Generator:
        return random.cuda_generator(range(len(self))[index])


def _cpu_capability() -> str:
    """Names the widest vectors of this CPU. torchvision chooses its way to resize bytes by them."""
    from numpy._core._multiarray_umath import __cpu_features__ as has

    return "AVX512" if has.get("AVX512_SKX") else "AVX2" if has.get("AVX2") else "DEFAULT"


def _absent_device(name: str) -> dict[str, Any]:
    questions = "is_available is_initialized is_bf16_supported is_current_stream_capturing"
    found: dict[str, Any] = dict.fromkeys([*questions.split(), "_is_in_bad_fork"], never)
    found |= dict.fromkeys(["empty_cache", "manual_seed", "manual_seed_all", "seed"], ignored)
    found |= {"device_count": lambda: 0}
    listed = catalog.members(f"torch.{name}")
    return {f"{name}.{member}": value for member, value in found.items() if member in listed}


def names() -> dict[str, Any]:
    cuda = refflow.cuda
    same = "device_count empty_cache is_available max_memory_allocated memory_allocated synchronize"
    return {
        **{path: x for name in _OTHER_DEVICES for path, x in _absent_device(name).items()},
        **{f"backends.{name}.is_available": never for name in _OTHER_LIBRARIES.split()},
        **{f"accelerator.{name}": getattr(cuda, name) for name in same.split()},
        "_C._get_accelerator": lambda: current_accelerator() or refflow.device("cpu"),
        "_C._get_privateuse1_backend_name": lambda: "privateuseone",
        "accelerator.current_accelerator": current_accelerator,
        "accelerator.current_device_index": cuda.current_device,
        "accelerator.set_device_index": cuda.set_device,
        "backends.cpu.get_cpu_capability": _cpu_capability,
        "backends.mps.is_macos_or_newer": never,
        "cpu.current_device": lambda: "cpu",
        "cpu.device_count": lambda: 1,
        "cpu.is_available": lambda: True,
        "cpu.set_device": ignored,
        "cpu.synchronize": ignored,
        "cuda.default_generators": _DefaultGenerators(),
        "cuda.is_current_stream_capturing": never,
        "distributed.is_torchelastic_launched": lambda: "TORCHELASTIC_RUN_ID" in os.environ,
        **{f"distributed.is_{name}_available": never for name in ("ucc", "xccl")},
        "distributed.rpc.is_available": never,
        "get_device_module": get_device_module,
        "version.hip": None,
    }
