"""Wherever PyTorch has a second derivative, even one of zeros, refflow has one too.

Hooks on the outputs of every op also see the same gradients as in PyTorch.
"""

import itertools
import warnings

import numpy as np
import pytest
import torch

import refflow
from refflow.core.dispatch.op import OPS
from refflow.core.trees import tree_map
from refflow.oracle.case import Input, Named
from refflow.oracle.cases import GENERATORS, public_ops, select
from refflow.oracle.cases.inputs import Draw
from refflow.oracle.targets.module import ModuleTarget

TARGETS = {lib: ModuleTarget(lib.__name__) for lib in (torch, refflow)}
NOT_IN_TORCH = {"gather_nd", "broadcast_like", *select(["vision.*"])}


def differentiated_cases(op):
    for generator in GENERATORS[OPS[op]]:
        cases = generator(Draw(np.random.default_rng(1)), op)
        small = (x for x in cases if x.has_gradient and x.rule == "gradient" and x.size < 2000)
        yield from (case.but(op=op, form=op) for case in itertools.islice(small, 4))


def run(lib, case):
    """Returns the leaves, and the outputs that depend on them."""
    target, leaves = TARGETS[lib], {}

    def convert(argument):
        if not isinstance(argument, Input):
            return target.find(argument.name) if isinstance(argument, Named) else argument
        x = target.make(argument).detach()
        if argument.requires_grad:
            return leaves.setdefault(argument, x.clone().requires_grad_()).clone()
        return x

    path, args, kwargs = target.spell(case)
    returned = target._call(path, *tree_map(convert, (args, dict(kwargs))))
    outputs = returned if isinstance(returned, tuple | list) else [returned]
    return list(leaves.values()), [y for y in outputs if getattr(y, "requires_grad", False)]


def second_derivatives(lib, case):
    """The pairs of inputs for which the Hessian's block is a tensor, and not None or an error."""
    leaves, outputs = run(lib, case)
    seeds = [lib.ones_like(y) for y in outputs]
    grads = lib.autograd.grad(outputs, leaves, seeds, create_graph=True, allow_unused=True)
    found = set()
    for row, grad in enumerate(grads):
        if grad is not None and grad.requires_grad:
            blocks = lib.autograd.grad(grad, leaves, lib.ones_like(grad), True, allow_unused=True)
            found |= {(row, column) for column, block in enumerate(blocks) if block is not None}
    return found


def seen_by_prehook(lib, case):
    _, outputs = run(lib, case)
    seen = []
    outputs[0].grad_fn.register_prehook(lambda grads: seen.append([x is not None for x in grads]))
    outputs[0].backward(lib.ones_like(outputs[0]))
    sharing = [y.grad_fn is outputs[0].grad_fn for y in outputs]
    # PyTorch's nodes for these ops also have outputs that the op does not return.
    has_hidden_outputs = case.op.rpartition(".")[2] in ("svdvals", "group_norm", "lstm")
    return sharing if has_hidden_outputs else (sharing, seen)


@pytest.mark.parametrize("op", [op for op in public_ops() if op not in NOT_IN_TORCH])
def test_second_derivatives_exist_and_hooks_see_what_they_see_in_torch(op):
    compared = 0
    for case in differentiated_cases(op):
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = second_derivatives(torch, case), seen_by_prehook(torch, case)
            except (RuntimeError, ValueError, TypeError, IndexError):
                continue
            assert second_derivatives(refflow, case) >= expected[0]
            assert seen_by_prehook(refflow, case) == expected[1]
        compared += 1
    if not compared:
        pytest.skip("PyTorch has no second derivative of it")
