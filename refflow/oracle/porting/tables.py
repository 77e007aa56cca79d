"""Builds the tables that map PyTorch's APIs to a target's.

They come from an adapter's spellings and the target's real signatures. refflow's signatures stand
in for PyTorch's, so torch is not needed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import refflow
from refflow.core.dispatch.arguments import Options
from refflow.core.dispatch.op import OPS
from refflow.oracle import targets
from refflow.oracle.cases import select
from refflow.oracle.outcome import CannotCheckError
from refflow.oracle.porting.comparison import Likeness, Row, hardest, rows
from refflow.oracle.reports.escaping import code_span, markdown_text
from refflow.oracle.running.worker import CrashError, HangError, Worker
from refflow.oracle.targets.adapter import Adapter
from refflow.oracle.targets.signature import Parameter, Signature, signature_of
from refflow.oracle.targets.spelling import Spelling

_TIMEOUT = 60.0  # The seconds allowed for one signature, which may import a part of the target.
_BESIDES_OPS = ("__version__", "flash_attn.__version__", "cuda.is_bf16_supported", "amp.autocast")
_OTHER_PACKAGES = ("flash_attn.",)

Describe = Callable[[str], Signature | None]


@dataclass
class Entry:
    """The table of one API."""

    name: str  # PyTorch's name, without "torch."
    likeness: Likeness
    twin: str = ""  # The target's counterpart, as a program spells it.
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)

    @property
    def full_name(self) -> str:
        return _in_full(self.name)


def entries(target: str, only: Sequence[str] = ("*",), python: str | None = None) -> list[Entry]:
    """Returns the tables of the APIs that match a glob in `only`, or raises `CannotCheckError`."""
    adapter = targets.adapter_of(target)
    names = _chosen(only, adapter)
    with closing(Worker(target, _TIMEOUT, python=python)) as worker:

        @functools.cache
        def describe(path: str) -> Signature | None:
            try:
                found: Signature | None = worker.ask("describe", path)()
            except (CrashError, HangError) as error:
                raise CannotCheckError(f"cannot look at {path} in {target}: {error}") from None
            return found

        return [_entry(name, target, adapter, describe) for name in names]


def _chosen(globs: Sequence[str], adapter: Adapter | None) -> list[str]:
    from refflow import distributions

    families = [n for n in distributions.__all__ if isinstance(getattr(distributions, n), type)]
    others = [*_BESIDES_OPS, *(f"distributions.{name}" for name in [*families, "kl_divergence"])]
    others += adapter.others if adapter else ()
    chosen: set[str] = set()
    for glob in (each.removeprefix("torch.") for each in globs):
        matched = {n for n in others if any(fnmatchcase(a, glob) for a in (n, n.split(".")[-1]))}
        try:
            matched.update(select([glob]))
        except CannotCheckError:
            if not matched:
                raise
        chosen |= matched
    return sorted(chosen, key=lambda name: (name.lower(), name))


def _entry(name: str, target: str, adapter: Adapter | None, describe: Describe) -> Entry:
    ours = _ours(name)
    forms = [form for form in OPS[name].forms if form != name] if name in OPS else []
    aliases = [
        _in_full(form) for form in forms if not form.startswith("Tensor.") and form[-1] != "_"
    ]
    if adapter:
        module = adapter.module
        spellings = [adapter.others[name]] if name in adapter.others else adapter.spellings(name)
    else:
        module, spellings = target, [_as_in_pytorch(name, ours, describe(name))]
    spellings = [each for each in spellings if each.formula or describe(each.path)]
    notes = [adapter.notes[name]] if adapter and name in adapter.notes else []
    if not spellings:
        absent = f"{markdown_text(target)} does not have it."
        lack = "The adapter has no spelling for it." if adapter else absent
        lone = [Row(each, None, "Rewrite.") for each in ours]
        return Entry(name, Likeness.MISSING, "", lone, notes or [lack], aliases)
    first, *fallbacks = spellings
    marks = [Likeness.USAGE] if notes or first.condition else []
    if adapter and name in adapter.others and name in OPS:
        notes.append("`refflow check` does not test this pair.")
    if first.formula:
        likeness = Likeness.COMPOSED if first.formula.count("(") > 1 else Likeness.USAGE
        table = [_in_formula(each, first) for each in ours]
        return Entry(name, likeness, _spelt(first, module), table, notes, aliases)
    theirs = describe(first.path)
    assert theirs is not None
    if first.condition:
        instead = " or ".join(code_span(_spelt(each, module)) for each in fallbacks)
        notes.append(f"It fits only some calls{f'; for others try {instead}' if instead else ''}.")
    if theirs.text is not None:
        notes.append(f"A string, here {code_span(repr(theirs.text))}.")
    parameters = theirs.parameters
    if parameters is None:
        notes.append("It has no signature to ask, so its side shows only what is passed to it.")
        parameters = _assumed(ours, first)
    elif first.path.startswith("Tensor.") and parameters and not parameters[0].stars:
        receiver = ours[0].name if name.startswith("Tensor.") and ours else parameters[0].name
        # The receiver is never passed by keyword.
        parameters = (Parameter(receiver), *parameters[1:])
    table = rows(ours, parameters, first, adapter.inert if adapter else ())
    marks += [Likeness.NAMES] if first.path != name and first.path not in forms else []
    likeness = hardest([*marks, *(row.likeness for row in table)])
    return Entry(name, likeness, _spelt(first, module), table, notes, aliases)


def _ours(name: str) -> list[Parameter]:
    if name.startswith(_OTHER_PACKAGES):
        return []
    try:
        api = OPS[name].body if name in OPS else functools.reduce(getattr, name.split("."), refflow)
    except AttributeError:
        raise CannotCheckError(f"the adapter names {name!r}, which refflow does not have") from None
    found = []
    for each in signature_of(api).parameters or ():
        if name in OPS and each.name == "out":
            continue
        if each.stars == "**" and each.name == "options":
            found += [_keyword(key) for key in Options.__annotations__]
        elif not each.name.startswith("_"):
            found.append(each)
    return found + [_keyword("out")] * (name in OPS and OPS[name].out)


def _keyword(name: str) -> Parameter:
    """Returns a keyword parameter that `@op` or `Options` adds to the function's own."""
    is_flag = name in ("requires_grad", "pin_memory")
    return Parameter(name, False if is_flag else None, is_keyword_only=True)


def _as_in_pytorch(name: str, ours: Sequence[Parameter], theirs: Signature | None) -> Spelling:
    """Pairs parameters without an adapter: by name, and required ones also by position."""
    known = theirs.parameters if theirs else None
    if known is None or any(each.stars == "**" for each in known):
        return Spelling(name, renamed={each.name: each.name for each in ours})
    names, leading = {each.name for each in ours}, []
    for mine, other in zip(ours, known, strict=False):
        is_stranger = other.name not in names and mine.name not in {each.name for each in known}
        if not (mine.name == other.name or (is_stranger and "=" not in str(mine))):
            break
        leading.append(mine.name)
    return Spelling(name, by_position=tuple(leading))


def _assumed(ours: Sequence[Parameter], spelling: Spelling) -> tuple[Parameter, ...]:
    names = {name: name for name in spelling.by_position} | dict(spelling.renamed)
    by_name = {each.name: each for each in ours}
    passed = [by_name[n]._replace(name=theirs) for n, theirs in names.items() if n in by_name]
    return (*passed, *(Parameter(n) for n in spelling.always if n not in names.values()))


def _in_formula(ours: Parameter, spelling: Spelling) -> Row:
    if ours.name in spelling.parameters:
        return Row(ours, None, "Rewrite: it goes into the expression.")
    return rows([ours], [], spelling)[0]


def _spelt(spelling: Spelling, module: str) -> str:
    if spelling.formula:
        return spelling.formula.format_map({name: name for name in spelling.parameters})
    return f"{module}.{spelling.path}"


def _in_full(name: str) -> str:
    return name if name.startswith(_OTHER_PACKAGES) else f"torch.{name}"
