"""`vmap` and forward mode on the oracle's cases of every op.

`vmap` must equal a loop over the samples, and its gradient the loop's. A JVP must agree with the
VJP, which other tests compare with finite differences, and with PyTorch's JVP where that has one.
"""

import itertools
import warnings

import numpy as np
import pytest
import torch

import refflow
from refflow import func
from refflow.core.dispatch.backend import current_backend
from refflow.core.dispatch.op import OPS
from refflow.core.trees import tree_leaves, tree_map
from refflow.oracle.case import Input, Judged, Named
from refflow.oracle.cases import GENERATORS, public_ops
from refflow.oracle.cases.inputs import Draw
from refflow.oracle.targets.backend import BackendTarget

ERRORS = RuntimeError, ValueError, TypeError, IndexError, AssertionError
# These read their operands' values in Python, or return a size that depends on them.
NEEDS_VALUES = {
    *("Tensor.apply_", "Tensor.map_", "Tensor.map2_", "Tensor.share_memory_", "linspace"),
    *("logspace", "nn.functional.ctc_loss", "nonzero", "nonzero_static", "argwhere", "index_put"),
    "bincount",
    *("masked_select", "masked_scatter", "unique", "unique_consecutive", "segment_reduce"),
    *("repeat_interleave", "vision.nms", "vision.roi_align"),
}
# These update running statistics, which must then be mapped too.
NEEDS_VALUES |= {"batch_norm", "native_batch_norm", "batch_norm_update_stats", "instance_norm"}
NEEDS_VALUES |= {"nn.functional.instance_norm"}
# PyTorch's JVP of these disagrees with finite differences, or assumes a symmetric tangent.
UNLIKE_TORCH = {"Tensor.copy_", "nn.functional.silu", "scatter_reduce", "triangular_solve"}
UNLIKE_TORCH |= {"linalg.cholesky", "linalg.cholesky_ex", "cholesky_inverse", "linalg.eigh"}
UNLIKE_TORCH |= {"linalg.eigvalsh"}


def chosen_cases(op):
    """The first case of each generator, and the first few that are differentiated."""
    for generator in GENERATORS[OPS[op]]:
        if generator.__module__.endswith(".large"):
            continue
        cases = [x for x in generator(Draw(np.random.default_rng(1)), op) if x.inputs]
        cases = [x for x in cases if x.judged not in (Judged.SEEDED, Judged.LAYOUT)]
        differentiated = {}
        for case in cases:
            if case.has_gradient and not {"float16", "bfloat16"} & set(case.dtypes):
                differentiated.setdefault((case.rule, "complex64" in case.dtypes), case)
        for case in [*cases[:1], *list(differentiated.values())[:4]]:
            yield case.but(op=op, form=op)


class Function:
    """A case as a function of its inputs, in double precision."""

    def __init__(self, case):
        self.case, self.target = case, BackendTarget(current_backend())
        self.inputs = list(case.inputs.values())
        made = [self.target.make(x).detach() for x in self.inputs]
        self.point = [x.cdouble() if x.is_complex() else x for x in made]
        self.point = [x.double() if x.is_floating_point() else x for x in self.point]

    def __call__(self, *tensors, library=refflow):
        def find(path):
            owner = library
            for name in path.split("."):
                owner = getattr(owner, name)
            return owner

        def convert(argument):
            if isinstance(argument, Input):
                return tensors[self.inputs.index(argument)].clone()
            return find(argument.name) if isinstance(argument, Named) else argument

        library.manual_seed(0)
        path, args, kwargs = self.target.spell(self.case)
        args, kwargs = tree_map(convert, (args, dict(kwargs)))
        called = find(path)
        returned = called(*args, **kwargs) if callable(called) else getattr(args[0], path[7:])
        results = returned if isinstance(returned, tuple | list) else [returned]
        return [y for y in tree_leaves(list(results)) if isinstance(y, library.Tensor)]


def functions_of(op):
    for case in chosen_cases(op):
        try:
            function = Function(case)
            if function(*function.point):
                yield function
        except ERRORS:
            continue  # The op refuses this case, as the comparison with PyTorch confirms.


def noise(x, seed):
    return refflow.randn(x.shape, dtype=x.dtype, generator=refflow.Generator().manual_seed(seed))


def projected(tensors):
    """One real number that depends on all finite elements."""
    terms = [(x.where(x.isfinite(), 0) * noise(x, 2).conj()).real for x in tensors]
    return sum(term.sum() for term in terms)


def assert_close(found, expected):
    wide = all(x.dtype in (refflow.float64, refflow.complex128) for x in expected)
    tolerance = 1e-8 if wide else 1e-2 if any(x.itemsize < 4 for x in expected) else 1e-5
    refflow.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def samples_of(x):
    """Three valid samples: the case's own, and two that are scaled down or reordered."""
    if x.dtype.is_inexact:
        return refflow.stack([x, x * 0.875, x * 0.75])
    return refflow.stack([x, x.flip(-1) if x.ndim else x, x])


def check_against_loop(function, is_mapped):
    pairs = list(zip(function.point, function.inputs, is_mapped, strict=True))
    batches = [samples_of(x) if mapped else x.clone() for x, _, mapped in pairs]
    leaves = [
        x.requires_grad_() for x, (_, y, _) in zip(batches, pairs, strict=True) if y.requires_grad
    ]
    try:
        rows = [
            function(
                *[x[at] if mapped else x for x, mapped in zip(batches, is_mapped, strict=True)]
            )
            for at in range(3)
        ]
        expected = [refflow.stack(column) for column in zip(*rows, strict=True)]
        wanted = gradients(expected, leaves)
    except ERRORS:
        return False  # The changed samples are not valid.
    in_dims = tuple(0 if mapped else None for mapped in is_mapped)
    found = func.vmap(function, in_dims, randomness="same")(*batches)
    assert_close(found, expected)
    assert_close(gradients(found, leaves), wanted)
    return True


def gradients(results, leaves):
    if not leaves or not (results := [y for y in results if y.requires_grad]):
        return []
    return refflow.autograd.grad(projected(results), leaves, materialize_grads=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", public_ops())
def test_vmap_equals_the_loop(op):
    checked = refused = 0
    for function in functions_of(op):
        count = len(function.inputs)
        choices = {(True,) * count, *itertools.islice(map(tuple, np.eye(count, dtype=bool)), 3)}
        for is_mapped in sorted(choices):
            try:
                checked += check_against_loop(function, is_mapped)
            except RuntimeError as error:
                if op not in NEEDS_VALUES or "vmap(): " not in str(error):
                    raise
                refused += 1
    assert bool(refused) == (op in NEEDS_VALUES)
    if not checked + refused:
        pytest.skip("it maps no tensor to a tensor that is decided by it")


def varied_part(function):
    """The function of the inputs that require grad, with its inexact results, and the point."""
    places = [at for at, x in enumerate(function.inputs) if x.requires_grad]

    def part(*tensors, library=refflow):
        given = dict(zip(places, tensors, strict=True))
        rest = function.point if library is refflow else map(to_torch, function.point)
        results = function(*[given.get(at, x) for at, x in enumerate(rest)], library=library)
        return [y for y in results if y.dtype in (library.float64, library.complex128)]

    return part, tuple(function.point[at] for at in places)


def to_torch(x):
    return torch.from_dlpack(x.detach().resolve_conj().resolve_neg().clone())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", public_ops())
def test_derivatives_agree_in_both_modes_and_for_each_sample(op):
    checked = 0
    for function in functions_of(op):
        part, point = varied_part(function)
        if not point or not part(*point):
            continue
        gradient = func.grad(lambda *xs, part=part: projected(part(*xs)), tuple(range(len(point))))
        try:
            slopes = gradient(*point)
        except ERRORS:
            continue  # It has no derivative here.
        if not all(x.isfinite().all() for x in (*slopes, *part(*point))):
            continue
        directions = tuple(noise(x, 1) for x in point)
        tangents = func.jvp(part, point, directions)[1]
        products = [(a * b.conj()).real.sum() for a, b in zip(slopes, directions, strict=True)]
        assert_close([projected(tangents)], [sum(products)])
        if op not in NEEDS_VALUES:
            batches = [x.expand(2, *x.shape) for x in point]
            each = func.vmap(gradient, randomness="same")(*batches)
            assert_close([x[1] for x in each], list(slopes))
        if op not in UNLIKE_TORCH and function.case.rule == "gradient":
            check_against_torch(part, point, directions, tangents)
        checked += 1
    if not checked:
        pytest.skip("it has no gradient")


def check_against_torch(part, point, directions, tangents):
    given = [tuple(map(to_torch, each)) for each in (point, directions)]
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = torch.func.jvp(lambda *xs: part(*xs, library=torch), *given)[1]
    except (*ERRORS, AttributeError):
        return  # PyTorch lacks the op or its forward rule.
    for ours, theirs in zip(tangents, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(force=True), theirs.numpy(force=True), 1e-5, 1e-6)
