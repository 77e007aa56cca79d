"""`export`, which takes PyTorch's arguments and writes a file."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from refflow.core import messages
from refflow.core.tensor import Tensor
from refflow.core.trees import tree_flatten, tree_leaves
from refflow.nn.modules.module import Module
from refflow.nn.parameter import is_lazy
from refflow.onnx.errors import Origin
from refflow.onnx.simplifying import simplify
from refflow.onnx.tracing import ExportJob
from refflow.serialization.destination import File

if TYPE_CHECKING:
    import onnx

DEFAULT_OPSET = 20
OLDEST_OPSET = 13


class TrainingMode(Enum):
    """The mode that a module is in while it is exported."""

    EVAL = 0
    PRESERVE = 1
    TRAINING = 2


class ONNXProgram:
    """What `export` returns."""

    def __init__(self, model_proto: onnx.ModelProto) -> None:
        self.model_proto = model_proto

    def save(self, destination: File, *, external_data: bool | None = None) -> None:
        """Writes the file. With `external_data`, or over 2 GB, weights go to a ".data" file."""
        from refflow.onnx import protobuf

        protobuf.save(self.model_proto, destination, external_data)


def export(
    model: Callable[..., Any],
    args: Any = (),
    f: File | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    verbose: bool | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    dynamic_shapes: Mapping[str, Any] | Sequence[Any] | None = None,
    export_params: bool = True,
    keep_initializers_as_inputs: bool | None = False,
    do_constant_folding: bool = True,
    optimize: bool = True,
    external_data: bool = True,
    training: TrainingMode = TrainingMode.EVAL,
    dynamo: bool = True,
) -> ONNXProgram:
    """Runs `model(*args, **kwargs)`, and writes what it computes to `f`, a path or a file.

    The tensors among the arguments become the file's inputs, and those returned its outputs.
    Everything else is frozen. If the code branches on a dynamic size, the file checks that its
    inputs take the same branch. What cannot be expressed raises `OnnxExporterError`, which names
    the op and the line, and leaves `f` untouched.
    """
    if find_spec("onnx") is None:
        raise ModuleNotFoundError(
            f"export(): the package onnx is missing; {messages.remedy('onnx')}", name="onnx"
        )
    from refflow.onnx import protobuf

    opset = DEFAULT_OPSET if opset_version is None else opset_version
    if type(opset) is not int or not OLDEST_OPSET <= opset <= protobuf.NEWEST_OPSET:
        raise ValueError(
            f"export(): opset_version must be from {OLDEST_OPSET} to {protobuf.NEWEST_OPSET}, "
            f"not {opset!r}"
        )
    call = _Call(model, args, kwargs)
    names = _names("input_names", input_names, call.default_names())
    dims = dict(dynamic_axes or {})
    if dynamic_shapes is not None:
        dims |= {
            name: each for name, each in zip(names, call.dims(dynamic_shapes), strict=True) if each
        }
    dynamic = _dynamic_dims(names, call.inputs, dims)
    modules = list(model.modules()) if isinstance(model, Module) else []
    with _in_mode(model, training):
        job = ExportJob(call.run, call.inputs, names, dynamic, modules, _state(model), opset)
        program, shapes, conditions = job.trace()
    if not shapes:
        raise Origin().error("it returns no tensor")

    defaults = ["output"] if len(shapes) == 1 else [f"output_{at}" for at in range(len(shapes))]
    results = _names("output_names", output_names, defaults, taken=names)
    if unknown := sorted(dims.keys() - {*names, *results}):
        raise ValueError(
            f"export(): dynamic_axes has {unknown}, but the tensors are named {names + results}"
        )
    inputs = []
    for name, x, labels in zip(names, call.inputs, dynamic, strict=True):
        inputs.append(
            protobuf.ValueInfo(name, [labels.get(dim, n) for dim, n in enumerate(x.shape)])
        )
    outputs = []
    for name, shape in zip(results, shapes, strict=True):
        labels = _named_dims(name, dims.get(name, ()), shape)
        sizes = [f"{name}_dim{dim}" if n is None else n for dim, n in enumerate(shape)]
        outputs.append(
            protobuf.ValueInfo(name, [labels.get(dim, n) for dim, n in enumerate(sizes)])
        )

    lists_params = bool(keep_initializers_as_inputs)
    # A weight that the caller may replace must not be folded into another.
    simplify(program, do_constant_folding and optimize and export_params and not lists_params)
    made = ONNXProgram(protobuf.model_of(program, inputs, outputs, export_params, lists_params))
    if conditions:
        requirements = " and ".join(each.text for each in conditions)
        made.model_proto.metadata_props.add(key="requires", value=requirements)
    for each in conditions:
        if each.is_the_models:
            warnings.warn(
                f"export(): the file will refuse inputs unless {each.text}, because "
                f"{each.origin} depends on that",
                stacklevel=2,
            )
    if verbose:
        print(protobuf.text_of(made.model_proto))
    if f is not None:
        made.save(f, external_data=None if external_data else False)
    return made


class _Call:
    """A model and its arguments, in which other tensors can take the place of the example's."""

    def __init__(self, model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        if not callable(model):
            raise TypeError(f"export(): model must be callable, not {type(model).__name__}")
        args = tuple(args) if type(args) in (tuple, list) else (args,)
        if (
            kwargs is None
            and args
            and type(args[-1]) is dict
            and self._names_parameters(model, args)
        ):
            args, kwargs = args[:-1], args[-1]
        self.model, self.args, self.kwargs = model, args, dict(kwargs or {})
        self.leaves, self.structure = tree_flatten((self.args, self.kwargs))
        self.inputs = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @staticmethod
    def _names_parameters(model: Any, args: tuple[Any, ...]) -> bool:
        """Whether a last dict holds keywords, and is not an argument itself."""
        try:
            _signature(model).bind(*args[:-1], **args[-1])
        except TypeError:
            return False
        return True

    def run(self, inputs: list[Tensor]) -> Any:
        given = iter(inputs)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        args, kwargs = self.structure.unflatten(leaves)
        return self.model(*args, **kwargs)

    def arguments(self) -> dict[str, Any]:
        """Returns the arguments by the names of the model's parameters, in their order."""
        parameters = _signature(self.model).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names += [f"input_{at}" for at in range(len(names), len(self.args))]
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def default_names(self) -> list[str]:
        found = []
        for name, argument in self.arguments().items():
            count = sum(isinstance(leaf, Tensor) for leaf in tree_leaves(argument))
            found += [name] if count == 1 else [f"{name}_{at}" for at in range(count)]
        return found

    def dims(self, dynamic_shapes: Mapping[str, Any] | Sequence[Any]) -> list[Any]:
        """Returns each input's entry in `dynamic_shapes`, which has the arguments' structure."""
        arguments = self.arguments()
        if not isinstance(dynamic_shapes, Mapping):
            if len(dynamic_shapes) != len(arguments):
                raise ValueError(
                    f"export(): dynamic_shapes has {len(dynamic_shapes)} entries, "
                    f"for {len(arguments)} arguments"
                )
            dynamic_shapes = dict(zip(arguments, dynamic_shapes, strict=True))
        if unknown := sorted(dynamic_shapes.keys() - arguments.keys()):
            raise ValueError(
                f"export(): dynamic_shapes has {unknown}, but the arguments are {list(arguments)}"
            )
        found = []
        for name, argument in arguments.items():
            leaves, structure = tree_flatten(argument)
            entry = dynamic_shapes.get(name)
            entries = [None] * len(leaves) if entry is None else structure.flatten_up_to(entry)
            for leaf, each in zip(leaves, entries, strict=True):
                if isinstance(leaf, Tensor):
                    found.append(dict(enumerate(each)) if isinstance(each, list | tuple) else each)
        return found


def _signature(model: Any) -> inspect.Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, Module) else model)
    except ValueError:  # It is a compiled function.
        return inspect.Signature()


def _names(
    argument: str, given: Sequence[str] | None, defaults: list[str], taken: Sequence[str] = ()
) -> list[str]:
    if isinstance(given, str) or not all(isinstance(name, str) and name for name in given or ()):
        raise TypeError(f"export(): {argument} must be a list of names, not {given!r}")
    names = list(given or ())
    if len(names) > len(defaults):
        raise ValueError(
            f"export(): {argument} has {len(names)} names, for {len(defaults)} tensors"
        )
    if repeated := [name for name in names if [*taken, *names].count(name) > 1]:
        raise ValueError(f"export(): two inputs or outputs are both named {repeated[0]!r}")
    for name in defaults[len(names) :]:
        while name in (*taken, *names):
            name += "_"
        names.append(name)
    return names


def _named_dims(owner: str, given: Any, shape: Sequence[object]) -> dict[int, str]:
    """Reads a list of dynamic dims, or a dict from dims to their names."""
    if not isinstance(given, Mapping | list | tuple):
        raise TypeError(
            f"export(): the dynamic dims of {owner!r} must be a list or a dict, not {given!r}"
        )
    found = {}
    for dim, name in (given if isinstance(given, Mapping) else dict.fromkeys(given, "")).items():
        if type(dim) is not int or not -len(shape) <= dim < len(shape):
            raise ValueError(f"export(): {owner!r} has shape {tuple(shape)}, and no dim {dim!r}")
        name = getattr(name, "__name__", name)
        if not isinstance(name, str | None):
            raise TypeError(f"export(): dim {dim} of {owner!r} needs a name, not {name!r}")
        if name is not None:
            found[dim % len(shape)] = name or f"{owner}_dim{dim % len(shape)}"
    return found


def _dynamic_dims(
    names: Sequence[str], inputs: Sequence[Tensor], dims: Mapping[str, Any]
) -> list[dict[int, str]]:
    """Returns the names of each input's dynamic dims. Dims that share a name must be equal."""
    found, sizes = [], dict[str, int]()
    for owner, x in zip(names, inputs, strict=True):
        found.append(_named_dims(owner, dims.get(owner, ()), x.shape))
        for dim, name in found[-1].items():
            if not x.shape[dim]:
                raise ValueError(f"export(): the example is empty along the dynamic {name!r}")
            if sizes.setdefault(name, x.shape[dim]) != x.shape[dim]:
                raise ValueError(
                    f"export(): {name!r} is both {sizes[name]} and {x.shape[dim]} long"
                )
    return found


def _state(model: Any) -> dict[str, Tensor]:
    if not isinstance(model, Module):
        return {}
    state: dict[str, Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
    if lazy := [name for name, each in state.items() if is_lazy(each)]:
        raise ValueError(f"export(): {lazy[0]!r} is not initialised; call the lazy module first")
    return state


@contextmanager
def _in_mode(model: Any, training: TrainingMode) -> Iterator[None]:
    if not isinstance(training, TrainingMode):
        raise TypeError(f"export(): training must be a TrainingMode, not {training!r}")
    modes = {each: each.training for each in model.modules()} if isinstance(model, Module) else {}
    if modes and training is not TrainingMode.PRESERVE:
        model.train(training is TrainingMode.TRAINING)
    try:
        yield
    finally:
        for each, was in modes.items():
            each.training = was
