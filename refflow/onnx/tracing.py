"""Captures a model as often as its dynamic sizes need, and makes one program of that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from refflow.core.dispatch.primitive import copy
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape, memory_format
from refflow.onnx.axes import Axis, Sizes, Trial, trials
from refflow.onnx.capture import Capture, capture
from refflow.onnx.errors import OnnxExporterError, Origin
from refflow.onnx.fitting import first_difference, generalise
from refflow.onnx.lowering import lower
from refflow.onnx.program import Program


class Traced(NamedTuple):
    program: Program
    shapes: list[list[int | str | None]]  # of the outputs: a size, an axis's name, or unknown


class _Run(NamedTuple):
    program: Program
    shapes: list[Shape]  # of the outputs
    path: list[tuple[str, Origin]]  # the primitives, but for copies, which strides decide on
    numbers: list[list[str]]  # for each of those, its 0-d operands that follow no input


@dataclass
class Tracer:
    run: Callable[[list[Tensor]], Any]
    inputs: Sequence[Tensor]
    names: Sequence[str]
    state: Mapping[str, Tensor]
    opset: int

    def trace(self, axes: Sequence[Axis]) -> Traced:
        example = self._lowered(self._captured(self.inputs))
        if not axes:
            return Traced(example.program, [list(shape) for shape in example.shapes])
        failures: list[tuple[str, Exception]] = []
        for trial in trials(axes):
            runs = {}
            for sizes in (*trial.corners, trial.check):
                if sizes == trial.example:
                    runs[sizes] = example
                    continue
                try:
                    captured = self._captured(trial.resized(self.inputs, sizes))
                except OnnxExporterError:
                    raise
                except Exception as error:  # it is the model's own, and may be of any class
                    failures.append((trial.describe(sizes), error))
                    break
                runs[sizes] = self._lowered(captured)
            else:
                return _joined(runs, example, trial)
        where, cause = failures[0]
        raise Origin().error(
            f"its sizes cannot vary, since at {where} it raises: {cause}"
        ) from cause

    def _captured(self, inputs: Sequence[Tensor]) -> Capture:
        copies = [x.detach().clone(memory_format=memory_format.contiguous_format) for x in inputs]
        return capture(self.run, copies, self.state)

    def _lowered(self, captured: Capture) -> _Run:
        steps = [step for step in captured.steps if step.node.primitive is not copy]
        return _Run(
            lower(captured, self.names, self.opset),
            [value.meta.shape for value in captured.outputs],
            [(step.node.primitive.name, step.origin or Origin()) for step in steps],
            [[str(each) for each in step.known.values() if not each.ndim] for step in steps],
        )


def _joined(runs: dict[Sizes, _Run], example: _Run, trial: Trial) -> Traced:
    (reference, first), *others = runs.items()
    for sizes, run in (*others, (trial.example, example)):
        both = f"at {trial.describe(reference)} than at {trial.describe(sizes)}"
        for a, b in zip_longest(first.path, run.path):
            if a != b:
                raise (a or b)[1].error(f"the code runs other ops {both}")
        if list(map(len, first.shapes)) != list(map(len, run.shapes)):
            raise Origin().error(f"its outputs have other ranks {both}")
        if sizes in runs and (found := first_difference(first.program, run.program)):
            raise found.origin.error(f"it needs other operators {both}")
    # The example's operators cannot be compared, since a dim of 1 needs fewer. Its numbers can.
    for at, (_, origin) in enumerate(first.path):
        usual = first.numbers[at]
        if all(run.numbers[at] == usual for _, run in others) and example.numbers[at] != usual:
            raise origin.error(
                f"it uses the numbers {', '.join(usual)} at {trial.describe(reference)}, "
                f"and others at {trial.describe(trial.example)}"
            )
    program = generalise({sizes: run.program for sizes, run in runs.items()}, trial)
    return Traced(program, _output_shapes(runs | {trial.example: example}, trial))


def _output_shapes(runs: Mapping[Sizes, _Run], trial: Trial) -> list[list[int | str | None]]:
    histories = zip(*runs, strict=True)
    names = {sizes: axes[0].name for sizes, axes in zip(histories, trial.variables, strict=True)}
    return [
        [
            sizes[0] if len(set(sizes)) == 1 else names.get(sizes)
            for sizes in zip(*shapes, strict=True)
        ]
        for shapes in zip(*(run.shapes for run in runs.values()), strict=True)
    ]
