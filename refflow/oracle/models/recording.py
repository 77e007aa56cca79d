"""Records the inputs and outputs of each layer while a model of PyTorch's or refflow's runs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import refflow
from refflow.core.trees import tree_leaves, tree_map
from refflow.oracle.conversion import is_array


class Record(NamedTuple):
    """One call of a layer, or of several layers in a row that were fused into one."""

    path: tuple[str, ...]  # The layers' dotted names. The whole model's is "".
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    output: Any  # None if it could not be found.


def outputs_of(result: Any) -> list[Any]:
    """Returns the arrays in a layer's result, which may be a tuple or a dict."""
    members = list(result.values()) if isinstance(result, Mapping) else result
    return [each for each in tree_leaves(members) if is_array(each)]


def _copies(tree: Any) -> Any:
    """Copies tensors, since a later layer may overwrite them."""
    return tree_map(lambda x: x.detach().clone() if hasattr(x, "detach") else x, tree)


@contextmanager
def _without_gradients() -> Iterator[None]:
    torch = sys.modules.get("torch")
    with ExitStack() as stack:
        for framework in filter(None, (refflow, torch)):
            stack.enter_context(framework.no_grad())
        yield


def run(model: Callable[..., Any], inputs: Sequence[Any]) -> Record:
    with _without_gradients():
        return Record(("",), tuple(inputs), {}, outputs_of(model(*_copies(tuple(inputs)))))


def layers(model: Any, inputs: Sequence[Any]) -> list[Record]:
    """Runs a model and returns its layers' calls in the order in which they finished."""
    records: list[Record] = []
    running: list[Any] = []

    def before(module: Any, args: Any, kwargs: Any) -> None:
        running.append(_copies((args, kwargs)))

    def after(name: str) -> Callable[..., None]:
        def hook(module: Any, args: Any, output: Any) -> None:
            given, keywords = running.pop()
            records.append(Record((name,), given, keywords, _copies(outputs_of(output))))

        return hook

    original = getattr(model, "_orig_mod", model)  # This is what a compiled model wraps.
    if not hasattr(original, "named_modules"):
        return []
    with ExitStack() as stack, _without_gradients():
        for name, module in original.named_modules():
            if name:
                stack.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
                stack.callback(module.register_forward_hook(after(name)).remove)
        if original is not model and type(model).__module__.startswith("torch."):
            # Code that was compiled before the hooks were added would not call them.
            reset = sys.modules["torch"].compiler.reset
            reset()
            stack.callback(reset)
        model(*_copies(tuple(inputs)))
    return records
