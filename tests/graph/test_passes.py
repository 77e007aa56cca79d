import pytest
from replays import graph_of, names

import refflow
from refflow import nn
from refflow.nn import functional as F

ROUNDING = {"rtol": 1e-4, "atol": 1e-5}  # of float32 sums that are taken in another order


def norm(channels, **options):
    layer = nn.BatchNorm2d(channels, **options).eval()
    with refflow.no_grad():
        for x in [*layer.parameters(), layer.running_mean, layer.running_var]:
            x.uniform_(0.5, 2)
    return layer


def test_dead_code_is_dropped(backend):
    graph = graph_of(lambda x: (x.sum(0), x.cumsum(0))[0], (3, 4))
    assert names(graph.nodes) == ["sum"]


def test_dead_code_that_raises_still_does():
    def pick(x, at):
        x[at]
        return x + 1

    compiled, x = refflow.compile(pick, fullgraph=True), refflow.ones(3)
    for _ in range(3):
        compiled(x, refflow.tensor([2]))
    assert compiled.graphs
    with pytest.raises(IndexError, match="3"):
        compiled(x, refflow.tensor([3]))


def test_an_unused_draw_still_moves_the_generator():
    graph_of(lambda x: (refflow.rand(5), x + refflow.rand(3))[1], (3,))


def test_what_depends_on_weights_alone_runs_once(backend):
    weight = refflow.randn(4, 4)

    def masked(x):
        mask = refflow.ones(4, 4)
        mask[1] = 0
        return x.cumsum(0) * (weight.softmax(0) * mask)

    assert names(graph_of(masked, (4, 4)).nodes) == ["cumsum", "mul"]


def test_a_constant_that_is_read_and_then_changed_is_not_folded(backend):
    def twice(x):
        table = refflow.ones(4)
        first = x.cumsum(0) @ table
        table[0] = 5
        return first, x @ table

    graph_of(twice, (4,))


@pytest.mark.parametrize("groups, bias, affine", [(1, True, True), (4, False, False)])
def test_batch_norm_is_folded_into_the_convolution(backend, groups, bias, affine):
    model = nn.Sequential(nn.Conv2d(4, 8, 3, groups=groups, bias=bias), norm(8, affine=affine))
    assert "batch_norm" not in names(graph_of(model, (2, 4, 6, 6), **ROUNDING).nodes)


def test_batch_norm_stays_if_the_convolution_is_also_read():
    conv, after = nn.Conv2d(4, 8, 3), norm(8)
    graph = graph_of(lambda x: after(y := conv(x)) + y, (2, 4, 6, 6), **ROUNDING)
    assert "batch_norm" in names(graph.nodes)


@pytest.mark.parametrize(
    "activation", [nn.ReLU(inplace=True), nn.ReLU6(), nn.GELU(), nn.ELU(0.3)], ids=str
)
def test_a_residual_block_is_its_two_layers_with_channels_last(activation):
    first, second, after = nn.Conv2d(5, 7, 3, padding=1), nn.Conv2d(7, 7, 1), norm(7)

    def block(x):
        x = activation(first(x))
        y = after(second(x))
        y += x
        return activation(y)

    one, two = graph_of(block, (2, 5, 6, 6), **ROUNDING).nodes
    assert names([one, two]) == ["layer", "layer"]
    assert one.results[0].meta.strides[1] == 1
    assert two.results[0].meta.is_contiguous


def test_linear_layers_take_in_their_residuals_and_activations():
    up, down = nn.Linear(6, 40), refflow.randn(40, 6)
    graph = graph_of(lambda x: x + F.silu(up(x)) @ down, (2, 3, 6), **ROUNDING)
    assert names(graph.nodes) == ["layer", "layer"]


def test_addmm_takes_in_its_bias():
    weight, bias = refflow.randn(6, 6), refflow.randn(6)
    graph = graph_of(lambda x: (refflow.addmm(bias, x, weight) + x).relu(), (3, 6), **ROUNDING)
    assert names(graph.nodes) == ["layer"]


def test_a_single_row_needs_no_second_copy_of_the_weight():
    assert not graph_of(nn.Linear(64, 64), (1, 1, 64)).prelude


def test_two_layers_that_are_added_share_the_addition():
    left, right = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1)
    graph = graph_of(lambda x: (left(x) + right(x)).relu(), (1, 3, 4, 4), **ROUNDING)
    assert names(graph.nodes) == ["layer", "layer"]


def test_a_layer_does_not_move_past_a_write_to_its_input():
    layer = nn.Linear(4, 4)

    def run(x):
        y = layer(x)
        x.mul_(3)
        return y.relu(), x

    graph_of(run, (2, 4), **ROUNDING)


def test_a_shared_weight_is_packed_once():
    layer = nn.Linear(64, 64)
    graph = graph_of(lambda x: layer(layer(x)), (3, 64), **ROUNDING)
    assert names(graph.prelude) == ["copy"]


def test_pointwise_ops_become_one_chain(kernels):
    def gelu(x, y):
        z = 0.5 * x * (1 + (0.8 * (x + 0.04 * x**3)).tanh())
        return refflow.where(z > y, z, F.leaky_relu(y.expand_as(z), 0.2))

    assert names(graph_of(gelu, (37, 300), (300,), **ROUNDING).nodes) == ["chain"]


def test_a_chain_does_not_move_past_a_write_to_its_input(kernels):
    def run(x):
        y = x.exp()
        x[0] = 7
        return y + x

    graph_of(run, (4, 3), **ROUNDING)


def test_a_chain_does_not_write_over_what_it_has_yet_to_read(kernels):
    graph_of(lambda x: x.add_(x.t().sin()), (70, 70), **ROUNDING)


def test_temporaries_share_memory(backend):
    def many(x):
        for _ in range(9):
            x = x.cumsum(0)
        return x

    graph = graph_of(many, (64, 4))
    (arena,) = {node.results[0].buffer for node in graph.nodes} - set(graph.outputs)
    assert arena.nbytes == 2 * 64 * 4 * 4


def test_a_graph_prints_a_line_for_each_node():
    graph = graph_of(lambda x: x.t().cumsum(1), (2, 3))
    assert str(graph) == "out0:float32[3,2] = cumsum(in0:float32[3,2]@[1,3], dims=(1,))"
