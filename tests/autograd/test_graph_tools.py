import importlib

import pytest
from twins import as_in_torch, counting

import refflow
from refflow.utils import checkpoint


@as_in_torch
def test_edges_stand_for_inputs_and_outputs(lib):
    x, edge_of = counting(lib, 3, grad=True), lib.autograd.graph.get_gradient_edge
    y = x * 2
    before = edge_of(y)
    total = y.mul_(3).sum()
    found = lib.autograd.grad(edge_of(total), [before, edge_of(x)], retain_graph=True)
    lib.autograd.backward([edge_of(y)], [lib.ones_like(y)], inputs=[edge_of(x)])
    return found, x.grad


@pytest.mark.parametrize("mode", ["all", "any"])
@as_in_torch
def test_a_multi_grad_hook_runs_once_with_the_gradients_of_each_pass(lib, mode):
    a, b, unused = (counting(lib, 2, grad=True) for _ in range(3))
    c, seen = a * b, []
    handle = lib.autograd.graph.register_multi_grad_hook([a, b, c, unused], seen.append, mode=mode)
    c.sum().backward(retain_graph=True)
    c.sum().backward(retain_graph=True, inputs=[a])
    handle.remove()
    c.sum().backward()
    return [list(each) if mode == "all" else each for each in seen]


def test_saved_tensors_may_be_overwritten_where_that_is_allowed():
    x = counting(refflow, 3, grad=True)
    with refflow.autograd.graph.allow_mutation_on_saved_tensors():
        y = x.clone()
        z = (y * y).exp()
        total = z.sum()
        y[1:].sin_()
        z.zero_()
        total.backward()
    refflow.testing.assert_close(x.grad, 2 * x * (x * x).exp())


def test_disabled_hooks_raise_the_given_message_and_nodes_keep_metadata():
    graph = refflow.autograd.graph
    with (
        graph.disable_saved_tensors_hooks("not here"),
        pytest.raises(RuntimeError, match="not here"),
    ):
        graph.save_on_cpu().__enter__()
    with graph.save_on_cpu():
        y = refflow.ones(1, requires_grad=True).exp()
    y.grad_fn.metadata["name"] = 1
    assert y.grad_fn.metadata == {"name": 1}


@as_in_torch
def test_inference_tensors_are_those_made_in_the_mode_and_their_views(lib):
    normal, weight = lib.ones(2), lib.ones(2, requires_grad=True)
    with lib.inference_mode():
        made, view = normal.add(1).add_(1), normal[:1]
    misuses = [lambda: made * weight, lambda: made.add_(0), made.requires_grad_]
    for misuse in misuses:
        with pytest.raises(RuntimeError, match=r"[Ii]nference"):
            misuse()
    (made.clone() * weight + made).sum().backward()
    return [lib.is_inference(x) for x in (made, made[0], view, made + 1)], weight.grad


def test_a_selective_checkpoint_recomputes_only_the_other_ops():
    def block(x):
        return (refflow.dropout(x @ x, 0.5, True).sin() @ x).sigmoid()

    def run(function):
        refflow.manual_seed(0)
        x = refflow.randn(4, 4, requires_grad=True)
        with refflow.utils.flop_counter.FlopCounterMode(display=False) as counter:
            function(x).sum().backward()
        return x.grad.tolist(), counter.get_total_flops()

    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([refflow.matmul, refflow.dropout])

    options = {"use_reentrant": False}
    assert run(lambda x: checkpoint.checkpoint(block, x, context_fn=contexts, **options)) == run(
        block
    )
    assert run(lambda x: checkpoint.checkpoint(block, x, **options))[1] > run(block)[1]


@pytest.mark.parametrize("enable", [True, False])
def test_early_stop_can_be_set_for_a_block(enable):
    ends, x = [], refflow.ones(1, requires_grad=True)
    with checkpoint.set_checkpoint_early_stop(enable):
        y = checkpoint.checkpoint(lambda x: (x.exp(), ends.append(1))[0], x, use_reentrant=False)
    y.backward()
    assert len(ends) == (1 if enable else 2)


@as_in_torch
def test_flops_are_counted_by_module_in_both_passes(lib):
    nn = lib.nn
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ConvTranspose2d(4, 2, 2, 2), nn.Linear(8, 3))
    module = importlib.import_module(f"{lib.__name__}.utils.flop_counter")
    with module.FlopCounterMode(display=False) as counter:
        model(lib.ones(5, 2, 6, 6, requires_grad=True)).sum().backward()
    return {name: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}


def test_the_older_profiler_records_unless_it_is_disabled():
    profiler = refflow.autograd.profiler
    for enabled in (True, False):
        with (
            profiler.profile(enabled, record_shapes=True) as found,
            profiler.record_function("all"),
        ):
            refflow.ones(2).exp()
        assert ({"exp", "all"} <= {event.name for event in found.function_events}) == enabled


@as_in_torch
def test_convolution_gradients_need_no_forward_pass(lib):
    x, weight, grad = (
        counting(lib, 1, 4, 6, 5),
        counting(lib, 2, 2, 3, 2),
        counting(lib, 1, 2, 3, 3),
    )
    options = {"stride": 2, "padding": 1, "groups": 2}
    return (
        lib.nn.grad.conv2d_input(x.shape, weight, grad, **options),
        lib.nn.grad.conv2d_weight(x, weight.shape, grad, **options),
    )
