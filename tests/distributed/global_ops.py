"""The oracle's cases with every tensor made global, in each way that it can lie.

As a script under `refflow launch`, it judges every case of the ops that its arguments match.
"""

import sys

import refflow
from refflow import sbp
from refflow.core.dispatch.backend import current_backend
from refflow.oracle.bounds.judge import judge
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.cases import cases_of, select
from refflow.oracle.targets.backend import BackendTarget

# Of memory, a global tensor has only its piece.
ABOUT_MEMORY = (
    "*storage",
    "is_set_to",
    "set_",
    "is_shared",
    "share_memory_",
    "as_strided*",
    "slice_inverse",
)
# A gathered copy of an expanded tensor has elements apart that share memory in the original.
REFUSED = {("Tensor.fill_diagonal_", "expanded")}


class GlobalTarget(BackendTarget):
    """In turn `t`, each input lies in its `t`-th way, or with `apart` each in the next one's."""

    def __init__(self, placement, turn, apart):
        super().__init__(current_backend())
        self.placement, self.turn, self.apart = placement, turn, apart

    def contiguous(self, input):
        """An input with other strides is then a view of this."""
        ways = [*map(sbp.split, range(input.base.ndim)), sbp.partial_sum, sbp.broadcast]
        axes = range(self.placement.ranks.ndim)
        chosen = [ways[(self.turn + axis * (self.turn // 2)) % len(ways)] for axis in axes]
        self.turn += self.apart
        whole, x = [sbp.broadcast for _ in axes], super().contiguous(input)
        return x.to_global(self.placement, whole, check_meta=False).to_global(sbp=chosen)

    def read(self, tensor):
        return super().read(tensor._full_tensor() if tensor.is_global else tensor)


def plain(outcome):
    groups = outcome.results, outcome.inputs, outcome.gradients or {}
    values = [(k, x.dtype, x.array.shape, x.array.tobytes()) for g in groups for k, x in g.items()]
    return values, outcome.raised, outcome.unsupported


def faults_of(case, placement, turns):
    """One that must raise is left out: it may do so on one rank alone, which ends a job."""
    local = BackendTarget(current_backend()).run(case)
    if not case.inputs or local.raised or local.unsupported:
        return None
    faults, truth = [], None
    for turn, apart in turns:
        actual = GlobalTarget(placement, turn, apart).run(case)
        if plain(actual) != plain(local):
            truth = truth or Truth(case, False)
            if (mismatch := judge(truth, actual)) and not judge(truth, local):
                faults.append(f"{case.form}, {case.rule}, {case.dtypes}, {turn, apart}: {mismatch}")
    return faults


def every_turn(case):
    ways = max(each.base.ndim for each in case.inputs.values()) + 2 if case.inputs else 0
    return [(turn, apart) for turn in range(ways) for apart in range(min(len(case.inputs), 2))]


def check(globs, placement, choose=lambda cases: [(case, every_turn(case)) for case in cases]):
    """`choose` gives, of an op's cases, some with the turns to run them in."""
    faults, count = [], 0
    for op in sorted(set(select(globs)) - set(select(ABOUT_MEMORY))):
        small = [case for case in cases_of(op) if "large" not in case.rule.split(", ")]
        for case, turns in choose([case for case in small if (op, case.rule) not in REFUSED]):
            if (found := faults_of(case, placement, turns)) is not None:
                faults, count = faults + found, count + len(turns)
    assert count and not faults, "\n".join(faults)
    return count


if __name__ == "__main__":
    runs = check(sys.argv[1:] or ["*"], refflow.placement.all("cpu"))
    print(f"rank {refflow.env.get_rank()}: {runs} runs are right")
