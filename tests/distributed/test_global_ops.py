"""Ops on global tensors: their values by the oracle's cases, and what they send."""

import copy
import io
import itertools
import random
import warnings
from contextlib import contextmanager

import pytest
from distributed import global_ops
from distributed.ranks import assert_close, on_ranks, place

import refflow
from refflow import nn
from refflow.core.dispatch.primitive_modes import kernel_mode
from refflow.core.dispatch.properties import Effect
from refflow.nn import functional as F
from refflow.sbp import broadcast, partial_sum, split


def spread(x, sbp, ranks=None):
    where = refflow.placement("cpu", ranks) if ranks else refflow.placement.all("cpu")
    whole = x.detach().to_global(where, [broadcast] * where.ranks.ndim, copy=True)
    return whole.to_global(sbp=sbp).requires_grad_(x.requires_grad)


def whole(x):
    return None if x is None else refflow.from_numpy(x.numpy())


@contextmanager
def transfers():
    kinds = []

    def note(launch, tensors):
        if launch.call.primitive.effect is Effect.COMMUNICATION:
            kinds.append(launch.call.attributes["how"].kind)
        launch.run(tensors)

    with kernel_mode(note):
        yield kinds


def check_some_cases(globs, ranks, cases_per_op, seed):
    chooser = random.Random(seed)

    def some(cases):
        differentiated = [case for case in cases if case.has_gradient] or cases
        pools = [cases, differentiated] * cases_per_op if cases else []
        chosen = map(chooser.choice, pools[:cases_per_op])
        return [(case, global_ops.every_turn(case)) for case in chosen]

    refflow.set_default_dtype(refflow.float32)
    global_ops.check(globs, refflow.placement("cpu", ranks), some)


@pytest.mark.parametrize("count", [2])
@on_ranks
def test_the_oracles_cases_hold_under_every_sbp_for_a_few_ops():
    few = "where nn.functional.cross_entropy masked_select apply_"
    check_some_cases(few.split(), [0, 1], 2, 0)


@pytest.mark.thorough
@pytest.mark.parametrize(("count", "ranks"), [(2, [0, 1]), (3, [0, 1, 2]), (3, [2, 0])])
@on_ranks
def test_the_oracles_cases_hold_under_every_sbp_for_all_ops(ranks):
    check_some_cases(["*"], ranks, 2, sum(ranks))


RULES = {
    "x * y.exp() + 1": ([split(1), broadcast], split(1)),
    "x + y - x": ([partial_sum, partial_sum], partial_sum),
    "x.sum(0)": ([split(1)], split(0)),
    "x.mean()": ([split(0)], partial_sum),
    "x.softmax(1).amax(1)": ([split(0)], split(0)),
    "x @ y": ([split(0), broadcast], split(0)),
    "y.t() @ x.t()": ([split(0), broadcast], split(1)),
    "F.linear(x, y)": ([split(1), split(1)], partial_sum),
    "F.linear(x, y, y[:, 0])": ([broadcast, split(0)], split(1)),
    "F.conv1d(x[..., None], y[..., None])": ([split(0), broadcast], split(0)),
    "F.conv1d(x[..., None], y[..., None]) ": ([broadcast, split(0)], split(1)),
    "F.embedding(y.argmax(1), x)": ([split(0), broadcast], partial_sum),
    "F.embedding(y.argmax(1), x) ": ([split(1), broadcast], split(1)),
    "F.embedding(y.argmax(1), x)  ": ([broadcast, split(0)], split(0)),
    "x.view(6, 2, 3).permute(1, 2, 0)[1].unsqueeze(0)": ([split(0)], split(2)),
    "x.flatten()": ([split(0)], split(0)),
    "F.layer_norm(x, [6], y[0], y[1])": ([split(0), broadcast], split(0)),
    "x[y.argmax(1), y.argmin(1)]": ([split(0), broadcast], partial_sum),
    "refflow.zeros_like(x)": ([split(1)], split(1)),
}


@on_ranks
def test_an_op_with_a_rule_sends_nothing_forward_and_has_the_right_gradients():
    for formula, (given, expected) in RULES.items():
        plain = dict(zip("xy", refflow.randn(2, 6, 6).unbind(), strict=True))
        plain = {name: x.clone().requires_grad_() for name, x in plain.items()}
        named = {name: spread(plain[name], sbp) for name, sbp in zip("xy", given, strict=False)}
        with transfers() as sent:
            found = eval(formula, globals(), named)
        assert (found.sbp, sent) == ((expected,), []), formula
        assert_close(whole(found), wanted := eval(formula, globals(), plain))
        if wanted.requires_grad:
            refflow.autograd.backward([found.square().sum(), wanted.square().sum()])
            assert_close([whole(x.grad) for x in named.values()], [plain[n].grad for n in named])


@on_ranks
def test_every_placement_and_sbp_turns_into_every_other_with_gradients():
    _, size = place()
    sbps = [split(0), split(1), broadcast, partial_sum]
    spreads = [(ranks, [sbp]) for ranks in ([*range(size)], [1], [size - 1, 0]) for sbp in sbps]
    spreads += [([[1], [0]], [split(0), partial_sum]), ([[0, 1]], [split(1), split(1)])]
    plain, weights = refflow.randn(2, 5, 2)
    for ranks, sbp in spreads:
        x = spread(plain.requires_grad_(), sbp, ranks)
        for others, wanted in spreads:
            x.grad, y = None, x.to_global(where := refflow.placement("cpu", others), wanted)
            y.backward(spread(weights, split(0)))
            assert (y.placement, y.sbp, y.shape) == (where, tuple(wanted), plain.shape)
            assert_close([whole(y), whole(x.grad)], [plain, weights])


@pytest.mark.thorough
@pytest.mark.parametrize("count", [4])
@on_ranks
def test_a_mesh_of_two_by_two():
    sbps = [split(0), split(1), broadcast, partial_sum]
    pairs, chooser = [[a, b] for a in sbps for b in sbps], random.Random(0)
    a, b = (refflow.randn(*shape, requires_grad=True) for shape in [(5, 7), (7, 6)])
    (expected := (a @ b).view(5, 3, 2).tanh().mean((0, 2))).sum().backward()
    for first in pairs:
        x, y = (
            spread(a, first, [[0, 1], [2, 3]]),
            spread(b, chooser.choice(pairs), [[0, 1], [2, 3]]),
        )
        x.to_global(sbp=chooser.choice(pairs)).mul(0).sum().backward()
        (found := (x @ y).view(5, 3, 2).tanh().mean((0, 2))).sum().backward()
        assert_close(map(whole, [found, x.grad, y.grad]), [expected, a.grad, b.grad])


@on_ranks
def test_shards_are_cut_and_joined_as_oneflow_does():
    rank, size = place()
    everywhere = refflow.placement.all("cpu")
    x = spread(refflow.arange(4), split(0))
    assert x.to_local().tolist() == {2: [[0, 1], [2, 3]], 3: [[0, 1], [2], [3]]}[size][rank]
    assert x.to_global(sbp=split(0)) is x and x.to_local().is_local
    assert refflow.Tensor(x.double()).tolist() == [0, 1, 2, 3]
    assert x.to_global(sbp=partial_sum).to_local().tolist() == [n * (not rank) for n in range(4)]
    assert x.to_global(refflow.placement("cpu", [1])).to_local().numel() == 4 * (rank == 1)

    own = refflow.full([2], float(rank))
    assert own.to_global(everywhere, split(0)).tolist() == [n // 2 for n in range(2 * size)]
    assert own.to_global(everywhere, partial_sum)[0].item() == sum(range(size))
    assert own.to_global(everywhere, broadcast, copy=True).tolist() == [0, 0] and own[0] == rank
    assert own.to_global(everywhere, broadcast).tolist() == own.tolist() == [0, 0]
    assert (refflow.env.get_rank(), refflow.env.get_local_rank()) == (rank, rank)
    assert (refflow.env.get_world_size(), refflow.env.get_node_size()) == (size, 1)


@on_ranks
def test_writes_through_views_reach_the_tensor():
    def edit(x):
        y = x * 1
        row = y[1]
        y.mul_(2)
        row.sin_()[0].zero_()
        y.t()[2] += y[3]
        y.flatten()[::5].mul_(y[0, 0].clone())
        y[y > 1] = 3
        y.detach()[2].add_(1)
        return y.t_()

    plain = refflow.randn(4, 4, requires_grad=True)
    (expected := edit(plain)).square().sum().backward()
    for sbp in (split(0), split(1), partial_sum, broadcast):
        for ranks in (None, [1, 0], [1]):
            (found := edit(x := spread(plain, sbp, ranks))).square().sum().backward()
            assert_close([whole(found), whole(x.grad)], [expected, plain.grad])


VIEWS = "x[3]", "x[1:3].t()[1]", "x.flatten()[2:9]", "x.diagonal()", "x.unbind()[3]", "x[3].data"
WRITES = (
    "x.add_(1)",
    "x.data.mul_(2)",
    "x[3].neg_()",
    "x[:, 1].zero_()",
    "x.masked_fill_(x > 0, 5)",
    "refflow.exp(x, out=x)",
    "x.t_()[0].add_(1)",
    "x.unsqueeze_(0).add_(1)",
    "x.as_strided_([2, 8], [8, 1]).add_(1)",
    "x.resize_(2, 8).add_(1)",
    "setattr(x, 'data', x + 1), x.add_(1)",
    "setattr(x, 'grad', x * 3), refflow.optim.SGD([x], 0.5).step()",
)
READS = "v", "v + 0", "v[v > -9]", "copy.deepcopy(v)", "Cube.apply(v)"


@on_ranks
def test_views_show_later_writes_to_their_tensor():
    plain, reads = refflow.randn(4, 4), itertools.cycle(READS)
    for sbp, ranks in [(split(0), None), (split(1), [1, 0]), (partial_sum, None)]:
        for view, write in itertools.product(VIEWS, WRITES[: -1 if sbp == partial_sum else None]):
            found, read = [], next(reads)
            for x in (spread(plain, sbp, ranks), plain.clone()):
                names = {"x": x, "v": eval(view), "copy": copy}
                eval(write, globals(), names)
                found.append(whole(eval(read, globals(), names)))
            assert refflow.allclose(*found), (sbp, view, write, read)


@on_ranks
def test_a_view_shows_what_one_rank_writes_to_its_shard():
    rank, _ = place()
    x = spread(refflow.zeros(4, 2), split(0))
    row = x[0]
    if rank == 0:
        x.to_local().fill_(1)
    assert set(row.to_local().tolist()) == {1}
    array = x.to_local().numpy()
    for value in (2, 3):
        array[0] = value
        assert row.to_global(sbp=split(0)).tolist() == [value] * 2


@on_ranks
def test_a_views_gradient_follows_later_writes_to_its_tensor():
    def backward(x, w):
        y = x * 1
        row, element, unchanged = y[3], y[2, 1], x[3]
        y.mul_(w)
        with refflow.no_grad():
            row.tolist()
        y.t_().add_(w)
        element.backward(retain_graph=True)
        (row.square().sum() + unchanged.square().sum() + unchanged.sum()).backward()
        return x.grad, w.grad

    x, w = (refflow.randn(4, 4, requires_grad=True) for _ in range(2))
    expected = backward(x, w)
    for sbp, ranks in [(split(0), None), (split(1), [1, 0]), (partial_sum, None)]:
        assert_close(map(whole, backward(spread(x, sbp, ranks), spread(w, broadcast))), expected)


@on_ranks
def test_optimizing_a_view_that_cuts_across_the_split_changes_its_tensor():
    x = spread(refflow.zeros(4, 2), split(0))
    optimizer = refflow.optim.SGD([row := nn.Parameter(x[3])], 1)
    row.sum().backward()
    x.add_(5)
    optimizer.step()
    assert x.tolist()[2:] == [[5, 5], [4, 4]]


@on_ranks
def test_a_compiled_function_is_never_given_a_stale_view():
    x, double = spread(refflow.zeros(4, 2), split(0)), refflow.compile(lambda x: x * 2)
    row = x[3]
    for _ in range(3):
        double(row.clone())
    x.add_(1)
    with warnings.catch_warnings(action="ignore"):
        assert double(row).tolist() == [2, 2]


@on_ranks
def test_filling_an_expanded_tensor_fills_what_it_views():
    for sbp in (split(0), split(1), partial_sum, broadcast):
        for ranks in (None, [1]):
            x = spread(refflow.ones(4, 3), sbp, ranks)
            x.expand(2, 4, 3).fill_(5)
            x[:, 1:2].expand(4, 6).zero_()
            assert x.tolist() == [[5, 0, 5]] * 4


@on_ranks
def test_random_tensors_are_those_of_one_process_whatever_the_other_seeds():
    def draw(**where):
        x = refflow.randn(5, 4, requires_grad=True, **where)
        return (
            x,
            F.dropout(x),
            refflow.rand_like(x),
            nn.init.uniform_(x * 1),
            x.abs().multinomial(2),
        )

    expected = draw()
    for sbp in (split(0), partial_sum, broadcast):
        refflow.manual_seed(place()[0])
        found = draw(placement=refflow.placement.all("cpu"), sbp=sbp)
        assert found[0].sbp == (sbp,) and found[0].is_leaf and found[0].requires_grad
        assert_close(map(whole, found), expected)


@on_ranks
def test_factories_and_containers():
    from refflow.utils.global_view import global_mode, to_global, to_local

    rank, where = place()[0], refflow.placement("cpu", [1, 0])
    with global_mode(True, where, split(0)):
        made = [
            refflow.ones(3),
            refflow.tensor([1.0, 1.0, rank]),
            nn.Linear(1, 3).bias.data.fill_(1),
        ]
        with global_mode(False):
            assert refflow.ones(3).is_local
    assert all((x.placement, x.sbp, x.tolist()) == (where, (split(0),), [1] * 3) for x in made)
    nested = to_local(to_global({"x": (made[0], "text")}, sbp=broadcast))
    assert nested["x"][0].tolist() == [1] * 3 * (rank < 2) and nested["x"][1] == "text"


class Cube(refflow.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.pow(3).sum(0)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 3 * x.square() * grad * len(x) / x.shape[0]


@on_ranks
def test_hooks_functions_checkpoints_and_second_derivatives_see_whole_tensors():
    from refflow.utils.checkpoint import checkpoint

    def derivatives(x, w):
        y = checkpoint(lambda x: (x @ w).tanh() / len(x), x, use_reentrant=False)
        y.register_hook(lambda grad: grad - grad.mean(0) / len(grad))
        (first,) = refflow.autograd.grad(Cube.apply(y).sum().square(), w, create_graph=True)
        return first, *refflow.autograd.grad(first.square().sum(), [x, w])

    x, w = (refflow.randn(*shape, requires_grad=True) for shape in [(5, 4), (4, 3)])
    for first, second in [(split(0), broadcast), (split(1), split(0)), (partial_sum, split(1))]:
        assert_close(
            map(whole, derivatives(spread(x, first), spread(w, second))), derivatives(x, w)
        )


@on_ranks
def test_grad_takes_and_returns_global_tensors_with_each_of_its_options():
    def gradients(x, unused, rows):
        y, grad = x.square(), refflow.autograd.grad
        zeros = grad(iter([y]), iter([x, unused]), rows[0], True, materialize_grads=True)
        return *zeros, *grad(y, [x], rows, is_grads_batched=True)

    plain = [refflow.randn(*shape, requires_grad=True) for shape in [(5,), (4,), (2, 5)]]
    found = gradients(*(spread(x, split(x.ndim - 1)) for x in plain))
    assert found[0].sbp == found[1].sbp == (split(0),) and found[2].is_global
    assert_close(map(whole, found), gradients(*plain))


@on_ranks
def test_function_transforms_take_and_return_global_tensors():
    def results(x, w):
        func = refflow.func
        mapped = refflow.vmap(lambda row, w: (row @ w).tanh(), (0, None), 1)(x, w)
        each = refflow.vmap(func.grad(lambda w, row: (row @ w).sin().sum()), (None, 0))(w, x)
        return mapped, each, *func.grad_and_value(lambda w: (x @ w).sum().sin())(w)

    x, w = refflow.randn(5, 4), refflow.randn(4, 3)
    found = results(spread(x, split(0)), spread(w, split(1)))
    assert_close(map(whole, found), results(x, w))
    with pytest.raises(NotImplementedError, match="global tensors have no forward mode"):
        refflow.func.jvp(refflow.sin, (spread(x, split(0)),), (spread(x, split(0)),))


@on_ranks
def test_mistakes_are_the_same_error_on_every_rank():
    rank, size = place()
    everywhere, local = refflow.placement.all("cpu"), refflow.ones(4)
    x, elsewhere = spread(local, split(0)), spread(local, broadcast, [1])
    for call, message in [
        (lambda: x + local, r"add\(\): got a local tensor of shape \(4,\)"),
        (lambda: refflow.zeros(()).add_(x.sum()), "call to_local"),
        (lambda: elsewhere @ elsewhere[:3], "cannot be multiplied"),
        (lambda: elsewhere[elsewhere[:3] > 0], "shape"),
        (lambda: local.to_global(everywhere), "both a placement and an sbp"),
        (lambda: local[: rank + 1].to_global(everywhere, broadcast), r"rank 1 has .* \(2,\)"),
        (lambda: local[: rank + 1].to_global(everywhere, split(0)), r"rank 0 has .* \(1,\)"),
        (lambda: x.to_global(sbp=split(1)), "has 1 dims"),
        (lambda: x.to_global(sbp=[broadcast] * 2), "an entry for each axis"),
        (lambda: x.to_global(sbp="broadcast"), "must be a value from refflow.sbp"),
        (lambda: refflow.ones(2, placement=everywhere), "needs an sbp"),
        (lambda: refflow.placement("cpu", [size]), f"size of {size}"),
        (lambda: refflow.placement("cpu", [[0], []]), "equally long"),
        (lambda: refflow.serialization.save_safetensors({"x": x}, io.BytesIO()), "x is global"),
        (lambda: x[::2].as_strided([2], [1]), "clone it first"),
        (lambda: x[:2].slice_inverse(x, 0, 0, 2), "only its local shard in memory"),
        (lambda: x.expand(4, 4).fill_diagonal_(0), "single memory location"),
        (lambda: refflow.distributed.all_reduce(x), "must be local"),
        (lambda: x.sum().backward(), "does not require grad"),
        (lambda: x.detach().requires_grad_().backward(), r"only for a real scalar.* \(4,\)"),
        (lambda: x.detach().requires_grad_().backward(x[:2]), r"its output is .* \(4,\)"),
        (lambda: local.detach().requires_grad_().backward(x), "gradient 0 is global"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError, IndexError), match=message):
            call()
