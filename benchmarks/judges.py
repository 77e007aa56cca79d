"""Counts how often three judges of kernels are mistaken on the kernels in `kernel_zoo/`.

    python benchmarks/judges.py [--seed N] [GLOB ...]

The judges are the oracle, `torch.testing.assert_close` against the reference in PyTorch, and
flash-attention's rule: the largest error may be twice that of the reference run in PyTorch.
"""

import argparse
import sys
from collections import Counter
from fnmatch import fnmatch

import torch
from kernel_zoo import GROUPS

from refflow import oracle


def flat(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def in_pytorch(group, inputs):
    if not group.is_backward:
        return flat(group.reference(*inputs))
    grad, *inputs = (x.clone().requires_grad_(x.is_floating_point()) for x in inputs)
    leaves = [x for x in inputs if x.requires_grad]
    return torch.autograd.grad(group.reference(*inputs), leaves, grad)


def is_close(result, eager, **tolerances):
    try:
        for ours, theirs in zip(flat(result), eager, strict=True):
            pair = (x.float() if x.element_size() == 1 else x for x in (ours, theirs))
            torch.testing.assert_close(*pair, **tolerances)
    except AssertionError:
        return False
    return True


def is_within_twice(result, eager, exact):
    return all(
        (ours.double() - truth.double()).abs().max()
        <= 2 * (theirs.double() - truth.double()).abs().max()
        for ours, theirs, truth in zip(flat(result), eager, exact, strict=True)
    )


def verdicts(group):
    """Yields each kernel's name, whether it is right, the oracle's words, and who passes it."""
    reference = oracle.backward_of(group.reference) if group.is_backward else group.reference
    expected, eager = oracle.prepare(reference, *group.inputs), in_pytorch(group, group.inputs)
    exact = in_pytorch(group, [x.double() if x.is_floating_point() else x for x in group.inputs])
    for how in group.right + group.wrong:
        result = group.kernel(*group.inputs, how)
        try:
            passes, words = True, f"uses {expected.assert_matches(result):.0%} of its bound"
        except AssertionError as error:
            passes, words = False, str(error).splitlines()[0]
        judges = {
            "the oracle": passes,
            "assert_close": is_close(result, eager),
            "assert_close at 1e-2": is_close(result, eager, atol=1e-2, rtol=1e-2),
            "twice PyTorch's error": is_within_twice(result, eager, exact),
        }
        yield how, how in group.right, words, judges


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("globs", nargs="*", default=["*"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    totals, mistakes = Counter(), {}
    for name, make in GROUPS.items():
        if any(fnmatch(name, glob) for glob in options.globs):
            torch.manual_seed(options.seed)
            for how, is_right, words, judges in verdicts(make()):
                totals[is_right] += 1
                for judge, passes in judges.items():
                    mistakes.setdefault(judge, Counter())[is_right] += passes != is_right
                mark = "" if judges["the oracle"] == is_right else "MISTAKE "
                print(
                    f"{mark}{'right' if is_right else 'wrong'} {name}, {how}: {words}", flush=True
                )
    print(f"\n{'':22} refused, of {totals[True]} right   passed, of {totals[False]} wrong")
    for judge, counts in mistakes.items():
        print(f"{judge:22} {counts[True]:20} {counts[False]:22}")
    return int(mistakes["the oracle"].total() > 0)


if __name__ == "__main__":
    sys.exit(main())
