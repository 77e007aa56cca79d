"""What the oracle must be told of a framework that lacks PyTorch's API. See docs/adapters.md.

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

    track: str = "{x}.requires_grad = True"  # a statement
    backward: str = "{result}.backward({grad})"  # a statement
    grad: str = "{x}.grad"  # None stands for zeros


class Vjp(NamedTuple):
    """Gradients of a function `{f}` at `{inputs}`, given `{grad}`: a sequence, one to an input."""

    gradients: str
    of_complex: str = ""  # if complex gradients are not PyTorch's, but their conjugates


class Definition(NamedTuple):
    """What one of the target's functions computes, for listed calls that no op can express."""

    op: str  # The op of PyTorch's that is most like it, under which it is reported.
    function: Callable[..., Any]  # It has the target's parameters, and is written in refflow's ops.
    values: Mapping[str, Callable[..., Any]]  # For some parameters, a filler of suitable values.


class Convention(NamedTuple):
    """A difference that the target documents. The fields after `reason` are globs; "!" excludes."""

    reason: str
    ops: str = "*"  # with spaces between them
    verdicts: str = "*"  # with commas between them, as for rules and dtypes
    rule: str = "*"
    dtype: str = "*"  # of any input

    def covers(self, op: str, verdict: str, rule: str, dtypes: Sequence[str]) -> bool:
        """A crash or a hang is excused only by name."""
        return (
            (verdict not in ("crash", "hang") or verdict in self.verdicts)
            and _matches(self.ops.split(), op, op.rpartition(".")[2])
            and _matches(self.verdicts.split(","), verdict)
            and _matches(self.rule.split(","), rule)
            and _matches(self.dtype.split(","), *dtypes or [""])
        )


SUBGRADIENTS = Convention(
    "Where there is no derivative, the gradient is another than PyTorch's",
    "abs clamp maximum minimum fmax fmin max min amax amin relu* leaky_relu hard*",
    "wrong gradient",
    "*kinks*",
)


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """It translates, and repairs nothing. A step that is left empty makes its cases unsupported."""

    imports: str  # the lines that start a program; `np` is there already
    module: str  # what they call the namespace in which the table's paths start
    ops: Table
    tensor: str  # a tensor with the values of the NumPy `{array}`, and its `{dtype}`
    numpy: str = "np.asarray({x})"
    dtype: str = "{module}.{name}"
    dtypes: Mapping[str, str] = field(default_factory=dict)  # those for which `dtype` is wrong
    cast: str = "{x}.astype({dtype})"  # to and from bfloat16, which NumPy lacks
    permute: str = ""  # a view of `{x}` with its `{dims}` in this order
    expand: str = ""  # a view of `{x}`, broadcast to `{shape}`
    conj: str = ""
    gradients: Tape | Vjp | None = None
    jvp: str = ""  # The JVP of `{f}` at `{inputs}` in the direction `{tangents}`.
    hvp: str = ""  # The derivatives in that direction of the gradients that `{grad}` gives.
    evaluate: str = ""  # a statement that computes all tensors within `{x}`, if they are lazy
    use_device: str = ""  # a statement that makes `{device}` the default
    place: str = ""  # `{x}` on `{device}`, where a default is not enough
    refusals: Sequence[str] = ()  # regular expressions for errors that own up to a gap
    conventions: Sequence[Convention] = ()
    profile: Profile = field(default_factory=Profile)
    install: str = ""  # what `pip install` needs
    others: Mapping[str, Spelling] = field(default_factory=dict)  # mapped, but no ops to check
    notes: Mapping[str, str] = field(default_factory=dict)  # what else whoever ports must know
    definitions: Mapping[str, Definition] = field(default_factory=dict)  # By the target's path.
    inert: Sequence[str] = ()  # the target's parameters that change no result

    def __post_init__(self) -> None:
        from refflow.oracle.bounds.judge import Verdict  # the judge runs the reference as a target

        for op in self.ops:
            if op not in OPS:
                near = [name for name, entry in OPS.items() if op in entry.forms]
                near = near or difflib.get_close_matches(op, OPS)
                hint = f"; did you mean {' or '.join(near)}?" if near else ""
                raise ValueError(f"the table names {op!r}, which is no op{hint}")
            for spelling in self.spellings(op):
                _check_parameters(op, spelling)
        for convention in self.conventions:
            for glob in convention.verdicts.split(","):
                if not _matches([glob.strip().lstrip("!")], *Verdict):
                    raise ValueError(f"a convention names {glob.strip()!r}, which is no verdict")

    def spellings(self, op: str) -> Sequence[Spelling]:
        found = self.ops.get(op, ())
        return [found] if isinstance(found, Spelling) else found


def _check_parameters(op: str, spelling: Spelling) -> None:
    """One op of several that are `alike` may lack a keyword, but a position must be filled."""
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
