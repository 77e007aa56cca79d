"""`torch.futures`, and TorchScript's `fork` and `wait`, which run at once outside TorchScript."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Future(Generic[Value]):
    """A result that any thread can set once, and that other threads can wait for."""

    def __init__(self, *, devices: Any = None) -> None:
        self._future = concurrent.futures.Future[Value]()

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> Value:
        return self._future.result()

    def value(self) -> Value:
        if not self.done():
            raise RuntimeError("value(): the future has no result yet; call wait()")
        return self.wait()

    def set_result(self, result: Value) -> None:
        self._complete(self._future.set_result, result)

    def set_exception(self, result: BaseException) -> None:
        self._complete(self._future.set_exception, result)

    def _complete(self, setter: Callable[[Any], None], outcome: Any) -> None:
        try:
            setter(outcome)
        except concurrent.futures.InvalidStateError:
            raise RuntimeError("a future can be completed only once") from None

    def add_done_callback(self, callback: Callable[[Future[Value]], object]) -> None:
        self._future.add_done_callback(lambda _: callback(self))

    def then(self, callback: Callable[[Future[Value]], Any]) -> Future[Any]:
        """Returns a future of `callback(self)`, which is called once this future is done."""
        chained = Future[Any]()

        def run(_: object) -> None:
            try:
                result = callback(self)
            except Exception as error:
                failure = RuntimeError(f"the callback of a future raised {error!r}")
                failure.__cause__ = error
                chained.set_exception(failure)
            else:
                chained.set_result(result)

        self.add_done_callback(run)
        return chained


def collect_all(futures: Sequence[Future[Any]]) -> Future[list[Future[Any]]]:
    """Returns a future of the list, which is done when all of its members are."""
    collected, members = Future[list[Future[Any]]](), list(futures)
    others = threading.Semaphore(len(members))

    def arrive(_: object) -> None:
        if not others.acquire(blocking=False):  # This is the last to arrive.
            errors = [error for each in members if (error := each._future.exception())]
            collected.set_exception(errors[0]) if errors else collected.set_result(members)

    for each in members:
        each.add_done_callback(arrive)
    arrive(None)
    return collected


def wait_all(futures: Sequence[Future[Any]]) -> list[Any]:
    return [each.wait() for each in futures]


def fork(func: Callable[..., Value], *args: Any, **kwargs: Any) -> Future[Value]:
    future = Future[Value]()
    future.set_result(func(*args, **kwargs))
    return future


def names() -> dict[str, Any]:
    found = {f"futures.{each.__name__}": each for each in (Future, collect_all, wait_all)}
    return found | {"Future": Future, "jit.fork": fork, "jit.wait": Future.wait}
