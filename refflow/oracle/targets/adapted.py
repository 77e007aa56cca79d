"""A target that runs the lines of Python that an `Adapter` supplies."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from refflow.core.tensor import dtypes
from refflow.oracle.bounds.rounding import Profile
from refflow.oracle.case import TANGENT, Case, Derivative, Input, Named, carrier, cotangent
from refflow.oracle.outcome import CannotCheckError, Outcome, Raised, Value
from refflow.oracle.reports import source
from refflow.oracle.targets.adapter import Adapter, Tape
from refflow.oracle.targets.signature import Signature, signature_of
from refflow.oracle.targets.spelling import Spelling
from refflow.oracle.targets.target import (
    Target,
    UnsupportedError,
    dtype_name,
    is_inexact,
    is_tensor,
    leaves,
    plain_value,
)

Scope = dict[str, Any]

_NUMPY = "import numpy as np"


class AdaptedTarget(Target):
    def __init__(self, name: str, adapter: Adapter, device: str | None = None) -> None:
        self.adapter, self._device = adapter, device
        if device and not (adapter.use_device or adapter.place):
            raise CannotCheckError(f"{name} has no devices, so it cannot run on {device!r}")
        self._preamble = [
            _NUMPY,
            *(line for line in adapter.imports.splitlines() if line != _NUMPY),
        ]
        if device and adapter.use_device:
            self._preamble.append(adapter.use_device.format(device=repr(device)))
        self._scope: Scope = {}
        try:
            exec("\n".join(self._preamble), self._scope)
            self.module = eval(adapter.module, self._scope)
            scope = dict(self._scope)
            self._make("x", Input(np.ones(2, np.float32), "float32"), scope)
            self._read(scope["x"])
            self._tensor_class = type(scope["x"])
        except Exception as error:
            if isinstance(error, ModuleNotFoundError):
                hint = f"; run `pip install {adapter.install}`" if adapter.install else ""
                raise CannotCheckError(f"{error.name} is not installed{hint}") from None
            where = f" on {device!r}" if device else ""
            raise CannotCheckError(f"cannot start {name}{where}: {Raised.of(error)}") from None

    def forms(self, op: str) -> list[str]:
        return [op] if any(map(self._exists, self.adapter.spellings(op))) else []

    def derivatives(self) -> set[Derivative]:
        steps = self.adapter.gradients, self.adapter.jvp, self.adapter.hvp
        return {kind for kind, step in zip(Derivative, steps, strict=True) if step}

    def profile(self) -> Profile:
        return self.adapter.profile

    def convention(self, op: str, verdict: str, rule: str, dtypes: Sequence[str]) -> str | None:
        covering = (c for c in self.adapter.conventions if c.covers(op, verdict, rule, dtypes))
        return next((each.reason for each in covering), None)

    def describe(self, path: str) -> Signature | None:
        if not path.startswith("Tensor."):
            return super().describe(path)
        method = getattr(self._tensor_class, path.removeprefix("Tensor."), None)
        return None if method is None else signature_of(method)

    def program(
        self, case: Case, differentiated: tuple[str, Input] | None = None
    ) -> source.Listing:
        lines = [*self._preamble, ""]
        for name, input in case.inputs.items():
            lines += self._making(name, input, source.array_literal(input.base, input.recipe))
        lines.append(f"result = {self._call(case)}")
        if differentiated:
            label, grad = differentiated
            for name, each in _directions(case, grad).items():
                lines += self._making(name, each, source.array_literal(each.base, each.recipe))
            lines += self._differentiating(case, label, grad)
        has_bfloat16 = any("bfloat16" in line for line in lines)
        grads = list(_variables(case).values()) if differentiated else []
        force = self.adapter.evaluate.format(x=f"[{', '.join(['result', *grads])}]")
        return source.Listing(
            lines, "{x}_grad", "{x}" if has_bfloat16 else self.adapter.numpy, force
        )

    def _run(self, case: Case, strict: bool) -> Outcome:
        try:
            return self._steps(case)
        except Exception as error:
            if any(re.search(pattern, str(error)) for pattern in self.adapter.refusals):
                raise UnsupportedError(str(Raised.of(error))) from None
            raise

    def _steps(self, case: Case) -> Outcome:
        call, scope = self._call(case), dict(self._scope)
        for name, input in case.inputs.items():
            self._make(name, input, scope)
        scope["result"] = eval(call, scope)
        results = dict(leaves("result", scope["result"]))
        # A lazy framework drops a tensor's graph when it is read, so compute gradients first.
        inexact = [label for label, each in results.items() if self._is_inexact(each)]
        gradients = {}
        if case.has_gradient and inexact:
            first = results[inexact[0]]
            grad = cotangent(tuple(first.shape), self._dtype_of(first))
            for name, each in _directions(case, grad).items():
                self._make(name, each, scope)
            exec("\n".join(self._differentiating(case, inexact[0], grad)), scope)
            gradients = {label: scope[name] for label, name in _variables(case).items()}
        return Outcome(
            {label: self._read(each) for label, each in results.items()},
            {name: self._read(scope[name]) for name in case.inputs},
            {label: self._read(each) for label, each in gradients.items() if each is not None},
        )

    def _call(self, case: Case) -> str:
        names = {input: name for name, input in case.inputs.items()}

        def spell(item: Input | Named) -> str:
            return names[item] if isinstance(item, Input) else self._dtype(item.name)

        if case.function:  # A call from a case list that has a `Definition` runs as it was written.
            is_method = case.via.startswith("Tensor.")
            owner = spell(case.args[0]) if is_method else self.adapter.module
            arguments = source.arguments(case.args[is_method:], case.kwargs, spell)
            return f"{owner}.{case.via.removeprefix('Tensor.')}({arguments})"
        lack = UnsupportedError(f"there is no {case.op}")
        for spelling in filter(self._exists, self.adapter.spellings(case.op)):
            if case.via not in ("", str(spelling)):
                continue
            try:
                return spelling.source(
                    case, self.adapter.module, lambda value: source.literal(value, spell)
                )
            except UnsupportedError as error:
                lack = error
        raise lack

    def _making(self, name: str, input: Input, array: str) -> list[str]:
        adapter = self.adapter
        text = adapter.tensor.format(array=array, dtype=self._dtype(carrier(input.dtype)))
        if self._device and adapter.place:
            text = adapter.place.format(x=text, device=repr(self._device))
        if carrier(input.dtype) != input.dtype:
            text = _step(adapter.cast, "cast").format(x=text, dtype=self._dtype(input.dtype))
        if input.view and input.view.method == "__getitem__":
            text += source.subscript(*input.view.arguments)
        elif input.view:
            method, arguments = input.view
            sizes = source.arguments(arguments, {}, repr)
            text = _step(getattr(adapter, method), method).format(x=text, dims=sizes, shape=sizes)
        lines = [f"{name} = {text}"]
        if input.requires_grad and isinstance(adapter.gradients, Tape) and adapter.gradients.track:
            lines.append(adapter.gradients.track.format(x=name))
        return lines

    def _differentiating(self, case: Case, label: str, grad: Input) -> list[str]:
        """Returns lines that compute the derivatives of the result with this label."""
        style, names = self.adapter.gradients, list(case.tangents)
        if case.derivative is not Derivative.GRADIENT:
            step = self.adapter.jvp if case.derivative is Derivative.JVP else self.adapter.hvp
        elif isinstance(style, Tape):
            backward = style.backward.format(result=label, grad="grad")
            return [backward, *(f"{name}_grad = {style.grad.format(x=name)}" for name in names)]
        else:
            is_complex = any(each.startswith("complex") for each in (*case.dtypes, grad.dtype))
            step = ((is_complex and style.of_complex) or style.gradients) if style else ""
        inputs, tangents = ", ".join(names), ", ".join(f"{name}_tangent" for name in names)
        f = f"lambda {inputs}: {self._call(case)}{label.removeprefix('result')}"
        text = _step(step, case.derivative.value)
        *statements, value = text.format(f=f, inputs=inputs, grad="grad", tangents=tangents).split(
            "\n"
        )
        targets = ", ".join(_variables(case).values())
        return [*statements, f"{targets if targets == TANGENT else f'[{targets}]'} = {value}"]

    def _make(self, name: str, input: Input, scope: Scope) -> None:
        self._dtype(input.dtype)
        scope["array_"] = input.base.copy()
        try:
            exec("\n".join(self._making(name, input, "array_")), scope)
        except Exception as error:
            cause = Raised.of(error).message
            raise UnsupportedError(f"cannot make a {input.dtype} input: {cause}") from error
        if (made := self._dtype_of(scope[name])) != input.dtype:
            raise UnsupportedError(f"a {input.dtype} input becomes {made}")
        if (shape := tuple(scope[name].shape)) != input.values.shape:
            raise UnsupportedError(f"an input of shape {input.values.shape} becomes {shape}")

    def _read(self, value: Any) -> Value:
        if not is_tensor(value):
            return plain_value(value)
        dtype, text = self._dtype_of(value), "x"
        if carrier(dtype) != dtype:
            text = self.adapter.cast.format(x=text, dtype=self._dtype(carrier(dtype)))
        array = eval(self.adapter.numpy.format(x=text), self._scope | {"x": value})
        return Value(dtype, np.array(array), {})

    def _exists(self, spelling: Spelling) -> bool:
        """Whether the installed version of the framework has the spelling's function."""
        return spelling.path.startswith("Tensor.") or not spelling.path or self._has(spelling.path)

    def _has(self, path: str) -> bool:
        try:
            return callable(self.find(path))
        except UnsupportedError:
            return False

    @cached_property
    def _dtypes(self) -> dict[str, tuple[str, Any]]:
        """For each of PyTorch's dtypes that the target has, its expression and its object."""
        adapter, found = self.adapter, {}
        for name in [name for name, each in dtypes.BY_NAME.items() if not each.is_narrow]:
            text = adapter.dtypes.get(name, adapter.dtype.format(module=adapter.module, name=name))
            try:
                found[name] = text, eval(text, self._scope)
            except Exception:
                continue
        return found

    def _dtype(self, name: str) -> str:
        if name not in self._dtypes:
            raise UnsupportedError(f"there is no {name}")
        return self._dtypes[name][0]

    def _dtype_of(self, tensor: Any) -> str:
        if (name := dtype_name(tensor)) in self._dtypes:
            return name
        return next((n for n, (_, each) in self._dtypes.items() if tensor.dtype == each), name)

    def _is_inexact(self, value: Any) -> bool:
        return is_tensor(value) and is_inexact(self._dtype_of(value))


def _directions(case: Case, grad: Input) -> dict[str, Input]:
    """Returns the vectors that a case's derivative is multiplied with, by their names."""
    tangents = {f"{name}_tangent": each for name, each in case.tangents.items()}
    if case.derivative is Derivative.JVP:
        return tangents
    return {"grad": grad} | (tangents if case.derivative is Derivative.HVP else {})


def _variables(case: Case) -> dict[str, str]:
    """Returns the variable that holds each of a case's derivatives, by its label."""
    if case.derivative is Derivative.JVP:
        return {TANGENT: TANGENT}
    return {f"{name}.grad": f"{name}_grad" for name in case.tangents}


def _step(line: str, name: str) -> str:
    if not line:
        raise UnsupportedError(f"the adapter has no {name}")
    return line
