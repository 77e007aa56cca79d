"""Records the ops of one forward pass as a graph for TensorBoard, nested by module."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from tensorboard.compat.proto.graph_pb2 import GraphDef

from refflow.autograd.grad_mode import no_grad
from refflow.core.dispatch.function_modes import TorchFunctionMode
from refflow.core.tensor import Tensor
from refflow.core.trees import tensors_in
from refflow.nn.modules.module import Module


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.graph = GraphDef(versions={"producer": 22})
        self.scopes: list[str] = []
        self._producers: dict[Tensor, str] = {}

    def add(self, kind: str, name: str, inputs: Any, outputs: list[Tensor]) -> None:
        path = "/".join([*self.scopes, f"{name}_{len(self.graph.node)}"])
        sources = [self._producers[x] for x in tensors_in(inputs) if x in self._producers]
        node = self.graph.node.add(name=path, op=kind, input=sources)
        for x in outputs:
            self._producers[x] = path
            node.attr["_output_shapes"].list.shape.add(dim=[{"size": size} for size in x.shape])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if outputs := tensors_in(result):
            self.add(func.__name__, func.__name__.strip("_"), (args, kwargs), outputs)
        return result

    def follow(self, module: Module, name: str, stack: ExitStack) -> None:
        """Makes the module a scope, and puts it in evaluation mode, until the stack is closed."""
        scope = type(module).__name__ + (f"[{name.rpartition('.')[2]}]" if name else "")
        stack.enter_context(module.register_forward_pre_hook(lambda *_: self.scopes.append(scope)))
        stack.enter_context(module.register_forward_hook(lambda *_: self.scopes.__delitem__(-1)))
        stack.callback(setattr, module, "training", module.training)
        module.training = False


def graph(model: Module, args: Any) -> Any:
    args, recorder = tuple(args) if isinstance(args, tuple | list) else (args,), _Recorder()
    with ExitStack() as stack, no_grad():
        for name, module in model.named_modules():
            recorder.follow(module, name, stack)
        for x in tensors_in(args):
            recorder.add("IO Node", "input/x", (), [x])
        with recorder:
            result = model(*args)
        recorder.add("IO Node", "output/y", result, [])
    return recorder.graph
