"""Counts refflow's step where it calls the driver or a library. No kernel is compiled or run."""

import gc
import random
from collections.abc import Callable, Collection, Sequence
from math import prod
from types import SimpleNamespace
from typing import Any

import refflow
from refflow._cuda import backend
from refflow._cuda.runtime import driver, graphs, launch, libraries, source
from traffic.counts import Counts, bytes_of
from traffic.steps import STEPS, gpt2, text

WARM_UP = 4  # The first step makes the optimizer's state, and `compile` waits for a repeat.
WAITS = ("cuStreamSynchronize", "cuCtxSynchronize", "cuEventSynchronize")
COPIES = {"cuMemcpyDtoDAsync": 2, "cuMemcpyHtoDAsync": 1, "cuMemsetD8Async": 1}  # In passes.

counts = Counts()
pending_bytes: list[int] = []  # Those of tensors whose addresses the next launch gets in a table.


def after(owner: Any, name: str, note: Callable[..., None]) -> None:
    """Makes a method also call `note` with its arguments."""
    method = getattr(owner, name)

    def noting(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        note(*arguments, **keywords)
        return result

    setattr(owner, name, noting)


def note_launch(launcher: Any, tensors: Sequence[Any]) -> None:
    name = launcher.source.name.removesuffix("_kernel")
    results, operands = tensors[: launcher.results], tensors[launcher.results :]
    updated = [tensors[at] for at in launcher.updated]
    nbytes = bytes_of(results) + bytes_of(operands) + bytes_of(updated)
    if name == "IndexRead":
        nbytes = 2 * bytes_of(results) + bytes_of(operands[1:])
    elif name == "Accumulate":
        touched = min(bytes_of(updated), operands[1].numel() * updated[0].element_size())
        nbytes = 2 * touched + bytes_of(operands[1:])
    elif name == "cat":
        nbytes = 2 * bytes_of(operands[1:])
    if 0 not in launcher.grid:
        counts.add_launch(name, nbytes + sum(pending_bytes))
        pending_bytes.clear()


def note_addresses(_: Any, tensors: Sequence[Any], written: Collection[int]) -> None:
    pending_bytes.append(bytes_of(tensors) + bytes_of(tensors[at] for at in written))


def note_library_call(plan: Any, *tensors: Any) -> None:
    results, operands = tensors[: plan.results], tensors[plan.results :]
    counts.add_launch(plan.library.title, bytes_of(results) + bytes_of(operands))


def note_driver_call(_: Any, name: str, *arguments: Any) -> None:
    counts.waits += name in WAITS
    if name in COPIES:
        counts.add_launch(name, COPIES[name] * arguments[2])


def flops_of(call: Any) -> int:
    """Counts as PyTorch does: two for each term, whatever a mask hides or a kernel repeats."""
    name, result = call.primitive.name, call.results[0]
    operands = dict(zip(call.primitive.operands, call.operands, strict=True))
    if name in ("matmul", "linear"):
        return int(2 * result.numel * call.inputs[0].shape[-1])
    if name.startswith("convolution"):
        y = result if name == "convolution" else call.inputs[name == "convolution_weight"]
        weight = result if name == "convolution_weight" else call.inputs[1]
        return int(2 * y.numel * prod(weight.shape[1:]))
    if name.startswith("flash_attention"):
        products = 5 if name.endswith("backward") else 2
        return int(2 * products * operands["query"].numel * operands["key"].shape[2])
    return 0


def with_flops(make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def make_counted(call: Any) -> Any:
        kernel, flops = make(call), flops_of(call)
        if kernel is None or not flops:
            return kernel

        def counted(*tensors: Any) -> None:
            before = counts.nbytes.total()
            kernel(*tensors)
            counts.product_bytes += counts.nbytes.total() - before
            counts.add_flops(flops, on_tensor_cores=call.results[0].itemsize == 2)

        return counted

    return make_counted


def install(uses_libraries: bool) -> None:
    refflow.cuda.set_strict(True)
    unloaded = SimpleNamespace(handle=0, allow_shared=lambda n: None, launch=lambda *_: None)
    source.Source.load = lambda self: unloaded
    graphs.Stretch._can_launch = lambda *_: False  # A CUDA Graph's kernels are counted one by one.
    after(launch.Launcher, "run", note_launch)
    after(launch.addresses, "__init__", note_addresses)
    after(driver.Gpu, "call", note_driver_call)
    backend.make = with_flops(backend.make)
    libraries.Library.is_available = lambda self: uses_libraries
    libraries.Library.check_once = lambda *_: None
    libraries.Plan.__call__ = note_library_call


def start_afresh() -> None:
    gc.collect()
    refflow.cuda.empty_cache()
    refflow.cuda.reset_peak_memory_stats()


def count(name: str, dtype: str, is_compiled: bool) -> Counts:
    global counts
    start_afresh()
    with refflow.device("cuda"):
        step, arguments = STEPS[name](getattr(refflow, dtype))
    start_afresh()
    step = refflow.compile(step) if is_compiled else step
    for _ in range(WARM_UP if is_compiled else 2):
        counts = Counts()
        step(*arguments)
    found, counts = counts, Counts()
    found.peak = refflow.cuda.max_memory_allocated()
    found.reserved = refflow.cuda.max_memory_reserved()
    return found


def under_changing_lengths(order: str) -> Counts:
    """Trains GPT-2 in bfloat16 on 24 batches of different lengths."""
    lengths = random.Random(0).sample(range(64, 1025), 24)
    start_afresh()
    with refflow.device("cuda"):
        step, _ = gpt2(refflow.bfloat16)
        batches = [text(8, n) for n in (sorted(lengths) if order == "growing" else lengths)]
    start_afresh()
    for batch in batches:
        step(*batch)
    peak, reserved = refflow.cuda.max_memory_allocated(), refflow.cuda.max_memory_reserved()
    return Counts(peak=peak, reserved=reserved)
