"""PyTorch's compiler as a target: each case runs under `torch.compile`."""

from __future__ import annotations

from typing import Any

from refflow.oracle.case import Case, Derivative
from refflow.oracle.outcome import Raised
from refflow.oracle.targets.module import ModuleTarget
from refflow.oracle.targets.target import UnsupportedError


class InductorTarget(ModuleTarget):
    """Reports a call as unsupported if `torch.compile` cannot capture it as one graph.

    Part of such a call would run eagerly, and so would not test the compiler.
    """

    def __init__(self, device: str | None = None) -> None:
        super().__init__("torch", device)

    def forms(self, op: str) -> list[str]:
        """Leaves out aliases and methods, since the compiler sees them as the op itself."""
        return [form for form in super().forms(op) if form == op or form.endswith("_")]

    def derivatives(self) -> set[Derivative]:
        return {Derivative.GRADIENT}

    def _call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        torch, name = self.module, path.removeprefix("Tensor.")
        function = self.find(path)

        def call() -> Any:
            if name == path:
                return function(*args, **kwargs)
            member = getattr(args[0], name)
            return member(*args[1:], **kwargs) if callable(function) else member

        torch.compiler.reset()
        try:
            return torch.compile(call, fullgraph=True, dynamic=False)()
        except torch._dynamo.exc.TorchDynamoException as error:
            if type(error).__module__.startswith("torch._inductor"):
                raise
            call()  # If the call is invalid, this raises what PyTorch has to say about it.
            raise UnsupportedError(f"it cannot be captured: {Raised.of(error).message}") from None

    def _call_source(self, case: Case, call: str) -> str:
        return f"torch.compile(lambda: {call}, fullgraph=True, dynamic=False)()"
