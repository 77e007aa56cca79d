"""Explains what an op does, by running its cases and reading its source."""

from __future__ import annotations

import importlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import refflow
from refflow.core.dispatch.backend import Kernel
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.op import OPS
from refflow.core.dispatch.primitive import Primitive
from refflow.core.dispatch.reference import Reference
from refflow.oracle.bounds.judge import Mismatch, Verdict
from refflow.oracle.case import Case, Judged
from refflow.oracle.cases import cases_of, select
from refflow.oracle.outcome import CannotCheckError, Outcome
from refflow.oracle.reports import repro, source
from refflow.oracle.targets.backend import BackendTarget

_SMALL = 200  # Only cases with at most this many elements are run.


class Source(NamedTuple):
    place: str  # The file and the line.
    text: str


class Part(NamedTuple):
    """A primitive that an op calls."""

    primitive: Primitive
    call: Call  # One call that the op makes to this primitive.
    body: Source
    gradients: list[Source]  # The gradient rules that are defined outside the decorator.
    kernels: list[str]  # The backends that have a kernel for it.

    def __str__(self) -> str:
        backends = ", ".join(["reference", *self.kernels])
        return f"{self.primitive.name} ({self.primitive.rounding.name.lower()}): {backends}"


class Explanation(NamedTuple):
    name: str
    signature: str
    doc: str
    spellings: list[str]
    dtypes: dict[str, str]  # Maps the inputs' dtypes to the results', or to an exception class.
    edges: dict[str, str]  # Maps each call with a 0-d or empty input to its outcome.
    source: Source
    parts: list[Part]

    def grouped_dtypes(self) -> list[tuple[str, str]]:
        """Groups the input dtypes that have the same outcome."""
        groups = defaultdict(list)
        for given, result in self.dtypes.items():
            groups["the same" if given.partition(",")[0] == result else result].append(given)
        return [(" | ".join(inputs), result) for result, inputs in groups.items()]


class _Recording(Reference):
    """The reference backend, which also records the first call of each primitive."""

    def __init__(self) -> None:
        super().__init__("reference")
        self.calls: dict[Primitive, Call] = {}

    def fallback(self, call: Call) -> Kernel:
        self.calls.setdefault(call.primitive, call)
        return super().fallback(call)


def resolve(name: str) -> str:
    """Returns the op that has this name.

    The ops' own names are tried first, then their aliases, then the last parts of dotted names.
    """
    name = name.removeprefix("refflow.").removeprefix("torch.")
    name = f"nn.functional.{name[2:]}" if name.startswith("F.") else name
    spelled = [op for op, entry in OPS.items() if {name, f"Tensor.{name}"} & entry.forms.keys()]
    found = [name] if name in OPS else spelled[:1] or select([name])
    if len(found) > 1:
        raise CannotCheckError(f"{name!r} may mean {' or '.join(found)}")
    return found[0]


def explain(name: str) -> Explanation:
    op = OPS[resolve(name)]
    cases = [
        case
        for case in cases_of(op.name)
        if case.form == op.name and case.size < _SMALL and not case.has_gradient
    ]
    recording = _Recording()
    target = BackendTarget(recording)
    target.run(next((case for case in cases if case.rule == "plain"), cases[0]))
    calls = dict(recording.calls)  # Copy now, since cases of other dtypes would add casts.
    typed = {case: target.run(case) for case in cases if case.rule in ("plain", "dtypes")}
    edges = {case: target.run(case) for case in filter(_is_at_an_edge, cases)}
    return Explanation(
        op.name,
        str(op.signature).replace("'", "").replace("dtypes.", ""),
        inspect.cleandoc(op.body.__doc__ or ""),
        list(op.forms),
        {", ".join(case.dtypes): _dtypes(found) for case, found in typed.items() if case.dtypes},
        {_call(case): _outcome(case, found) for case, found in edges.items()},
        _source(op.body),
        [_part(primitive, call) for primitive, call in calls.items()],
    )


def _is_at_an_edge(case: Case) -> bool:
    return any(not x.values.ndim or not x.values.size for x in list(case.inputs.values())[:1])


def _call(case: Case) -> str:
    return repro.summary(case, Mismatch(Verdict.CONVENTION, "", ""))


def _dtypes(outcome: Outcome) -> str:
    if outcome.raised:
        return outcome.raised.classes[0]
    return ", ".join(dict.fromkeys(value.dtype for value in outcome.results.values())) or "None"


def _outcome(case: Case, outcome: Outcome) -> str:
    """Describes an outcome. Values are shown only for empty inputs, where the op defines them."""
    if outcome.raised:
        return str(outcome.raised)
    from_nothing = not case.size and case.judged is not Judged.LAYOUT
    return ", ".join(
        f"{value.dtype}{list(value.array.shape)}"
        + (
            f" of {source.shortest(value.array.flat[0])}"
            if from_nothing and value.array.size
            else ""
        )
        for value in outcome.results.values()
    )


def _source(function: Callable[..., Any]) -> Source:
    function = inspect.unwrap(function)
    # `inspect.getsourcelines` would refuse the functions of a compiled module.
    root, code = Path(refflow.__file__).parents[1], function.__code__
    path, number = root / code.co_filename, code.co_firstlineno
    lines = inspect.getblock(path.read_text(encoding="utf-8").splitlines(True)[number - 1 :])
    return Source(f"{path.relative_to(root).as_posix()}:{number}", "".join(lines))


def _part(primitive: Primitive, call: Call) -> Part:
    rules: Iterable[Callable[..., Any]] = dict.fromkeys(primitive.rules.functions.values())
    named = [_source(rule) for rule in rules if rule.__name__ != "<lambda>"]
    kernels = [name for name in ("fast", "cuda") if primitive in _kernels(name)]
    return Part(primitive, call, _source(primitive.body), named, kernels)


def _kernels(backend: str) -> Any:
    """Returns a backend's table of kernels, without starting the backend."""
    try:
        return importlib.import_module(f"refflow._{backend}").backend.kernels
    except ImportError:
        return {}


def cuda_source(part: Part) -> str | None:
    """Returns the source that NVRTC compiles for the call, with its template expanded."""
    from refflow._cuda.kernels.templates import copies, loops
    from refflow._cuda.runtime import compiler

    maker = _kernels("cuda").get(part.primitive)
    if maker is None:
        return None
    template = copies.COPY if maker is copies.copy_kernel else maker
    if not hasattr(template, "source"):
        module = getattr(maker, "func", getattr(maker, "compute", maker)).__module__
        return f"// This kernel is no single formula: {module} puts it together."
    types = [meta.dtype.name for meta in part.call.metas]
    definitions, _, included = template.source(types, loops.USUAL_LOOPS).text.partition(
        '#include "'
    )
    name = included.partition('"')[0]
    return f"{definitions}\n{compiler.headers()[name]}"
