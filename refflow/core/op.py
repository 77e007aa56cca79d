"""`@op`: from one function, every spelling of an op that PyTorch has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any, TypeVar, cast

import numpy as np

from refflow.core import autocast, dtypes, history, plan
from refflow.core.arguments import Parameters
from refflow.core.graph import ZeroDerivative, join_outputs
from refflow.core.inplace import Out as Out, check_out, in_place, reshaping_in_place, with_out
from refflow.core.modes import thread, unusual
from refflow.core.overriding import hand_over, overriders
from refflow.core.tensor import TENSOR_TYPES, Tensor
from refflow.core.varying import SharedPlans

Form = Callable[..., Any]
Function = TypeVar("Function", bound=Form)


@dataclass
class Op:
    """What is known of an op: for the namespaces, the generated types and the oracle."""

    name: str  # such as "exp", "linalg.inv" or "Tensor.view"
    body: Form
    out: bool
    is_attribute: bool
    forms: dict[str, Form] = field(default_factory=dict)  # by every public name, dotted likewise


OPS: dict[str, Op] = {}


def namespace(name: str) -> dict[str, Form]:
    """The functions of a namespace such as "linalg". That of `refflow` itself is called ""."""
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
    eager: bool = False,
    any_number: bool = False,
    one_node: bool = False,
) -> Callable[[Function], Function]:
    """Declares a public op. The function checks, promotes, and calls primitives or other ops.

    `name` is the function's own, unless it ends in a dot or is given whole: "linalg." puts it in
    that namespace, and "Tensor." makes it a method only. A name that ends in an underscore, as
    `fill_` does, exists only in place: the function returns what the tensor is to hold.

    - `method`: also `x.name(...)`. `attribute`: also `x.name`, without a call.
    - `inplace`: also `x.name_(...)`. `reshapes`: the same for a view, by changing the layout.
    - `out`: takes `out=`, to which the result is cast, unless the flags of `Out` say otherwise.
    - `one_node`: a composite's outputs share one `grad_fn`, whose hooks see all their gradients.
    - `operator`: "add" gives `__add__`, `__radd__` and, with `inplace`, `__iadd__`.
    - `aliases`: other names. Those without a namespace get methods too. With `inplace`, one that
      ends in an underscore is the in-place form as a function: "exp_" gives `refflow.exp_`.
    - `in_float32`: for a composite, 16-bit operands are widened and the result is rounded once.
    - `eager`: makes no plans, because the arguments are data or the result is no tensor.
    - `any_number`: its numbers only become operands, so one plan can serve all: see `varying.py`.
    """

    def declare(definition: Function) -> Function:
        path = name or ""
        path += definition.__name__ if path.endswith(".") or not path else ""
        short = path.rpartition(".")[2]
        body = _in_float32(definition) if in_float32 else definition
        parameters = Parameters(definition)

        def publish(form: Form, label: str, takes_out: bool | Out = False) -> Form:
            as_op = path if form is body else None
            public = _public(form, label, as_op, parameters, eager, Out(takes_out), any_number)
            public = _with_one_node(public, label) if one_node else public
            update_wrapper(public, definition).__name__ = label
            return public

        only_in_place = short.endswith("_") and not short.startswith("_") and not eager
        function = publish(in_place(body) if only_in_place else body, short, out)
        writer = publish(in_place(body), short + "_") if inplace else None
        if writer and operator in _COMPARISONS:
            writer = update_wrapper(_with_zero_gradient(writer), writer)
        if reshapes:
            writer = update_wrapper(_named(reshaping_in_place(function), short + "_"), definition)

        entry = OPS[path] = Op(path, definition, bool(out), attribute)
        for each in (path, *aliases):
            space, _, last = each.rpartition(".")
            entry.forms[each] = writer if writer and last.endswith("_") else function
            if (each == path or not space) and not (writer and last.endswith("_")):
                if method or attribute:
                    entry.forms[f"Tensor.{last}"] = function
                if writer:
                    entry.forms[f"Tensor.{last}_"] = writer
        if operator:
            entry.forms |= _operators(operator, short, function, writer, definition)
        for each, form in entry.forms.items():
            if each.startswith("Tensor."):
                member = _attribute(form) if attribute else form
                setattr(Tensor, each.removeprefix("Tensor."), member)
        return cast(Function, function)

    return declare


def _public(
    body: Form,
    name: str,
    path: str | None,
    parameters: Parameters,
    eager: bool,
    takes_out: Out,
    any_number: bool,
) -> Form:
    def checked(*args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", None) if takes_out else None
        plain, keywords = parameters.convert(args, kwargs)
        if isinstance(out, Tensor):
            keywords = keywords | parameters.implied_by(
                out, plain, keywords, Out.EXACT not in takes_out
            )
        form = body if out is None else partial(with_out(body, takes_out), out=out)
        if thread.autocast:
            return autocast.call(path if out is None else None, form, plain, keywords)
        return form(*plain, **keywords)

    if eager:
        first = next(iter(parameters.function.__annotations__.values()))
        return _named(checked, name, first == "Tensor")
    shared = SharedPlans(checked) if any_number else None
    return plan.planned(body, name, checked, shared, partial(check_out, takes_out))


def _with_one_node(form: Form, name: str) -> Form:
    def joined(*args: Any, **kwargs: Any) -> Any:
        outputs = form(*args, **kwargs)
        if isinstance(outputs, tuple) and thread.trace is None and thread.grad_enabled:
            join_outputs([x for x in outputs if type(x) in TENSOR_TYPES], name)
        return outputs

    vars(joined).update(vars(form))
    vars(form)["shortcut"] = joined
    return joined


def _with_zero_gradient(compare_: Form) -> Form:
    """The floats that an in-place comparison leaves have the gradient zero in the other operand."""

    def recorded(*args: Any, **kwargs: Any) -> Any:
        target, other = compare_(*args, **kwargs), kwargs.get("other", args[-1])
        is_recording = thread.grad_enabled and thread.trace is None and target.dtype.is_inexact
        if is_recording and isinstance(other, Tensor) and other.requires_grad:
            history.check_recordable(target)
            node = ZeroDerivative((None, other._current_edge()), [other._layout])
            history.rebase(target, (node, 0), had_part=False)
            target._counter.version += target._base is not None  # so that the view catches up
        return target

    vars(compare_)["shortcut"] = recorded
    return recorded


def shortcut(path: str) -> Callable[[Callable[[Form], Form]], None]:
    """Puts `wrap(form)` in the place of each public form that is the one with this dotted name."""

    def replace(wrap: Callable[[Form], Form]) -> None:
        forms = next(entry.forms for entry in OPS.values() if path in entry.forms)
        general = forms[path]
        quick = update_wrapper(wrap(general), general)
        vars(general)["shortcut"] = quick
        for name in [name for name, form in forms.items() if form is general]:
            forms[name] = quick
            if name.startswith("Tensor."):
                setattr(Tensor, name.removeprefix("Tensor."), quick)

    return replace


def _attribute(view: Form) -> property:
    """Assigning to it, as in `z.real = 0`, writes through the view."""
    return property(view, lambda x, value: view(x).__setitem__(..., value))


def _named(function: Form, name: str, takes_tensors: bool = True) -> Form:
    def call(*args: Any, **kwargs: Any) -> Any:
        is_plain = not args or type(args[0]) in TENSOR_TYPES
        is_plain = is_plain or not (takes_tensors or getattr(type(args[0]), "is_global", False))
        if not is_plain and (takers := overriders(args)):
            return hand_over(plan.published(call), takers, args, kwargs)
        if unusual and (made := plan.made_by_mode(call, args, kwargs)) is not NotImplemented:
            return made
        try:
            if "placement" in kwargs and (takers := overriders(kwargs.values())):
                return hand_over(plan.published(call), takers, args, kwargs)
            return function(*args, **kwargs)
        except Exception as error:
            plan.blame(error, name)
            raise

    vars(call)["entry"] = function
    return call


def _in_float32(body: Form) -> Form:
    def widened(*args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        plan.describe([args, kwargs], tensors)
        floats = {tensor.dtype for tensor in tensors if tensor.dtype.is_inexact}
        if len(floats) != 1 or dtypes.accumulator(*floats) in floats:
            return body(*args, **kwargs)
        wide = [tensor.to(dtypes.accumulator(tensor.dtype)) for tensor in tensors]
        args, kwargs = plan.substitute([args, kwargs], iter(wide))
        return body(*args, **kwargs).to(*floats)

    return widened


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")  # Python reflects these by itself


def _operators(
    symbol: str, name: str, function: Form, writer: Form | None, definition: Form
) -> dict[str, Form]:
    if definition.__code__.co_argcount == 1:
        return {f"Tensor.__{symbol}__": function}
    forms = {f"Tensor.__{symbol}__": plan.planned_pair(function, name, _with_other(function))}
    if symbol not in _COMPARISONS:
        forms[f"Tensor.__r{symbol}__"] = _with_other(lambda x, other: function(other, x))
        if writer:
            forms[f"Tensor.__i{symbol}__"] = plan.planned_pair(
                writer, name + "_", _with_other(writer)
            )
    return forms


def _with_other(function: Form) -> Form:
    """An operator takes NumPy arrays too, and leaves what it does not know to Python."""

    def call(x: Tensor, other: Any) -> Any:
        if isinstance(other, (int, float, complex, Tensor, np.number, np.bool_)):
            return function(x, other)
        if isinstance(other, np.ndarray):
            return function(x, x.new_tensor(other, dtype=dtypes.of_numpy(other.dtype)))
        return function(x, other) if overriders([other]) else NotImplemented

    return call
