"""Plans: what an op decided for one kind of call, kept so that it need not decide again.

An op's body checks, promotes and lays out, and all of that depends on its operands' layouts, not
on their values. So the body runs once, on placeholders, while the primitives that it calls are
written down. That list is the plan. Later calls with the same layouts only replay it.

A body that does look at values, as `nonzero` must, trips over its placeholders. It is then run on
the real tensors each time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

from refflow.core import modes
from refflow.core.backend import current_backend
from refflow.core.capturing import CONSTANT
from refflow.core.layout import Layout
from refflow.core.modes import thread, unusual
from refflow.core.overriding import hand_over, overriders
from refflow.core.replay import Traced, replayer
from refflow.core.signatures import (
    OWN_KEYS,
    describe as describe,
    is_worth_keeping,
    key_of,
    substitute as substitute,
)
from refflow.core.tensor import TENSOR_TYPES, Tensor

if TYPE_CHECKING:
    from refflow.core.step import Step, ViewStep
    from refflow.core.varying import SharedPlans

Plan = Callable[..., Any]
"""Takes the tensors among a call's arguments, in order, and returns the call's result."""

CAPACITY = 1 << 14  # entries in all caches together
_caches: list[dict[Any, Any]] = []
_entries = 0


def new_cache() -> dict[Any, Any]:
    _caches.append({})
    return _caches[-1]


def remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    global _entries
    _entries += 1
    if _entries > CAPACITY:
        _entries = 0
        for each in _caches:
            each.clear()
    cache[key] = value


def context() -> modes.Context:
    """The process's context, with this thread's overrides."""
    backend, process = current_backend(), modes.process
    where = thread.devices[-1] if thread.devices else process.default_device
    is_watched = bool(thread.watchers)
    gpu = process.gpu if thread.gpu is None else thread.gpu
    return modes.context_of(
        backend, process.default_dtype, where, gpu, process.determinism, thread.autocast, is_watched
    )


class NeedsValues(BaseException):
    """A body reached for more of a tensor than its layout."""


class Placeholder(Tensor):
    """A tensor of which only the layout is known."""

    __slots__ = ("register",)

    register: int

    def __new__(cls, layout: Layout, register: int) -> Self:
        self = object.__new__(cls)
        self._layout, self.register = layout, register
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise NeedsValues if name in Tensor.__slots__ else AttributeError(name)


class Instruction(NamedTuple):
    step: Step | ViewStep
    operands: list[int]
    results: list[int]
    in_place: bool = False  # then the first operand is the tensor to write


class Trace:
    """The steps that a body has asked for so far, over numbered registers."""

    def __init__(self) -> None:
        self.registers: list[Tensor | None] = []  # constants, and room for all else
        self.instructions: list[Instruction] = []

    def placeholder(self, layout: Layout) -> Placeholder:
        self.registers.append(None)
        return Placeholder(layout, len(self.registers) - 1)

    def register(self, tensor: Tensor) -> int:
        if isinstance(tensor, Placeholder):
            return tensor.register
        tensor._storage.mark = CONSTANT
        self.registers.append(tensor)
        return len(self.registers) - 1

    def root(self, register: int) -> int:
        """The register of the tensor whose memory is seen through this one."""
        for step, operands, results, in_place in reversed(self.instructions):
            if register in results and (in_place or step.is_view):
                register = operands[0]
        return register

    def add(self, step: Step | ViewStep, operands: Sequence[Tensor]) -> list[Placeholder]:
        sources = [self.register(operand) for operand in operands]
        results = [self.placeholder(layout) for layout in step.call.results]
        self.instructions.append(Instruction(step, sources, [each.register for each in results]))
        return results


def perform(step: Step | ViewStep, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Runs a step, or writes it down if a body is being planned."""
    if thread.trace is not None:
        return thread.trace.add(step, operands)
    results = step.run(*operands)
    return results if step.several else [results]


def traced(body: Plan, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> Traced | None:
    """What `body` asks for when the tensors among its arguments are placeholders."""
    trace = Trace()
    unusual.append(None)
    try:
        thread.trace = trace  # inside the `try`, so that no interrupt can leave it set
        inputs = [trace.placeholder(tensor._layout) for tensor in tensors]
        args, kwargs = substitute([args, kwargs], iter(inputs))
        returned = body(*args, **kwargs)
    except NeedsValues:
        return None
    finally:
        thread.trace = None
        unusual.pop()
    outputs: list[Tensor] = []
    describe([returned], outputs)
    if not all(isinstance(output, Placeholder) for output in outputs):
        return None  # a constant must not be handed out: its owner could write to it
    return Traced(trace, len(inputs), returned, [trace.register(output) for output in outputs])


def make_plan(body: Plan, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> Plan | None:
    found = traced(body, args, kwargs, tensors)
    return found and replayer(found)


def planned(
    body: Plan,
    name: str,
    checked: Plan | None = None,
    shared: SharedPlans | None = None,
    check_out: Plan | None = None,
) -> Plan:
    """`body` behind a cache of its plans. Calls from outside any op go through `checked`.

    `shared` may have a plan for calls whose numbers keep changing.
    """
    plans, entry = new_cache(), checked or body

    def call(*args: Any, **kwargs: Any) -> Any:
        setting = modes.process
        if unusual:
            if thread.trace is not None:
                return body(*args, **kwargs)
            if checked and (made := made_by_mode(call, args, kwargs)) is not NotImplemented:
                return made
            setting = context()
        tensors: list[Tensor] = []
        parts: list[Any] = [setting]
        for argument in args:  # `describe`, with its commonest cases spelled out
            kind = type(argument)
            if kind in TENSOR_TYPES:
                parts.append(argument._layout)
                tensors.append(argument)
            else:
                parts.append(argument if kind in OWN_KEYS else key_of(argument, tensors))
        try:
            if kwargs:
                parts += dict, tuple(kwargs), describe(kwargs.values(), tensors)
                if check_out and kwargs.get("out") is not None:
                    check_out(kwargs["out"], tensors)
            plan = plans.get(tuple(parts)) or plan_for(tuple(parts[1:]), args, kwargs, tensors)
            return entry(*args, **kwargs) if plan is _EAGER else plan(*tensors)
        except Exception as error:
            if checked and (takers := other_overriders(error, args, kwargs)):
                return hand_over(published(call), takers, args, kwargs)
            blame(error, name)
            raise

    def plan_for(signature: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Plan:
        is_plain = not checked or TENSOR_TYPES.issuperset(map(type, tensors))
        if not is_plain and (takers := overriders([*args, *kwargs.values()])):
            return lambda *_: hand_over(published(call), takers, args, kwargs)
        if shared and (plan := shared.plan(args, kwargs)):
            return plan
        if not is_worth_keeping(signature):
            return _EAGER
        key = context(), *signature
        plan = plans.get(key) or make_plan(entry, args, kwargs, tensors) or _EAGER
        remember(plans, key, plan)
        return plan

    vars(call).update(plan_for=plan_for, entry=entry)
    return call


def made_by_mode(form: Plan, args: Any, kwargs: Any) -> Any:
    return thread.factory(form, args, kwargs) if thread.factory else NotImplemented


def other_overriders(error: Exception, args: Any, kwargs: Any) -> list[Any]:
    """Those that are no tensors. They are looked for only once an op has refused them."""
    takers = overriders([*args, *kwargs.values()]) if isinstance(error, TypeError) else []
    return [] if any(isinstance(each, Tensor) for each in takers) else takers


def published(form: Plan) -> Plan:
    """The function by which programs know an op: its shortcut, if it has one."""
    found: Plan = vars(form).get("shortcut", form)
    return found


def _EAGER() -> None:
    """Stands for the plan of a call that has none."""


def planned_pair(function: Plan, name: str, otherwise: Plan) -> Plan:
    """A shortcut to the plans of `function(a, b)` for two tensors: what an operator needs."""
    plans = new_cache()

    def call(a: Any, b: Any) -> Any:
        if type(b) not in TENSOR_TYPES or type(a) not in TENSOR_TYPES:
            return otherwise(a, b)
        plan = plans.get((modes.process, a._layout, b._layout))
        if plan is None or unusual:
            return learn(a, b)
        try:
            return plan(a, b)
        except Exception as error:
            blame(error, name)
            raise

    def learn(a: Any, b: Any) -> Any:
        layouts = a._layout, b._layout
        result = function(a, b)
        if not unusual:
            plan = vars(function)["plan_for"](layouts, (a, b), {}, [a, b])
            remember(plans, (modes.process, *layouts), function if plan is _EAGER else plan)
        return result

    return call


def blame(error: Exception, name: str) -> None:
    """Starts the error's message with the op's name. The outermost op has the last word."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        cause = vars(error).setdefault("_cause", error.args[0])
        error.args = (f"{name}(): {cause}",)
