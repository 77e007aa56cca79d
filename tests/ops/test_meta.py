"""Ops on the `meta` device take no memory that grows with the size of their tensors."""

import contextlib
import itertools
import math
import tracemalloc

import pytest

import refflow
from refflow.core.trees import tree_map
from refflow.nn import functional as F
from refflow.ops.rules.windows import widest_cell
from refflow.oracle.case import Input, Named
from refflow.oracle.cases import cases_of, public_ops
from refflow.oracle.targets.module import ModuleTarget
from refflow.oracle.targets.target import leaves

FACTOR = 2**21
TARGET = ModuleTarget("refflow")


def distinct_calls(op):
    """One case for each way to call the op, whatever the sizes and the numbers."""

    def form(argument):
        if isinstance(argument, Input):
            return argument.base.dtype.kind in "fc", argument.values.ndim
        return argument if isinstance(argument, str | bool) else type(argument)

    found = {}
    for case in cases_of(op):
        is_valid = case.rule != "invalid call" and all(x.base.size for x in case.inputs.values())
        if case.form == op and is_valid:
            found.setdefault(repr(tree_map(form, (case.args, dict(case.kwargs)))), case)
    return list(found.values())


def enlargements(case):
    """Sets of sizes to multiply by FACTOR: those of the inputs, and those that are arguments."""
    numbers = set()
    tree_map(lambda x: type(x) is int and numbers.add(x), (case.args, dict(case.kwargs)))
    sizes = {size for x in case.inputs.values() for size in x.values.shape} - {1}
    numbers = {each for each in numbers if each > 0}
    both = sizes | numbers
    choices = [(sizes, set()), (set(), numbers), (sizes, numbers - {1})]
    choices += [(sizes & {n}, set()) for n in both] + [(set(), numbers & {n}) for n in both]
    choices += [(sizes & {n}, numbers & {n}) for n in both]
    return sorted({(tuple(sorted(a)), tuple(sorted(b))) for a, b in choices if a or b})


def run_on_meta(case, sizes=(), numbers=()):
    def convert(argument):
        if isinstance(argument, Input):
            shape = [n * FACTOR if n in sizes else n for n in argument.values.shape]
            x = refflow.empty(shape, dtype=getattr(refflow, argument.dtype), device="meta")
            return x.requires_grad_(x.is_floating_point() and not case.op.endswith("_"))
        if isinstance(argument, Named):
            return TARGET.find(argument.name)
        return argument * FACTOR if type(argument) is int and argument in numbers else argument

    args, kwargs = tree_map(convert, (case.args, dict(case.kwargs)))
    with contextlib.nullcontext() if case.inputs else refflow.device("meta"):
        result = TARGET._call(case.form, args, kwargs)
    for _, each in leaves("result", result):
        if getattr(each, "requires_grad", False):
            each.backward(refflow.empty_like(each))
            break


def peak_bytes(function, *args):
    """A call may well be invalid at that size, but must not fail for want of memory."""
    tracemalloc.start()
    try:
        function(*args)
    except Exception as error:
        if isinstance(error, MemoryError) or "not enough memory" in str(error):
            return math.inf
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak


# A size or a number says how many tensors these return, or how many steps they take.
COUNTED = ("split", "chunk", "unbind", "histogramdd", "lowrank", "mvlgamma", "combinations")


@pytest.mark.filterwarnings("ignore")
def test_no_op_takes_memory_for_large_meta_tensors():
    greedy = set()
    for op in public_ops():
        for case in [] if any(word in op for word in COUNTED) else distinct_calls(op)[:4]:
            with contextlib.suppress(Exception):
                run_on_meta(case)  # which imports whatever it needs
            if any(peak_bytes(run_on_meta, case, *each) > FACTOR for each in enlargements(case)):
                greedy.add(op)
    assert not greedy


def huge(*shape):
    return refflow.empty(shape, device="meta")


N = 2**24


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda: F.pad(huge(1, 1, N), (2, -3), "reflect"), (1, 1, N - 1)),
        (lambda: F.pad(huge(1, 1, N), (-2, 3), "circular"), (1, 1, N + 1)),
        (lambda: F.avg_pool2d(huge(1, N, N), 3, 2, 1, True, False), (1, N // 2 + 1, N // 2 + 1)),
        (lambda: F.adaptive_avg_pool2d(huge(1, N, N), (7, N - 1)), (1, 7, N - 1)),
        (lambda: F.interpolate(huge(1, 1, N, 4), 2, mode="bicubic", antialias=True), (1, 1, 2, 2)),
        (lambda: refflow.tril_indices(N, N, -1, device="meta"), (2, N * (N - 1) // 2)),
        (lambda: refflow.triu_indices(N, 3, device="meta"), (2, 6)),
        (lambda: refflow.combinations(huge(N), 2, True), (N * (N + 1) // 2, 2)),
        (lambda: refflow.nn.init.sparse_(huge(N, N), 0.1), (N, N)),
        (lambda: huge(N, 2).fill_diagonal_(1, wrap=True), (N, 2)),
    ],
)
def test_ops_that_build_tables_give_their_shape_without_them(function, shape):
    assert function().shape == shape
    assert peak_bytes(function) < FACTOR


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: x.masked_scatter(mask, x.new_ones(20)),
        lambda x, mask: x[0].masked_scatter(mask, x),
        lambda x, mask: x.clone().masked_scatter_(mask[0], x),
        lambda x, mask: x.nonzero_static(size=5),
        lambda x, mask: F.rrelu(x, training=True),
        lambda x, mask: x.histc(5),
        lambda x, mask: x.index_put((mask,), x.new_ones(())),
        lambda x, mask: x.clone().index_put_((mask,), x.flatten()[:6], accumulate=True),
        lambda x, mask: x.index_put((mask[:, 0],), x[0]),
        lambda x, mask: x.index_put((mask[:, 0], mask.new_zeros(3).long()), x[:, 0]),
        lambda x, mask: x.index_put((mask[0, 0],), x[0]),
        lambda x, mask: assigned(x, (slice(None), mask[0]), x[:, :2]),
        lambda x, mask: assigned(x, (1, mask[0]), 2.0),
    ],
)
def test_an_op_whose_shape_is_known_without_values_works_on_meta(function):
    def shapes(device):
        x = refflow.ones(3, 4, device=device, requires_grad=True)
        y = function(x, (refflow.arange(12, device=device) % 2 == 0).view(3, 4))
        grads = refflow.autograd.grad(y.sum(), x) if y.requires_grad else ()
        assert y.device.type == device
        return [(each.shape, each.stride(), each.dtype) for each in (y, *grads)]

    assert shapes("meta") == shapes("cpu")


def test_reading_through_a_meta_mask_is_refused():
    with pytest.raises(NotImplementedError, match="depends on values"):
        huge(3)[huge(3) > 0]


def test_diff_takes_one_step_when_its_result_has_no_values():
    assert refflow.empty(0, 10**9).diff(n=10**9 - 3).shape == (0, 3)
    assert refflow.ones(10**6).diff(n=10**12).shape == (0,)
    assert huge(2, N).diff(n=N - 1).shape == (2, 1)


def test_the_width_of_adaptive_poolings_table_is_that_of_its_widest_cell():
    for size, count in itertools.product(range(1, 30), repeat=2):
        widths = [-(-(i + 1) * size // count) - i * size // count for i in range(count)]
        assert widest_cell(size, count) == max(widths)


def test_a_triangles_indices_are_those_of_its_mask():
    for rows, columns, offset in itertools.product(range(4), range(4), range(-5, 6)):
        mask = refflow.ones(rows, columns)
        for name in ("tril", "triu"):
            found = getattr(refflow, name + "_indices")(rows, columns, offset)
            assert found.t().tolist() == getattr(mask, name)(offset).nonzero().tolist()
