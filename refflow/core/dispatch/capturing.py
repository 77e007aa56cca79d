"""What the lower layers tell a capture (`refflow/graph/`) that it cannot see at the kernels."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from enum import Enum, auto
from functools import wraps
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from refflow.core.state import thread

if TYPE_CHECKING:
    from refflow.core.autograd.nodes import Edge
    from refflow.core.tensor.storage import Storage
    from refflow.core.tensor.tensor import Tensor

Method = TypeVar("Method", bound=Callable[..., Any])

CONSTANT = "constant"
"""The `mark` of a storage that holds a Python number, and that nobody will write to."""


class Turn(Enum):
    """When a replay can call a method."""

    ANYWHERE = auto()  # between two kernels, because it touches no tensor
    LAST = auto()  # after all of them
    WHERE_IT_IS_LATE = auto()  # only behind one that is `LAST`. Elsewhere it is captured


class Listener(Protocol):
    uses_grads: bool  # the code has looked at a `.grad`, or changed one
    uses_offsets: bool  # it has asked where in its storage a tensor starts
    uses_lineage: bool  # it depends on whether a tensor is a leaf, or a view

    def allocated(self, storage: Storage) -> None: ...

    def looked_at(self, storage: Storage) -> None:
        """Python is reading these values, outside any kernel."""

    def enter_backward(self, roots: list[Edge]) -> None: ...

    def refuse(self, reason: str) -> None:
        """The code is doing what no replay could repeat. It runs on, uncaptured."""

    def recompute(
        self, numbers: Tensor, key: Hashable, compute: Callable[[], Any], holds: Callable[[], bool]
    ) -> None:
        """Each replay is to `compute` the numbers anew, and is right only if `holds()`."""

    def call_again(self, method: Callable[..., Any], args: Any, kwargs: Any, turn: Turn) -> Any:
        """Calls a method now, unrecorded, and again in each replay."""


def listener() -> Listener | None:
    return thread.capture


def refuse(reason: str) -> None:
    if capture := listener():
        capture.refuse(reason)


def stays_in_python(turn: Turn) -> Callable[[Method], Method]:
    """For a method that a replay calls anew, because its state is made of Python numbers."""

    def declare(method: Method) -> Method:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if capture := listener():
                return capture.call_again(method, args, kwargs, turn)
            return method(*args, **kwargs)

        return cast(Method, call)

    return declare
