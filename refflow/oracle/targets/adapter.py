"""Describes a framework that lacks PyTorch's API. docs/adapters.md is the guide.

Each step is a line of the framework's own Python, with names in braces. A check runs those very
lines and a reproduction prints them, so the two cannot differ.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from refflow.core.dispatch.op import OPS
from refflow.oracle.bounds.rounding import Profile
from refflow.oracle.targets.spelling import Spelling, Table


class Tape(NamedTuple):
    """Gradients that are recorded as the op runs."""

    track: str = "{x}.requires_grad = True"  # A statement.
    backward: str = "{result}.backward({grad})"  # A statement.
    grad: str = "{x}.grad"  # None stands for zeros.


class Vjp(NamedTuple):
    """An expression for the gradients of `{f}` at `{inputs}`, given `{grad}`, as a sequence."""

    gradients: str
    # The expression to use if complex gradients are the conjugates of PyTorch's.
    of_complex: str = ""


class Definition(NamedTuple):
    """Defines one of the target's functions, for calls in a case list that no op can express."""

    op: str  # The op of PyTorch's that is most like it, under which it is reported.
    function: Callable[..., Any]  # It has the target's parameters, and is written in refflow's ops.
    # Maps some parameters to functions that generate suitable values for them.
    values: Mapping[str, Callable[..., Any]]


class Convention(NamedTuple):
    """A difference that the target documents. The fields after `reason` are globs; "!" excludes."""

    reason: str
    ops: str = "*"  # The globs are separated by spaces.
    verdicts: str = "*"  # The globs are separated by commas, as they are for rules and dtypes.
    rule: str = "*"
    dtype: str = "*"  # This is matched against the dtype of each input.

    def covers(self, op: str, verdict: str, rule: str, dtypes: Sequence[str]) -> bool:
        """Whether this excuses a fault. A crash or a hang must be named explicitly."""
        return (
            (verdict not in ("crash", "hang") or verdict in self.verdicts)
            and _matches(self.ops.split(), op, op.rpartition(".")[2])
            and _matches(self.verdicts.split(","), verdict)
            and _matches(self.rule.split(","), rule)
            and _matches(self.dtype.split(","), *dtypes or [""])
        )


SUBGRADIENTS = Convention(
    "Where there is no derivative, the gradient differs from PyTorch's",
    "abs clamp maximum minimum fmax fmin max min amax amin relu* leaky_relu hard*",
    "wrong gradient",
    "*kinks*",
)


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """Translates cases for a framework. A case is unsupported if a step that it needs is empty."""

    imports: str  # The lines that start a program. `np` is already imported.
    module: str  # The name of the namespace in which the table's paths start.
    ops: Table
    tensor: str  # A tensor with the values of the NumPy `{array}`, and its `{dtype}`.
    numpy: str = "np.asarray({x})"
    dtype: str = "{module}.{name}"
    # Expressions for the dtypes that do not follow `dtype`.
    dtypes: Mapping[str, str] = field(default_factory=dict)
    cast: str = "{x}.astype({dtype})"  # It converts to and from bfloat16, which NumPy lacks.
    permute: str = ""  # A view of `{x}` with its `{dims}` in this order.
    expand: str = ""  # A view of `{x}`, broadcast to `{shape}`.
    conj: str = ""
    gradients: Tape | Vjp | None = None
    jvp: str = ""  # The JVP of `{f}` at `{inputs}` in the direction `{tangents}`.
    hvp: str = ""  # The JVP, in the direction `{tangents}`, of the gradients for `{grad}`.
    evaluate: str = ""  # A statement that computes all tensors within `{x}`, if they are lazy.
    use_device: str = ""  # A statement that makes `{device}` the default.
    place: str = ""  # `{x}` moved to `{device}`, if a default device is not enough.
    refusals: Sequence[str] = ()  # Regular expressions for errors that mean "not supported".
    conventions: Sequence[Convention] = ()
    profile: Profile = field(default_factory=Profile)
    install: str = ""  # The argument for `pip install`.
    # APIs that are mapped, but not checked.
    others: Mapping[str, Spelling] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)  # Further advice for the mapping tables.
    # The keys are the paths of the target's functions.
    definitions: Mapping[str, Definition] = field(default_factory=dict)
    inert: Sequence[str] = ()  # The target's parameters that change no result.

    def __post_init__(self) -> None:
        from refflow.oracle.bounds.judge import Verdict  # A top-level import would be circular.

        for op in self.ops:
            if op not in OPS:
                near = [name for name, entry in OPS.items() if op in entry.forms]
                near = near or difflib.get_close_matches(op, OPS)
                hint = f"; did you mean {' or '.join(near)}?" if near else ""
                raise ValueError(f"the table names {op!r}, which is not an op{hint}")
            for spelling in self.spellings(op):
                _check_parameters(op, spelling)
        for convention in self.conventions:
            for glob in convention.verdicts.split(","):
                if not _matches([glob.strip().lstrip("!")], *Verdict):
                    raise ValueError(f"a convention names {glob.strip()!r}, which is not a verdict")

    def spellings(self, op: str) -> Sequence[Spelling]:
        found = self.ops.get(op, ())
        return [found] if isinstance(found, Spelling) else found


def _check_parameters(op: str, spelling: Spelling) -> None:
    """Raises if a spelling names a parameter that the op lacks.

    Keywords are not checked, because `alike` gives the same keywords to ops that may lack some.
    """
    known = OPS[op].signature.parameters
    if any(each.kind is each.VAR_KEYWORD for each in known.values()):
        return
    for name in spelling.parameters:
        if name not in known and name not in spelling.renamed:
            raise ValueError(f"{op} has no parameter {name!r}; it has {', '.join(known)}")


def _matches(globs: Sequence[str], *names: str) -> bool:
    """Whether a name matches one of the globs, and none of those that start with "!"."""
    stripped = [glob.strip() for glob in globs]
    barred = [glob[1:] for glob in stripped if glob.startswith("!")]
    wanted = [glob for glob in stripped if not glob.startswith("!")] or ["*"]

    def any_of(patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in patterns for name in names)

    return any_of(wanted) and not any_of(barred)
