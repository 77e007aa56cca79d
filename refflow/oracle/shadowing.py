"""Checks each kernel of a running program on the operands that it really gets."""

from __future__ import annotations

import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from refflow.autograd import no_grad
from refflow.autograd.engine import running_node
from refflow.core.autograd.nodes import tick
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Decomposition, Effect
from refflow.core.dispatch.primitive_modes import Launch, kernel_mode, without_primitive_modes
from refflow.core.tensor import Tensor, devices
from refflow.nn.modules import module as modules
from refflow.ops.creation.from_data import tensor
from refflow.oracle import conversion, matching
from refflow.oracle.bounds.judge import Verdict
from refflow.oracle.bounds.rounding import IEEE, Profile
from refflow.oracle.case import Case, Input
from refflow.serialization import save


class KernelError(AssertionError):
    """A kernel exceeded its error bounds. Its operands are in `inputs` and in the file `saved`."""

    primitive: str
    module: str  # The dotted path of the module that was running, or "".
    inputs: dict[str, Any]
    saved: str


class _Modules:
    """Tracks the running module. In a backward pass, it is the one that made the running node."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.stack: list[str] = []
        self.paths: dict[int, str] = {}
        # Each change of the running module: the position in the order of nodes, and the new path.
        self.changes: list[tuple[int, str]] = []

    def enter(self, module: Any, args: Any) -> None:
        if threading.get_ident() == self.thread:
            if not self.stack:
                named = module.named_modules(prefix=type(module).__name__)
                self.paths = {id(each): path for path, each in named}
            self.stack.append(self.paths.get(id(module), type(module).__name__))
            self.changes.append((tick(), self.stack[-1]))

    def leave(self, module: Any, args: Any, output: Any) -> None:
        if threading.get_ident() == self.thread and self.stack:
            self.stack.pop()
            self.changes.append((tick(), self.stack[-1] if self.stack else ""))

    def current(self) -> str:
        if self.stack or (node := running_node()) is None:
            return self.stack[-1] if self.stack else ""
        return next((path for start, path in reversed(self.changes) if start < node.order), "")


@contextmanager
def shadow(
    profile: Profile = IEEE, save_to: str | os.PathLike[str] | None = None
) -> Iterator[Counter[str]]:
    """Checks each C or CUDA kernel that this thread runs in the block against the reference.

    The first kernel that exceeds its error bounds raises `KernelError`, which names the module. Its
    operands are saved for `refflow.load`, to `save_to` or else to a temporary file. Errors do not
    add up, since each kernel is judged on its own operands.

    The `with` statement gives a counter of the checks for each primitive. `profile` declares the
    shortcuts that the kernels may take.
    """
    checked: Counter[str] = Counter()
    where = _Modules()

    def check(launch: Launch, tensors: Sequence[Tensor]) -> None:
        call, count = launch.call, len(launch.call.results)
        if not launch.is_own or call.primitive.effect is Effect.RANDOM:
            launch.run(tensors)
            return
        inputs = [conversion.as_input(each) for each in tensors[count:]]
        launch.run(tensors)
        written = [*tensors[:count], *(tensors[count + at] for at in call.mutated)]
        case = Case(tuple(inputs), function=lambda *operands: _again(call, operands))
        checked[call.primitive.name] += 1
        with without_primitive_modes():
            found = matching.Expected(case, profile).judge(written)
            if found.verdict is Verdict.SUSPECT:
                found = matching.settled(case, partial(_launched, launch), profile) or found
        if found.verdict:
            raise _failure(launch, inputs, found.message, where.current(), save_to)

    with (
        modules.register_module_forward_pre_hook(where.enter),
        modules.register_module_forward_hook(where.leave, always_call=True),
        kernel_mode(check),
    ):
        yield checked
    if not checked:
        raise matching.InconclusiveError(
            "inconclusive: no C or CUDA kernel of refflow's ran in this thread inside shadow(), so "
            "nothing was checked. The reference backend has none, and PyTorch's are not seen."
        )


def _launched(launch: Launch, probe: Case) -> list[Tensor]:
    """Runs a kernel again, on other operands with the same layouts."""
    call = launch.call
    results = [launch.backend.allocate(meta) for meta in call.results]
    operands = [launch.backend.allocate(meta) for meta in call.inputs]
    for operand, x in zip(operands, probe.args, strict=True):
        # An expanded operand holds each of its elements only once.
        own = tuple(slice(None if step else 1) for step in operand.stride())
        operand[own].copy_(tensor(conversion.as_numpy(x))[own])
    launch.kernel(*results, *operands)
    return [*results, *(operands[at] for at in call.mutated)]


@no_grad()
def _again(call: Call, operands: Sequence[Tensor]) -> list[Tensor]:
    """Repeats a call on the host. Returns its results, and then the operands that it updates."""
    primitive, grouped = call.primitive, call.group(operands)
    if isinstance(primitive, Decomposition):
        found = primitive(*grouped, **call.attributes)
        # The formula may return a wider dtype than the call declares, so its results are cast.
        listed = found if isinstance(found, tuple) else [found]
        return [x.to(meta.dtype) for x, meta in zip(listed, call.results, strict=True)]
    metas = [each.replace(device=devices.CPU) for each in call.results]
    results = primitive.several(metas, *grouped, **call.attributes)
    return [*results, *(operands[at] for at in call.mutated)]


def _failure(
    launch: Launch,
    inputs: Sequence[Input],
    complaint: str,
    module: str,
    path: str | os.PathLike[str] | None,
) -> KernelError:
    call, node = launch.call, running_node()
    with without_primitive_modes():
        operands = call.group(tensor(conversion.as_numpy(each), device="cpu") for each in inputs)
        named = dict(zip(call.primitive.operands, operands, strict=True))
        if path is None:
            descriptor, path = tempfile.mkstemp(".pt", f"refflow-{call.primitive.name}-")
            os.close(descriptor)
        save(named, path)
    place = f" in {module}" * bool(module) + (f", during {node.name()}" if node else "")
    operands = [f"{name}: {each}" for name, each in zip(call.owners, call.inputs, strict=True)]
    settings = [f"{name}={value}" for name, value in call.attributes.items()]
    lines = [*operands, *settings, f"the operands are saved in {os.fspath(path)}"]
    error = KernelError(
        f"{launch.backend.name}'s kernel for {call.primitive.name}{place}: {complaint}\n  "
        + "\n  ".join(lines)
    )
    error.primitive, error.module = call.primitive.name, module
    error.inputs, error.saved = named, os.fspath(path)
    return error
