"""Plans: what an op decided for one kind of call, kept so that it need not decide again.

An op's body checks, promotes and lays out, and all of that depends on its operands' layouts, not
on their values. So the body runs once, on placeholders, while the primitives that it calls are
written down. That list is the plan. Later calls with the same layouts only replay it.

A body that does look at values, as `nonzero` must, trips over its placeholders. It is then run on
the real tensors each time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from refflow.core import modes
from refflow.core.backend import current_backend
from refflow.core.devices import device
from refflow.core.dtypes import dtype
from refflow.core.layout import Layout
from refflow.core.modes import thread, unusual
from refflow.core.tensor import Tensor

if TYPE_CHECKING:
    from refflow.core.step import Step, ViewStep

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
    return modes.context_of(backend, process.default_dtype, where, thread.autocast, is_watched)


_OWN_KEYS = {int, str, type(None), type(...), dtype, device, Layout}
_MUTABLE = object()
_LONGEST_KEY = 64


def describe(arguments: Iterable[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """A key that is equal only for arguments that an op treats alike. Collects their tensors."""
    key: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if kind is Tensor:  # first, for speed; its subclasses come later
            key.append(argument._layout)
            tensors.append(argument)
        elif kind in _OWN_KEYS:
            key.append(argument)
        elif kind is tuple:
            key.append(describe(argument, tensors))
        elif kind is slice:
            key.append((kind, describe((argument.start, argument.stop, argument.step), tensors)))
        elif isinstance(argument, Tensor):
            key.append(argument._layout)
            tensors.append(argument)
        elif isinstance(argument, (tuple, list)):
            key.append((kind, describe(argument, tensors)))
        elif kind is dict:
            key.append((kind, tuple(argument), describe(argument.values(), tensors)))
        elif kind is bool or isinstance(argument, Enum) or (kind is float and argument):
            key.append((kind, argument))  # True == 1 == 1.0, but they promote differently
        elif isinstance(argument, (float, complex, np.inexact)):
            key.append((kind, repr(argument)))  # 0.0 == -0.0
        else:
            key.append((kind, argument) if isinstance(argument, Hashable) else _MUTABLE)
    return tuple(key)


def _is_worth_keeping(key: Any) -> bool:
    """Not if the arguments are data, such as an array or a long list of indices."""
    if type(key) is tuple:
        return len(key) <= _LONGEST_KEY and all(map(_is_worth_keeping, key))
    return key is not _MUTABLE


class NeedsValues(BaseException):
    """A body reached for more of a tensor than its layout."""


class Placeholder(Tensor):
    """A tensor of which only the layout is known."""

    __slots__ = ("register",)

    def __init__(self, layout: Layout, register: int) -> None:
        self._layout = layout
        self.register = register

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


def substitute(value: Any, tensors: Iterator[Tensor]) -> Any:
    """`value`, with each tensor in it replaced by the next of `tensors`."""
    if isinstance(value, Tensor):
        return next(tensors)
    if type(value) is slice:
        return slice(*substitute([value.start, value.stop, value.step], tensors))
    if type(value) is dict:
        return {name: substitute(item, tensors) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([substitute(item, tensors) for item in value])
    return value


def _make_plan(body: Plan, args: Any, kwargs: Any, tensors: list[Tensor]) -> Plan | None:
    trace = thread.trace = Trace()
    unusual.append(None)
    try:
        inputs = [trace.placeholder(tensor._layout) for tensor in tensors]
        args, kwargs = substitute([args, kwargs], iter(inputs))
        return _compile(trace, len(inputs), body(*args, **kwargs))
    except NeedsValues:
        return None
    finally:
        thread.trace = None
        unusual.pop()


def _compile(trace: Trace, inputs: int, returned: Any) -> Plan:
    outputs: list[Tensor] = []
    describe([returned], outputs)
    if not all(isinstance(output, Placeholder) for output in outputs):
        raise NeedsValues  # a constant must not be handed out: its owner could write to it
    kept = [trace.register(output) for output in outputs]
    spare: list[Any] = trace.registers[inputs:]
    is_tensor = isinstance(returned, Tensor)

    program = []
    last_uses = {r: at for at, each in enumerate(trace.instructions) for r in each.operands}
    for at, (step, operands, results, in_place) in enumerate(trace.instructions):
        run: Plan = getattr(step, "write" if in_place else "run")
        dead = [r for r in operands if last_uses[r] == at and r not in kept]
        where = slice(results[0], results[-1] + 1) if step.several else results[0]
        program.append((run, operands, where, dead))

    if len(program) == 1 and is_tensor and kept == [program[0][2]]:
        run, operands = program[0][:2]
        if operands == list(range(inputs)):
            return run
        if inputs == 1 and operands == [0, 1]:  # a tensor and a number
            return lambda x: run(x, spare[0])
        if inputs == 2 and operands == [0, 0, 1]:  # as in `x += y`
            return lambda x, y: run(x, x, y)
        return lambda *tensors: run(*map([*tensors, *spare].__getitem__, operands))

    # A result that is a view of an intermediate, as that of `matmul` can be, aliases nothing.
    is_private_view = is_tensor and inputs <= trace.root(kept[0]) != kept[0]

    def replay(*tensors: Tensor) -> Any:
        registers: list[Any] = [*tensors, *spare]
        for run, operands, where, dead in program:
            registers[where] = run(*map(registers.__getitem__, operands))
            for register in dead:
                registers[register] = None
        if is_private_view:
            registers[kept[0]]._forget_base()
        if is_tensor:
            return registers[kept[0]]
        return substitute(returned, map(registers.__getitem__, kept))

    return replay


def planned(body: Plan, name: str, checked: Plan | None = None) -> Plan:
    """`body` behind a cache of its plans. Calls from outside any op go through `checked`."""
    plans, entry = new_cache(), checked or body

    def call(*args: Any, **kwargs: Any) -> Any:
        setting = modes.process
        if unusual:
            if thread.trace is not None:
                return body(*args, **kwargs)
            setting = context()
        tensors: list[Tensor] = []
        key = setting, describe((*args, kwargs) if kwargs else args, tensors)
        try:
            if kwargs and kwargs.get("out") is not None:
                _refuse_gradients(tensors)
            plan = plans.get(key) or plan_for(key[1], args, kwargs, tensors)
            return entry(*args, **kwargs) if plan is _EAGER else plan(*tensors)
        except Exception as error:
            blame(error, name)
            raise

    def plan_for(signature: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Plan:
        if not _is_worth_keeping(signature):
            return _EAGER
        key = context(), signature
        plan = plans.get(key) or _make_plan(entry, args, kwargs, tensors) or _EAGER
        remember(plans, key, plan)
        return plan

    vars(call)["plan_for"] = plan_for
    return call


def _refuse_gradients(tensors: list[Tensor]) -> None:
    if thread.grad_enabled and any(tensor.requires_grad for tensor in tensors):
        raise RuntimeError("out= does not support autograd, but an argument requires grad")


def _EAGER() -> None:
    """Stands for the plan of a call that has none."""


def planned_pair(function: Plan, name: str, otherwise: Plan) -> Plan:
    """A shortcut to the plans of `function(a, b)` for two tensors: what an operator needs."""
    plans = new_cache()

    def call(a: Any, b: Any) -> Any:
        if type(b) is not Tensor and not isinstance(b, Tensor):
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
