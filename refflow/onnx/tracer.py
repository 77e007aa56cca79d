"""Runs a model once, and writes each primitive that it calls as ONNX operators.

The model's tensors have symbolic shapes, so the ops' own shape rules compute symbolic results. Each
primitive also runs for real, on aliases that have the example's plain shapes.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any

import numpy as np

from refflow.core.dispatch.arguments import Parameters
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.function_modes import TorchFunctionMode
from refflow.core.dispatch.primitive import View, copy
from refflow.core.dispatch.primitive_modes import TransformMode
from refflow.core.dispatch.queues import Queue, bypassed
from refflow.core.interop import arrays
from refflow.core.state import thread
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.base import wrap
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.core.tensor.storage import Storage
from refflow.core.trees import tree_leaves
from refflow.graph.errors import user_line
from refflow.graph.export_flag import exporting
from refflow.onnx.errors import InexpressibleError, OnnxExporterError, Origin
from refflow.onnx.functionalization import Functionalizer, is_dynamic
from refflow.onnx.program import Program, Var
from refflow.onnx.rules import OP_RULES, RULES
from refflow.onnx.rules.table import Context
from refflow.onnx.rules.views import VIEW_RULES, TracedView, reinterpreted
from refflow.onnx.sizes.constraints import Caller, Constraints
from refflow.onnx.sizes.expressions import Symbol, is_symbol
from refflow.onnx.sizes.shadowing import Shadows
from refflow.ops.rules.operands import constant
from refflow.ops.shape.views import _as_strided

_LARGEST_TABLE = 1 << 16  # A rule may look at the values of a constant with so many elements.
_CHOICES = re.compile(r"(\w+_)?(dim|axis)\d?|decimals")  # These parameters never hold a size.


class Tracer(TransformMode, Queue):
    """As a mode it sees each primitive, and as a queue it learns when Python reads a value."""

    forbids_breaks = True

    def __init__(
        self, opset: int, state: Mapping[str, Tensor], shadows: Shadows, ignores_ones: bool
    ) -> None:
        self.program = Program(opset)
        self.memory = Functionalizer(self.program, state)
        self.sizes = Constraints(self.origin, self._symbol_tensor, shadows, ignores_ones)
        self.op_mode = _OpMode(self)
        self.error: OnnxExporterError | None = None
        self._symbolic_tensors: list[weakref.ref[Tensor]] = []

    def origin(self) -> Origin:
        return Origin(self.op_mode.outermost, user_line())

    @contextmanager
    def tracing(self) -> Iterator[None]:
        token = exporting.set(True)
        try:
            with self, self.op_mode:
                yield
        finally:
            exporting.reset(token)

    def close(self) -> None:
        """Makes plain any tensor or size that the model has kept, and undoes its writes."""
        self.sizes.is_closed = True
        for reference in self._symbolic_tensors:
            if (tensor := reference()) is not None:
                tensor._desc = _plain(tensor._desc)
        self.memory.restore()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Stops tracing ops for a block, in which sizes are compared as rules need."""
        outer = thread.function_modes, thread.primitive_modes
        try:
            thread.function_modes, thread.primitive_modes = (), ()
            self.program.origin = self.origin()
            with bypassed(), self.sizes.within(Caller.RULE):
                yield
        finally:
            thread.function_modes, thread.primitive_modes = outer

    # What op rules use

    def run_plainly(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a function on the example's values and sizes, without tracing it."""
        with self.suspended():
            return function(*_plain(args), **_plain(kwargs))

    def adopt(self, tensor: Tensor, var: Var, varies: bool = True) -> Tensor:
        """Returns a traced tensor with these values, which the file computes by `variable`."""
        meta = tensor._desc
        if tensor._offset or not meta.is_dense or meta.nbytes != tensor._storage.nbytes:
            tensor = tensor.clone()
        traced = self._with_shape(tensor, var.shape)
        self.memory.define(traced, var, varies)
        return traced

    def _symbol_tensor(self, symbol: Symbol, dtype: dtypes.dtype) -> Tensor:
        with self.suspended():
            var = self.program.sizes.scalar(symbol, dtype.numpy)
            return self.adopt(constant(symbol.value, dtype), var)

    def _with_shape(self, tensor: Tensor, shape: Shape) -> Tensor:
        """Gives a new tensor a `TensorMeta` of its own, whose shape may be symbolic."""
        expected, tensor._desc = tensor._desc.concrete_shape, tensor._desc.replace(shape=shape)
        assert tensor._desc.concrete_shape == expected, f"{shape} does not describe {expected}"
        if is_dynamic(tensor._desc):
            self.sizes.shape_sizes.update(size.number for size in shape if is_symbol(size))  # type: ignore[attr-defined]
            self._symbolic_tensors.append(weakref.ref(tensor))
        return tensor

    # Primitives

    def describe_view(self, view: View, x: Tensor, attributes: dict[str, Any]) -> Any:
        return view.body(_plain(x._desc), **_plain(attributes))

    def bind(self, call: Call, operands: Sequence[Tensor], out: Tensor | None) -> Sequence[Tensor]:
        primitive = call.primitive
        if primitive.is_decomposition and not self._has_rule(call):
            with self:
                returned = primitive.body(*call.group(operands), **call.attributes)
                results = returned if isinstance(returned, tuple) else [returned]
                return results if out is None else [copy(out, returned)]
        with self.suspended():
            if any(meta.device.type == "meta" for meta in call.metas):
                return self._bind_on_meta(call, operands, out)
            if primitive.is_view:
                return self._bind_view(call, operands[0])
            return self._bind_kernel(call, operands, out)

    def _has_rule(self, call: Call) -> bool:
        """Whether a decomposition is exported as one primitive, whatever kernels there are."""
        found = RULES.get(call.primitive)
        with self.sizes.within(Caller.RULE):
            return found is not None and getattr(found, "applies", lambda call: True)(call)

    def _run(self, call: Call, operands: Sequence[Tensor], out: Tensor | None) -> Sequence[Tensor]:
        plain = Call(call.primitive, *_plain((call.results, call.operands, call.attributes)))
        aliases = {id(x): _plain(x) for x in (*operands, out)}
        return plain.bind([aliases[id(x)] for x in operands], aliases[id(out)])

    def _bind_on_meta(
        self, call: Call, operands: Sequence[Tensor], out: Tensor | None
    ) -> Sequence[Tensor]:
        """Ops use such tensors to work out shapes."""
        results = self._run(call, operands, out)
        if out is not None:
            return [out]
        shapes = [meta.shape for meta in call.results]
        if call.primitive in VIEW_RULES:
            shapes = [each.shape for each in _views_of(call, operands[0])]
        return list(map(self._with_shape, results, shapes))

    def _bind_view(self, call: Call, base: Tensor) -> Sequence[Tensor]:
        results = self._run(call, [base], None)
        if call.primitive is _as_strided:
            view = self._with_shape(results[0], call.attributes["meta"].shape)
            self.memory.define_strided_view(view, base)
            return [view]
        if call.primitive in VIEW_RULES:
            traced = _views_of(call, base)
        else:
            traced = [reinterpreted(base._desc, view._desc) for view in results]
        for view, (shape, lens) in zip(results, traced, strict=True):
            self.memory.define_view(self._with_shape(view, shape), base, lens)
        return results

    def _bind_kernel(
        self, call: Call, operands: Sequence[Tensor], out: Tensor | None
    ) -> Sequence[Tensor]:
        variables, varying = (
            list(map(self.memory.read, operands)),
            list(map(self.memory.varies, operands)),
        )
        for var, x, varies in zip(variables, operands, varying, strict=True):
            if not varies and var.known is None and x._desc.numel <= _LARGEST_TABLE:
                var.known = np.array(arrays.read(x))
        written = [x for x in (out, *(operands[at] for at in call.mutated)) if x is not None]
        for tensor in written:
            if tensor._storage.loans:
                self.note_side_effect("writes to a NumPy array")
            self.memory.prepare_write(tensor)
        results = [out] if out is not None else []
        computed = self._run(call, operands, out)
        for result, meta in zip(computed, call.results if out is None else (), strict=False):
            is_as_declared = result._desc == _plain(meta) and result._storage.nbytes == meta.nbytes
            results.append(result if is_as_declared else copy(_plain(meta), result))

        varies = any(varying) or call.primitive.effect is not None
        varies |= _has_symbols((call.results, call.attributes))
        targets = [*results, *(operands[at] for at in call.mutated)]
        metas = [*call.results, *(operands[at]._desc for at in call.mutated)]
        try:
            made = self._lower(call, variables, metas, None if varies else targets)
        except InexpressibleError as reason:
            made = [self.program.failure(str(reason), x.dtype.numpy, variables) for x in metas]
        for at, (target, meta, var) in enumerate(zip(targets, metas, made, strict=True)):
            if out is None and at < len(results):
                self.memory.define(self._with_shape(target, meta.shape), var, varies)
            else:
                self.memory.write(target, var, varies)
        return results

    def _lower(
        self,
        call: Call,
        variables: list[Var],
        metas: list[TensorMeta],
        constants: list[Tensor] | None,
    ) -> list[Var]:
        """Returns a variable for each result and mutated operand.

        `constants` has their values if those do not depend on the inputs.
        """
        rule = RULES.get(call.primitive)
        is_complex = any(meta.dtype.is_complex for meta in call.metas)
        if constants is not None and (rule is None or is_complex):
            return [self.program.constant(np.array(arrays.read(x))) for x in constants]
        if rule is None:
            raise InexpressibleError(f"its primitive `{call.primitive.name}` has no form in ONNX")
        if is_complex:
            raise InexpressibleError("ONNX has no arithmetic on complex numbers")
        if all(0 in meta.shape for meta in metas):
            return [self.program.full(meta.shape, 0, meta.dtype.numpy) for meta in metas]
        made = rule(Context(self.program, call.results), *call.group(variables), **call.attributes)
        # A rule may leave the dtype wide. If it states a shape, that may lack or gain dims of 1.
        results = zip(made if isinstance(made, tuple) else (made,), metas, strict=True)
        cast = [(var.cast(meta.dtype.numpy), meta.shape) for var, meta in results]
        return [x.shaped(shape) if x._shape is None else x.reshape(shape) for x, shape in cast]

    # What the queues' hooks report

    def before_host_access(self, storage: Storage) -> None:
        is_writable = storage.loans and self.memory.is_computed(storage)
        if self.memory.may_vary(storage) or is_writable:
            self.note_side_effect("reads a tensor's values in Python")

    def before_kernel(self, read: list[Tensor], written: list[Tensor]) -> None:
        if any(self.memory.may_vary(x._storage) for x in read):
            self.note_side_effect("computes in another thread")

    def note_side_effect(self, description: str) -> None:
        self.error = self.error or self.origin().error(f"it {description}, which a file cannot do")


class _OpMode(TorchFunctionMode):
    """Knows which op is running, and replaces the ops that have a rule of their own."""

    priority = -1

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.outermost = tracer, ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "op"):
            return func(*args, **kwargs)
        with self, self._inside(func.__name__):  # The mode is entered again to see the inner ops.
            self._fix_choices(func.op.parameters, args, kwargs)
            rule = OP_RULES.get(func.op.body)
            if rule and "out" not in kwargs and _has_symbols((args, kwargs)):
                positional, keywords = func.op.parameters.convert(args, kwargs)
                result = rule(self.tracer, *positional, **keywords)
                # An in-place form takes only the rule's conditions.
                if result is not NotImplemented and not func.writes:
                    return result
            return func.op.call_past_modes(func, func.action, args, kwargs)

    def _fix_choices(self, parameters: Parameters, args: Any, kwargs: Any) -> None:
        """Specializes the symbols that choose what an op does, such as the dim that it reduces."""
        if not parameters.is_read:
            parameters.read()
        names = chain(parameters.positional, repeat(parameters.rest or ""))
        for name, value in chain(zip(names, args, strict=False), kwargs.items()):
            if _CHOICES.fullmatch(name):
                for symbol in filter(is_symbol, tree_leaves(value)):
                    self.tracer.sizes.fix(symbol)

    def call_exportable(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._inside(function.__name__):
            result = OP_RULES[function](self.tracer, *args, **kwargs)
            return function(*args, **kwargs) if result is NotImplemented else result

    @contextmanager
    def _inside(self, name: str) -> Iterator[None]:
        outer, self.outermost = self.outermost, self.outermost or name
        try:
            with self.tracer.sizes.within(Caller.OP):
                yield
        finally:
            self.outermost = outer


def _views_of(call: Call, base: Tensor) -> list[TracedView]:
    found = VIEW_RULES[call.primitive](base._desc.shape, **call.attributes)
    return found if isinstance(found, list) else [found]


def _plain(value: Any) -> Any:
    """Replaces the symbols in a tree of arguments by their values in the example."""
    if is_symbol(value):
        return value.value
    if not _has_symbols(value):
        return value
    if isinstance(value, Tensor):
        return wrap(value._storage, value._offset, _plain(value._desc), value._counter)
    if isinstance(value, TensorMeta):
        return value.replace(shape=value.concrete_shape)
    if isinstance(value, slice):
        return slice(*_plain((value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    return getattr(value, "_make", type(value))(map(_plain, value))


def _has_symbols(value: Any) -> bool:
    if isinstance(value, Tensor | TensorMeta):
        return is_dynamic(value if isinstance(value, TensorMeta) else value._desc)
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    elif isinstance(value, dict):
        value = list(value.values())
    return any(map(_has_symbols, value)) if isinstance(value, tuple | list) else is_symbol(value)
