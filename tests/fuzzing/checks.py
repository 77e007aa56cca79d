"""Runs a random program on refflow, and holds it to PyTorch and to finite differences."""

import numpy as np
import torch

import refflow

STEP = 1e-5
JUMPS = ("remainder", "fmod")
# Programs with these lines have gradients that are by design not their derivatives.
CUTS_THE_GRAPH = ("detach", "as_strided_")
# PyTorch does not record these, and so passes a gradient through values that they replaced.
WRONG_IN_TORCH = ("logical_",)
# After these, PyTorch's `retain_grad` keeps the gradient in the tensor's earlier order.
RESHAPES_IN_PLACE = (".t_(", "transpose_(", "swapdims_(", "swapaxes_(", "squeeze_(", "as_strided_(")


def numbers(x):
    return None if x is None else np.array(x.detach().cpu().resolve_conj().resolve_neg().numpy())


def weighted(lib, x, power=1):
    """A real number that depends on each element in its own way."""
    x = x.real + 2 * x.imag if x.is_complex() else x
    weights = lib.arange(1, x.numel() + 1, dtype=lib.float64).view(x.shape).cos()
    return ((x * 1) ** power * weights).sum()


class Run:
    """One library's run of a program at a point."""

    def __init__(self, lib, program, point):
        self.lib, self.hooked = lib, {}
        self.leaves = [lib.tensor(values, requires_grad=True) for values in point]
        scope = program.run(lib, self.leaves, self.hook)
        self.tensors = {name: x for name, x in scope.items() if name.startswith("t")}
        power = 1 + program.seed % 2
        self.loss = sum(weighted(lib, scope[name], power) for name in program.outputs)

    def hook(self, name):
        return lambda grad: self.hooked.setdefault(name, []).append(numbers(grad))

    def gradients(self, loss, **options):
        if not loss.requires_grad:
            return [None, None]
        return self.lib.autograd.grad(loss, self.leaves, allow_unused=True, **options)

    def first(self):
        """The gradients, and what hooks and `retain_grad` saw on the way."""
        if self.loss.requires_grad:
            self.loss.backward(retain_graph=True)
        retained = {
            name: numbers(x.grad) if x.retains_grad else None for name, x in self.tensors.items()
        }
        found = [numbers(leaf.grad) for leaf in self.leaves]
        return {"gradients": found, "hooks": dict(self.hooked), "retained": retained}

    def penalty(self):
        grads = [x for x in self.gradients(self.loss, create_graph=True) if x is not None]
        return sum((weighted(self.lib, x) for x in grads), self.lib.zeros(()))

    def second(self):
        return {"gradients": [numbers(x) for x in self.gradients(self.penalty())]}


def assert_same(actual, expected, where):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{where}: {actual.keys()} != {expected.keys()}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{where}: {len(actual)} != {len(expected)} entries"
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}/{position}")
    elif expected is None:  # zeros in place of no gradient are harmless, but not the reverse
        assert actual is None or not np.nan_to_num(actual).any(), f"{where}: {actual} is not None"
    elif np.isfinite(expected).all():
        assert actual is not None, f"{where}: None in place of {expected}"
        scale = max(1, np.abs(expected).max())
        np.testing.assert_allclose(actual, expected, 1e-6, 1e-7 * scale, err_msg=where)


def is_derivative(gradients, value, program):
    """Compares along one direction. Returns None where the function is not smooth enough."""
    directions = [np.sin(np.arange(x.size) + 2.0).reshape(x.shape) for x in program.leaves]

    def at(step):
        point = [x + step * move for x, move in zip(program.leaves, directions, strict=True)]
        return value(Run(refflow, program, point)).item()

    below, here, above = at(-STEP), at(0), at(STEP)
    left, right = (here - below) / STEP, (above - here) / STEP
    pairs = zip(gradients, directions, strict=True)
    claimed = sum((grad * move).sum() for grad, move in pairs if grad is not None)
    scale = max(1, abs(left), abs(right))
    if not (np.isfinite(claimed) and abs(left - right) < 1e-3 * scale):
        return None
    return bool(abs(claimed - (left + right) / 2) < 1e-3 * scale)


def mentions(program, words):
    return any(word in line for word in words for line in program.lines)


def check(program):
    """Raises if refflow is wrong. Returns how many derivatives finite differences confirmed."""
    ours, theirs = (Run(lib, program, program.leaves) for lib in (refflow, torch))
    for name, expected in theirs.tensors.items():
        actual = ours.tensors[name]
        assert_same(numbers(actual), numbers(expected), name)
        # In PyTorch, the view of a base that `detach_` cut off still claims to require grad.
        if not mentions(program, ["detach_"]):
            assert actual.requires_grad == expected.requires_grad, f"{name}.requires_grad"
    confirmed = 0
    for order, value in (("first", lambda run: run.loss), ("second", Run.penalty)):
        try:
            expected = getattr(theirs, order)()
        except RuntimeError:  # a saved tensor was overwritten, or PyTorch lacks this derivative
            expected = None
        try:
            actual = getattr(ours, order)()
        except RuntimeError:
            if expected is not None:
                raise
            break
        verdict = None
        if not mentions(program, CUTS_THE_GRAPH):
            verdict = is_derivative(actual["gradients"], value, program)
        # Two jumps that coincide, as those of `x % x` do, look smooth to finite differences.
        is_refuted = verdict is False and not mentions(program, JUMPS)
        assert not is_refuted, f"finite differences refute the {order} derivative"
        confirmed += bool(verdict)
        if expected is None or mentions(program, WRONG_IN_TORCH):
            continue
        try:
            assert_same_pass(actual, expected, program, order)
        except AssertionError:
            if not verdict or is_derivative(expected["gradients"], value, program):
                raise
            break  # Finite differences confirm refflow and refute PyTorch.
    return confirmed


def assert_same_pass(actual, expected, program, order):
    assert_same(actual["gradients"], expected["gradients"], f"{order} derivative")
    # PyTorch skips the hooks of a view that is written to later, in most ops.
    for name, calls in expected.get("hooks", {}).items():
        assert_same(actual["hooks"].get(name, []), calls, f"the hook on {name}")
    if "retained" in expected and not mentions(program, RESHAPES_IN_PLACE):
        assert_same(actual["retained"], expected["retained"], "retained")
