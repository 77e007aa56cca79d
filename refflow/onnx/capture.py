"""Runs the model once, and keeps what the exporter must know of each primitive that it calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from refflow.autograd.grad_mode import no_grad
from refflow.core.dispatch.backend import Backend, Kernel, current_backend, using
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.function_modes import TorchFunctionMode
from refflow.core.dispatch.primitive import Primitive
from refflow.core.dispatch.primitive_modes import Launch, TransformMode, kernel_mode
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array, Storage
from refflow.core.trees import tree_leaves, walk_leaves
from refflow.graph.ir import Buffer, Node, Value
from refflow.onnx.errors import Origin
from refflow.onnx.recorder import Recorder, user_line
from refflow.onnx.rules import RULES
from refflow.ops.creation.from_data import tensor

_LARGEST_TABLE = 1 << 16  # elements of an operand whose values a rule may look at
_exporting = ContextVar("exporting", default=False)


def is_in_onnx_export() -> bool:
    """Whether this thread is running a model in order to export it."""
    return _exporting.get()


class Step(NamedTuple):
    node: Node
    origin: Origin | None  # None for the copy that the recorder makes of a constant to write to
    known: dict[Value, Array]  # some operands and results that follow no input


class Capture(NamedTuple):
    steps: list[Step]
    inputs: list[Value]
    outputs: list[Value]
    parameters: dict[Buffer, tuple[str, Value]]


def capture(
    run: Callable[[list[Tensor]], Any], inputs: list[Tensor], state: Mapping[str, Tensor]
) -> Capture:
    """The inputs must be contiguous, each on a storage of its own. `state` is left as it was."""
    recorder = _Recorder({each._storage for each in state.values()})
    given = [recorder.add_input(each) for each in inputs]
    recorder.following = {each.buffer for each in given}
    token = _exporting.set(True)
    try:
        modes = recorder.ops, _FormulaMode(), kernel_mode(recorder.observe)
        with no_grad(), modes[0], modes[1], modes[2], recorder.recording():
            outputs = [recorder.value(each) for each in _tensors_in(run(inputs))]
    finally:
        _exporting.reset(token)
        recorder.restore()
    if recorder.objection:
        raise recorder.objection
    parameters: dict[Buffer, tuple[str, Value]] = {}
    for name, each in state.items():
        if each._storage in recorder.strays:
            value = recorder.value(each)
            parameters.setdefault(value.buffer, (name, value))
    steps = [recorder.steps.get(node) or Step(node, None, {}) for node in recorder.nodes]
    return Capture(steps, given, outputs, parameters)


def _tensors_in(returned: Any) -> Iterator[Tensor]:
    for _, leaf in walk_leaves(tree_leaves(returned)):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, int | float):
            yield tensor(leaf)
        elif leaf is not None:
            raise Origin().error(f"it returns a {type(leaf).__name__}, which is no tensor")


class _Recorder(Recorder):
    def __init__(self, state: set[Storage]) -> None:
        super().__init__()
        self.steps: dict[Node, Step] = {}
        self.following: set[Buffer] = set()  # those whose values depend on an input's
        self.objection: Exception | None = None
        self.ops = _OpMode()
        self._state = state
        self._overwritten: dict[Storage, Storage] = {}  # each with a copy from before

    def refuse(self, reason: str) -> None:
        super().refuse(reason)
        error = self.ops.origin().error(f"it {reason}, which a file cannot repeat")
        self.objection = self.objection or error

    def written(self, tensor: Tensor) -> Value:
        before = self.value(tensor).buffer.constant
        if before is not None and tensor._storage in self._state:
            self._overwritten[tensor._storage] = before
        return super().written(tensor)

    def restore(self) -> None:
        for storage, before in self._overwritten.items():
            storage.host_bytes()[:] = before.host_bytes()
            storage.writes += 1

    def observe(self, launch: Launch, tensors: Sequence[Tensor]) -> None:
        """Is called after the recorder has written the launch down, to run it."""
        if self.refusal or self.nodes[-1] in self.steps:  # or the kernel itself launches others
            launch.run(tensors)
            return
        node, count = self.nodes[-1], len(launch.call.results)
        step = self.steps[node] = Step(node, self.ops.origin(), {})
        for value, operand in zip(node.operands, tensors[count:], strict=True):
            if value.buffer not in self.following and value.meta.numel <= _LARGEST_TABLE:
                step.known[value] = np.array(arrays.read(operand))
        launch.run(tensors)
        if not node.is_pure or any(each.buffer in self.following for each in node.operands):
            self.following.update(each.buffer for each in node.writes)
        elif node.primitive not in RULES:  # ONNX lacks it, but the file needs only its results
            for value, result in zip(node.results, tensors, strict=False):
                step.known[value] = np.array(arrays.read(result))


class _OpMode(TorchFunctionMode):
    """Knows the outermost op that is running, so that errors can name it."""

    priority = 1
    name = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.name = func.__name__
        try:
            return func(*args, **kwargs)
        finally:
            self.name = ""

    def origin(self) -> Origin:
        return Origin(self.name, user_line())


class _FormulaMode(TransformMode):
    """A formula stays one primitive exactly if there is a rule for it.

    So the file does not depend on which kernels the backend happens to have.
    """

    def bind(self, call: Call, operands: Sequence[Tensor], out: Tensor | None) -> Sequence[Tensor]:
        if not call.primitive.is_decomposition:
            return call.bind(operands, out)
        if call.primitive in RULES and not call.is_empty:
            with using(_AlwaysFused(current_backend())):
                return call.bind(operands, out)
        with self:
            returned = call.primitive.body(*call.group(operands), **call.attributes)
        if out is not None:
            return [out.copy_(returned)]
        return returned if isinstance(returned, tuple) else [returned]


class _AlwaysFused(Backend):
    """Has a kernel for every formula: that of another backend, or else the formula itself."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.name)
        self._backend = backend

    def may_implement(self, primitive: Primitive) -> bool:
        return True

    def find(self, call: Call) -> Kernel:
        def kernel(*tensors: Tensor) -> None:
            with using(self._backend):
                (self._backend.find(call) or self._backend.fallback(call))(*tensors)

        return kernel
