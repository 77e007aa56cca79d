"""Compares one of PyTorch's APIs with the target's counterpart, parameter by parameter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from refflow.oracle.reports.escaping import code_span
from refflow.oracle.targets.signature import REQUIRED, Parameter, shown
from refflow.oracle.targets.spelling import Choices, Spelling


class Likeness(StrEnum):
    """How closely the target's API matches PyTorch's, from the easiest to port to the hardest.

    If several members apply, the hardest is used.
    """

    SAME = "same"
    NAMES = "only names differ"
    MORE_IN_TARGET = "more parameters in the target"
    MORE_IN_PYTORCH = "more parameters in PyTorch"
    DEFAULTS = "other defaults"
    USAGE = "other usage"
    COMPOSED = "composed of several calls"
    MISSING = "missing"


class Row(NamedTuple):
    ours: Parameter | None
    theirs: Parameter | None
    note: str
    likeness: Likeness = Likeness.SAME


def hardest(likenesses: Sequence[Likeness]) -> Likeness:
    return max(likenesses, key=list(Likeness).index, default=Likeness.SAME)


def rows(
    ours: Sequence[Parameter],
    theirs: Sequence[Parameter],
    spelling: Spelling,
    inert: Sequence[str] = (),
) -> list[Row]:
    """Returns a row for each of PyTorch's parameters, and then for the target's extra ones."""
    twins = _twins(ours, theirs, spelling)
    result = [
        _paired(each, twins[each.name], spelling, ours.index(each), theirs)
        if each.name in twins
        else _only_ours(each, theirs)
        for each in ours
    ]
    taken = {each.name for each in twins.values()}
    spare = [each for each in theirs if each.name not in taken]
    return result + [_only_theirs(each, spelling.always, inert) for each in spare]


def _twins(
    ours: Sequence[Parameter], theirs: Sequence[Parameter], spelling: Spelling
) -> dict[str, Parameter]:
    """Maps the names of PyTorch's parameters to the target's matching parameters.

    The positions and renamings in `spelling` come first. The rest are matched by name.
    """
    named = {each.name: each for each in theirs}
    twins = {}
    in_order = iter(each for each in theirs if each.stars != "**")
    twin = None
    for name in spelling.by_position:
        twin = twin if twin and twin.stars else next(in_order, None)
        if twin:
            twins[name] = twin
    rest = next((each for each in theirs if each.stars == "**"), None)
    for name, keyword in spelling.renamed.items():
        if twin := named.get(keyword, rest):
            twins[name] = twin
    twins = {each.name: twins[each.name] for each in ours if each.name in twins}
    free = named.keys() - {each.name for each in twins.values()} - spelling.always.keys()
    return {each.name: named[each.name] for each in ours if each.name in free} | twins


def _paired(
    ours: Parameter, twin: Parameter, spelling: Spelling, place: int, theirs: Sequence[Parameter]
) -> Row:
    steps: list[tuple[Likeness, str]] = []
    convert = spelling.converted.get(ours.name)
    if twin.stars and not ours.stars:
        keyword = spelling.renamed.get(ours.name)
        how = f"as `{keyword}=`" if keyword else "by position"
        is_renamed = keyword not in (None, ours.name)
        return Row(ours, twin, f"Pass it {how}.", Likeness.NAMES if is_renamed else Likeness.SAME)
    if ours.name != twin.name:
        steps.append((Likeness.NAMES, f"Rename to `{twin.name}`."))
    if isinstance(convert, Choices):
        pairs = [
            f"{code_span(repr(a))} as {code_span(repr(b))}" for a, b in convert.items() if a != b
        ]
        steps.append((Likeness.USAGE, f"Rewrite {', '.join(pairs)}."))
    elif ours.stars == "*" and not twin.stars:
        steps.append((Likeness.USAGE, "Rewrite: it is one argument, not several."))
    elif convert:
        steps.append((Likeness.USAGE, "Rewrite its value."))
    if ours.default is not REQUIRED and not _is_same(meant := _meant(ours, spelling), twin.default):
        why = "It has no default" if twin.default is REQUIRED else "The default differs"
        setting = code_span(f"{twin.name}={shown(meant)}")
        what = "the value that is meant" if meant is None else setting
        steps.append((Likeness.DEFAULTS, f"{why}: pass {what}."))
    if not ours.is_keyword_only and (twin.is_keyword_only or theirs.index(twin) != place):
        steps.append((Likeness.SAME, "Its position differs: pass it by keyword."))
    note = " ".join(text for _, text in steps) or "Same."
    return Row(ours, twin, note, hardest([likeness for likeness, _ in steps]))


def _meant(ours: Parameter, spelling: Spelling) -> Any:
    """Returns PyTorch's default, translated for the target."""
    if (keyword := spelling.renamed.get(ours.name, "")) in spelling.always:
        return spelling.always[keyword]
    try:
        return spelling.converted.get(ours.name, lambda same: same)(ours.default)
    except (TypeError, ValueError, LookupError):
        return ours.default


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return list(one) == list(other)
    return bool(one == other)


def _only_ours(ours: Parameter, theirs: Sequence[Parameter]) -> Row:
    if ours.name == "out":
        note = "Rewrite: copy the result into it."
    elif ours.default is REQUIRED:
        note = "Rewrite: it has no twin."
    else:
        note = f"Drop it if it is {code_span(shown(ours.default))}, and otherwise rewrite."
    return Row(ours, None, note, Likeness.MORE_IN_PYTORCH)


def _only_theirs(theirs: Parameter, always: Mapping[str, Any], inert: Sequence[str]) -> Row:
    if theirs.name in always:
        note = "Pass " + code_span(f"{theirs.name}={shown(always[theirs.name])}") + "."
        return Row(None, theirs, note, Likeness.DEFAULTS)
    if theirs.default is REQUIRED and not theirs.stars:
        return Row(None, theirs, "Rewrite: it is required.", Likeness.USAGE)
    likeness = Likeness.SAME if theirs.name in inert or theirs.stars else Likeness.MORE_IN_TARGET
    return Row(None, theirs, "Leave it out." if theirs.stars else "Keep the default.", likeness)
