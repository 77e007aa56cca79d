"""The `@op` decorator, which derives an op's method, in-place, `out=` and operator forms.

Every form calls `Op.call`, which consults the function modes and then runs the op's body.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import update_wrapper
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np

from refflow.core.autograd import view_history
from refflow.core.autograd.nodes import join_outputs
from refflow.core.dispatch import outputs
from refflow.core.dispatch.arguments import Parameters
from refflow.core.dispatch.backend import current_backend
from refflow.core.dispatch.function_modes import call_mode, call_overloads, overloaded_args
from refflow.core.dispatch.outputs import Out as Out
from refflow.core.dispatch.primitive_modes import function_transforms
from refflow.core.state import current_thread
from refflow.core.tensor import dtypes
from refflow.core.tensor.base import TensorBase
from refflow.core.tensor.symbolic import SymbolicNumber
from refflow.core.tensor.tensor import Tensor
from refflow.core.trees import replace_tensors, tensors_in

Form = Callable[..., Any]
Function = TypeVar("Function", bound=Form)

# A form either returns the body's result, writes it in place, or reshapes its input in place.
RETURNS, WRITES, RESHAPES = range(3)

_NUMBERS = (complex, np.number, np.bool_, SymbolicNumber)
_WORTH_BLOCKS = 1 << 20  # Elements.
_NO_KEYWORDS: dict[str, Any] = {}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")  # Python reflects comparisons by itself.


class Op:
    """A public op, together with all the forms in which it can be called."""

    def __init__(self, name: str, body: Form, out: Out) -> None:
        self.name = name  # For example "exp", "linalg.inv" or "Tensor.view".
        self.body = body
        self.out = out  # No flag is set if the op does not take `out=`.
        self.parameters = Parameters(body)
        code = body.__code__
        self.takes_destination = (
            "out" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        )
        self.is_attribute = self.is_comparison = self.in_float32 = self.one_node = False
        self.has_rows, self.rows = False, 0
        self.forms: dict[str, Form] = {}  # The keys are public names, dotted like `name`.

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @property
    def signature(self) -> inspect.Signature:
        """The signature of the body, without its `out` parameter."""
        if not self.parameters.is_read:
            self.parameters.read()
        return self.parameters.signature

    def is_factory(self, args: Sequence[Any]) -> bool:
        """Whether this call creates a tensor from scratch, so that the default device applies."""
        known = self.signature.parameters
        has_no_default = "device" not in known or known["device"].default is None
        return "device" in self.parameters.annotations and has_no_default and not tensors_in(args)

    def call(self, form: Any, action: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Dispatches a call. `form` is the function that the program called."""
        if current_thread().function_modes:
            return call_mode(form, self.parameters.overloaded(args, kwargs), args, dict(kwargs))
        return self.call_past_modes(form, action, args, kwargs)

    def call_past_modes(
        self, form: Any, action: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Checks the arguments and runs the body, unless an argument's class overrides the op."""
        plain = self.parameters.plain_args(args)
        keywords: dict[str, Any] | None
        if plain is not None and len(kwargs) == 1 and self.parameters.names_rest(args, kwargs):
            plain, keywords = self.parameters.plain_args((*args, *kwargs.values())), _NO_KEYWORDS
        else:
            keywords = self.parameters.plain_kwargs(kwargs) if kwargs else kwargs
        is_usual = plain is not None and keywords is not None
        if not is_usual and (overloaded := self.parameters.overloaded(args, kwargs)):
            return call_overloads(form, overloaded, args, dict(kwargs))
        try:
            if plain is None or keywords is None:
                return self._convert_and_run(action, args, kwargs)
            try:
                return self._run(action, plain, keywords)
            except TypeError:
                # If an argument is missing or repeated, `convert` raises a clearer error.
                self.parameters.convert(args, kwargs)
                raise
        except Exception as error:
            prefix_error(error, form.__name__)
            raise

    def _convert_and_run(self, action: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        out = kwargs.pop("out", None) if self.out and action == RETURNS else None
        plain = self.parameters.plain_args(args)
        keywords = self.parameters.plain_kwargs(kwargs)
        if plain is None or keywords is None:
            converted, keywords = self.parameters.convert(args, kwargs)
            plain = tuple(converted)
        if out is None:
            return self._run(action, plain, keywords)
        outputs.check_out(self.out, tensors_in(out), tensors_in((plain, keywords)))
        if isinstance(out, Tensor):
            with_dtype = Out.EXACT not in self.out
            keywords = keywords | self.parameters.implied_by(out, plain, keywords, with_dtype)
            if self.takes_destination and not self.in_float32:
                result = self.body(*plain, **keywords, out=out)
                return out if result is out else outputs.fill_out(self.out, out, result)
        return outputs.fill_out(self.out, out, self._compute(plain, keywords))

    def _run(self, action: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if action == WRITES:
            return self._write(args, kwargs)
        result = self._compute(args, kwargs)
        if action == RESHAPES:
            return outputs.reshape_in_place(args[0], result)
        if isinstance(result, TensorBase):
            tensor: Any = result
            if tensor._base is not None:
                _forget_private_bases([tensor], args, kwargs)
        elif isinstance(result, tuple):
            results = tensors_in(result)
            _forget_private_bases(results, args, kwargs)
            if self.one_node and current_thread().grad_enabled:
                join_outputs(results, self.name.rpartition(".")[2])
        return result

    def _compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.has_rows and args and isinstance(args[0], TensorBase):
            first: TensorBase = args[0]
            if not current_thread().primitive_modes and first._desc.numel >= _WORTH_BLOCKS:
                result = current_backend().run_in_blocks(self, args, kwargs)
                if result is not None:
                    return result
        if self.in_float32:
            return call_in_float32(self.body, args, kwargs)
        return self.body(*args, **kwargs) if kwargs else self.body(*args)

    def _write(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        target: Tensor = args[0]
        if not isinstance(target, TensorBase):
            raise TypeError(f"only a tensor can be written to, not {type(target).__name__}")
        is_widened = self.in_float32 and dtypes.accumulator(target.dtype) is not target.dtype
        if self.takes_destination and not is_widened:
            result: Tensor = self.body(*args, **kwargs, out=target)
            if result is target:
                return target
        else:
            if current_thread().grad_enabled and (
                any([x.requires_grad for x in tensors_in((args, kwargs))])
                or (current_thread().primitive_modes and function_transforms())
            ):
                # The body may save its input, so it gets a copy that will not be overwritten.
                args = (view_history.before_write(target).clone(), *args[1:])
            result = self._compute(args, kwargs)
        outputs.assign(target, result)
        if self.is_comparison:
            outputs.record_zero_gradient(target, kwargs.get("other", args[-1]))
        return target


def prefix_error(error: Exception, name: str) -> None:
    """Prefixes the error's message with the op's name, replacing the name of any inner op."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        cause = vars(error).setdefault("_cause", error.args[0])
        error.args = (f"{name}(): {cause}",)


def _forget_private_bases(results: list[Tensor], args: tuple[Any, ...], kwargs: Any) -> None:
    """Stops a result from counting as a view if no argument or other result shares its storage."""
    first = args[0] if args and isinstance(args[0], TensorBase) else None
    for result in results:
        storage = result._storage
        if result._base is None or (first is not None and first._storage is storage):
            continue
        sharers = 0
        for other in tensors_in((args, kwargs)) + results:
            sharers += other._storage is storage
        if sharers == 1:
            result._forget_base()


def call_in_float32(body: Form, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls `body` with 16-bit floats widened to float32, and rounds the result once.

    If the floating-point arguments differ in dtype, they are passed unchanged.
    """
    tensors = tensors_in((args, kwargs))
    floats = {tensor.dtype for tensor in tensors if tensor.dtype.is_inexact}
    if len(floats) != 1 or dtypes.accumulator(*floats) in floats:
        return body(*args, **kwargs)
    wide = [tensor.to(dtypes.accumulator(tensor.dtype)) for tensor in tensors]
    args, kwargs = replace_tensors((args, kwargs), wide)
    return body(*args, **kwargs).to(*floats)


OPS: dict[str, Op] = {}


def namespace(name: str) -> dict[str, Form]:
    """Returns the functions of a namespace such as "linalg". The top level is named ""."""
    forms = [(*path.rpartition("."), f) for each in OPS.values() for path, f in each.forms.items()]
    return {last: function for space, _, last, function in forms if space == name}


def op(
    name: str | None = None,
    *,
    method: bool = False,
    inplace: bool = False,
    reshapes: bool = False,
    out: bool | Out = False,
    operator: str | None = None,
    attribute: bool = False,
    aliases: Sequence[str] = (),
    in_float32: bool = False,
    rows: int | None = None,
    mutates: bool = False,
    one_node: bool = False,
) -> Callable[[Function], Function]:
    """Declares a public op. The function checks and promotes its arguments, then calls primitives.

    The op is named after the function unless `name` is given. A name that ends in a dot is a
    namespace: "linalg." puts the op in `refflow.linalg`, and "Tensor." makes it a method only. An
    op whose name ends in an underscore, such as `fill_`, exists only in place, and its function
    returns the tensor's new values.

    - `method` adds `x.name(...)`, and `attribute` adds `x.name`.
    - `inplace` adds `x.name_(...)`. `reshapes` adds the same for a view, by changing the tensor's
      metadata.
    - `out` accepts `out=`. The result is cast to the dtype of that tensor, unless flags of `Out`
      say otherwise.
    - `one_node` gives all outputs of a composite one `grad_fn`, whose hooks see all their
      gradients.
    - `operator="add"` adds `__add__`, `__radd__` and, together with `inplace`, `__iadd__`.
    - `aliases` lists other names. Those without a namespace become methods too. An alias that ends
      in an underscore exports the in-place form as a function, as in `refflow.exp_`.
    - `in_float32` makes a composite compute 16-bit operands in float32 and round the result once.
    - `rows` says that the op treats rows independently, so a backend may run it on blocks of them.
      A row is that many last dims, or all dims from the argument `dim` on. A negative number counts
      the dims before a row instead. A loss may still reduce over its rows.
    - `mutates` says that the function of an op with a trailing underscore changes the tensor
      itself.

    If the function has a keyword parameter `out`, it receives the destination of the in-place and
    `out=` forms. It passes the destination to its last primitive, so the result need not be copied.
    """

    def declare(body: Function) -> Function:
        path = name or ""
        path += body.__name__ if path.endswith(".") or not path else ""
        short = path.rpartition(".")[2]
        entry = OPS[path] = Op(path, body, Out(out))
        entry.is_attribute, entry.in_float32, entry.one_node = attribute, in_float32, one_node
        entry.has_rows, entry.rows = rows is not None, rows or 0
        entry.is_comparison = operator in _COMPARISONS

        only_in_place = short.endswith("_") and not short.startswith("_") and not mutates
        function = _form(entry, WRITES if only_in_place else RETURNS, short)
        writer = None
        if inplace or reshapes:
            writer = _form(entry, RESHAPES if reshapes else WRITES, short + "_")
        for each in (path, *aliases):
            space, _, last = each.rpartition(".")
            entry.forms[each] = writer if writer and last.endswith("_") else function
            if (each == path or not space) and not (writer and last.endswith("_")):
                if method or attribute:
                    entry.forms[f"Tensor.{last}"] = function
                if writer:
                    entry.forms[f"Tensor.{last}_"] = writer
        if operator:
            entry.forms |= _operators(entry, operator, function, writer)
        for each, form in entry.forms.items():
            if each.startswith("Tensor."):
                member = _attribute(form) if attribute else form
                setattr(Tensor, each.removeprefix("Tensor."), member)
        return cast(Function, function)

    return declare


def _form(entry: Op, action: int, name: str) -> Form:
    """Returns a function through which programs call the op. Its attribute `op` is the `Op`."""

    def form(*args: Any, **kwargs: Any) -> Any:
        return entry.call(form, action, args, kwargs)

    update_wrapper(form, entry.body).__name__ = name
    vars(form).update(op=entry, action=action, writes=action != RETURNS)
    if entry.takes_destination and not (entry.out and action == RETURNS):
        vars(form)["__signature__"] = entry.signature
    return form


def copy_of(form: Any) -> Any:
    """Returns another function that calls the op as `form` does."""
    return update_wrapper(_form(form.op, form.action, form.__name__), form)


# When this module is compiled, its functions have Cython's type instead of `FunctionType`.
FUNCTION_TYPES = (FunctionType, type(namespace))


def _attribute(view: Form) -> property:
    """Returns a property for a view. An assignment such as `z.real = 0` writes to the view."""
    return property(view, lambda x, value: view(x).__setitem__(..., value))


def _operators(entry: Op, symbol: str, function: Form, writer: Form | None) -> dict[str, Form]:
    if entry.body.__code__.co_argcount == 1:
        return {f"Tensor.__{symbol}__": function}
    forms = {f"Tensor.__{symbol}__": _operator(entry, function, RETURNS, False)}
    if symbol not in _COMPARISONS:
        forms[f"Tensor.__r{symbol}__"] = _operator(entry, function, RETURNS, True)
        if writer:
            forms[f"Tensor.__i{symbol}__"] = _operator(entry, writer, WRITES, False)
    return forms


def _operator(entry: Op, form: Form, action: int, is_reflected: bool) -> Form:
    """Returns a binary operator. It accepts NumPy arrays, and leaves unknown types to Python."""

    def operator(x: Tensor, other: Any) -> Any:
        if not isinstance(other, (TensorBase, float, int)) and not isinstance(other, _NUMBERS):
            if isinstance(other, np.ndarray):
                other = x.new_tensor(other, dtype=dtypes.of_numpy(other.dtype))
            elif not overloaded_args((other,)):
                return NotImplemented
        return entry.call(form, action, (other, x) if is_reflected else (x, other), _NO_KEYWORDS)

    return operator
