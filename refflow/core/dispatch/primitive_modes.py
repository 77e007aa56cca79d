"""Primitive modes, which intercept the primitives that ops call.

A `TransformMode` replaces `bind`, above autograd, and decides what a primitive means. Global
tensors work this way. A `KernelMode` runs between autograd and the kernel, when the results are
already allocated. The profiler and the oracle's exact arithmetic work this way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from refflow.core.dispatch.function_modes import without_last
from refflow.core.state import current_thread, thread

if TYPE_CHECKING:
    from refflow.core.dispatch.backend import Backend, Kernel
    from refflow.core.dispatch.call import Call
    from refflow.core.dispatch.primitive import View
    from refflow.core.tensor.tensor import Tensor


class PrimitiveMode:
    """A mode is active in this thread inside a `with` block, except while it handles a call."""

    def __enter__(self) -> Self:
        thread.primitive_modes += (self,)
        return self

    def __exit__(self, *error: object) -> None:
        thread.primitive_modes = without_last(thread.primitive_modes, self)

    def region(self, name: str) -> AbstractContextManager[None]:
        """Returns a context that surrounds a named group of calls, for a mode that reports them."""
        return nullcontext()


class TransformMode(PrimitiveMode):
    def bind(self, call: Call, operands: Sequence[Tensor], out: Tensor | None) -> Sequence[Tensor]:
        """Returns the results of a call. If `out` is given, the one result is written to it.

        `operands` is a flat sequence. `call.bind(operands, out)` passes the call on.
        """
        raise NotImplementedError

    def describe_view(self, view: View, x: Tensor, attributes: dict[str, Any]) -> Any:
        """Runs the body of a view primitive, to find the results of the call that `bind` gets."""
        is_handled, found = intercept(TransformMode, "describe_view", view, x, attributes)
        return found if is_handled else view.body(x._desc, **attributes)


class FunctionTransform(TransformMode):
    """A transform that also takes over custom `Function`s: `vmap` or forward mode."""

    def involves(self, args: Sequence[Any]) -> bool:
        """Whether any of these values is a tensor that this mode tracks."""
        raise NotImplementedError

    def all_samples(self, x: Tensor) -> Tensor:
        """Returns a tensor outside this mode that holds every value that `x` stands for."""
        return x


def function_transforms() -> list[FunctionTransform]:
    """Returns the active levels of `vmap` and forward mode, starting with the innermost."""
    modes = current_thread().primitive_modes
    return [x for x in reversed(modes) if isinstance(x, FunctionTransform)] if modes else []


class Launch(NamedTuple):
    """A kernel that is about to run."""

    call: Call
    backend: Backend
    kernel: Kernel
    is_own: bool  # False if the backend has no kernel of its own, so that `kernel` is a fallback.

    def run(self, tensors: Sequence[Tensor]) -> None:
        """Runs the kernel on the results and the operands, through the remaining kernel modes."""
        if not intercept(KernelMode, "launch", self, tensors)[0]:
            self.kernel(*tensors)


class KernelMode(PrimitiveMode):
    def launch(self, launch: Launch, tensors: Sequence[Tensor]) -> None:
        """Fills the results, which come first in `tensors`, as `launch.run(tensors)` would."""
        raise NotImplementedError


def intercept(kind: type[PrimitiveMode], method: str, *args: Any) -> tuple[bool, Any]:
    """Calls the innermost mode of a kind. Returns whether there was one, and its answer."""
    stack = thread.primitive_modes
    for mode in reversed(stack):
        if isinstance(mode, kind):
            try:
                thread.primitive_modes = without_last(stack, mode)
                return True, getattr(mode, method)(*args)
            finally:
                thread.primitive_modes = stack
    return False, None


@contextmanager
def region(name: str) -> Iterator[None]:
    """Tells every active mode that the calls inside the block belong together."""
    with ExitStack() as stack:
        for mode in thread.primitive_modes:
            stack.enter_context(mode.region(name))
        yield


@contextmanager
def without_primitive_modes() -> Iterator[None]:
    stack = thread.primitive_modes
    try:
        thread.primitive_modes = ()
        yield
    finally:
        thread.primitive_modes = stack


class _FromFunction(KernelMode):
    def __init__(self, function: Callable[[Launch, Sequence[Tensor]], None]) -> None:
        self.function = function

    def launch(self, launch: Launch, tensors: Sequence[Tensor]) -> None:
        self.function(launch, tensors)


def kernel_mode(launch: Callable[[Launch, Sequence[Tensor]], None]) -> KernelMode:
    """A `KernelMode` with this function as its `launch`."""
    return _FromFunction(launch)
