import copy
import pickle

import numpy as np
import pytest
import torch
from twins import as_in_torch, assert_both_raise, assert_close, counting, describe

import refflow

ELEMENTWISE = [
    ("ASGD", {"t0": 3, "weight_decay": 0.1}),
    ("Adadelta", {"maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("Adamax", {}),
    ("NAdam", {"decoupled_weight_decay": True, "weight_decay": 0.1}),
    ("RAdam", {}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    ("Rprop", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.1}),
]


def descend(optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        sum((p.abs() ** 3).sum() for p in optimizer.param_groups[0]["params"]).backward()
        optimizer.step()


def moved(value, library):
    """A checkpoint with the other library's tensors."""
    if isinstance(value, dict):
        return {key: moved(item, library) for key, item in value.items()}
    return library.tensor(value.numpy()) if hasattr(value, "numpy") else value


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(("name", "settings"), ELEMENTWISE)
def test_a_checkpoint_passes_to_torch_and_back(name, settings, dtype):
    def train(*libraries):
        values, state = np.linspace(-1, 2, 6).reshape(2, 3).astype(dtype), None
        values *= 1 + 0.5j if dtype == "complex128" else 1
        for lib in libraries:
            p = lib.tensor(values, requires_grad=True)
            optimizer = getattr(lib.optim, name)([p], lr=0.01, **settings)
            if state:
                optimizer.load_state_dict(moved(state, lib))
            descend(optimizer, 3)
            values, state = p.detach().numpy(), optimizer.state_dict()
        return values

    # NAdam and ASGD keep rates in float32, which PyTorch widens when it loads them.
    expected = train(torch, torch, torch)
    np.testing.assert_allclose(train(refflow, torch, refflow), expected, np.finfo("float32").eps)


@pytest.mark.parametrize(("name", "settings"), ELEMENTWISE)
def test_a_step_invalidates_a_graph_that_saved_the_parameter(name, settings):
    p = counting(refflow, 3, grad=True)
    stale = (p * p).sum()
    descend(getattr(refflow.optim, name)([p], **settings), 1)
    with pytest.raises(RuntimeError):
        stale.backward()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_as_the_original_does(duplicate):
    original = refflow.optim.Adam([counting(refflow, 3, grad=True)])
    descend(original, 2)
    twin = duplicate(original)
    descend(original, 2), descend(twin, 2)
    ends = ([each.state_dict(), each.param_groups] for each in (original, twin))
    np.testing.assert_equal(*(describe(refflow, end) for end in ends))


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@pytest.mark.parametrize("lr", [1, 0.01, 30])
def test_lbfgs_takes_the_path_of_torch_through_a_curved_valley(search, lr):
    def code(lib):
        p = lib.tensor([-1.2, 1.0, 0.5], dtype=lib.float64, requires_grad=True)
        rate = lr if search else min(lr, 0.1)
        optimizer = lib.optim.LBFGS([p], rate, 4, history_size=3, line_search_fn=search)
        visited = []

        def closure():
            visited.append(p.detach().clone())
            optimizer.zero_grad()
            loss = (10 * (p[1:] - p[:-1] ** 2) ** 2 + (1 - p[:-1]) ** 2).sum()
            loss.backward()
            return loss

        return [optimizer.step(closure) for _ in range(3)], visited

    assert_close(code)


def embedding_steps(lib, name, **settings):
    weight = counting(lib, 5, 2, grad=True)
    optimizer = getattr(lib.optim, name)([weight], lr=0.1, **settings)
    for ids in ([0, 2, 2], [2, 3], [0]):
        optimizer.zero_grad()
        (lib.nn.functional.embedding(lib.tensor(ids), weight, sparse=True) ** 2).sum().backward()
        optimizer.step()
    return weight


@pytest.mark.parametrize(
    ("name", "settings"),
    [("SGD", {}), ("SGD", {"momentum": 0.5}), ("Adagrad", {}), ("SparseAdam", {"eps": 0.1})],
)
def test_sparse_gradients_move_the_rows_that_they_move_in_torch(name, settings):
    assert_close(lambda lib: embedding_steps(lib, name, **settings))


@as_in_torch
def test_hooks_surround_the_step_of_a_subclass(lib):
    class Signs(lib.optim.Optimizer):
        @lib.no_grad()
        def step(self, closure=None, size=1):
            for p in self.param_groups[0]["params"]:
                p.sub_(p.grad.sign() * size)

    p, log = counting(lib, 2, grad=True), []
    optimizer = Signs([p], {"lr": 1})
    handle = optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"size": 4}))
    optimizer.register_step_post_hook(lambda _, args, kwargs: log.append(kwargs))
    optimizer.register_state_dict_pre_hook(lambda _: log.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, state: state | {"note": 1})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: log.append(state.pop("note")))
    optimizer.register_load_state_dict_post_hook(lambda _: log.append("loaded"))
    descend(optimizer, 1)
    handle.remove()
    descend(optimizer, 1)
    optimizer.load_state_dict(state := optimizer.state_dict())
    return p, log, state["note"]


@as_in_torch
def test_swapped_parameters_step_in_place_of_the_own(lib):
    own, other = counting(lib, 2, grad=True), counting(lib, 2, grad=True)
    optimizer = lib.optim.SGD([own], 0.125, 0.5)
    descend(optimizer, 1)
    state = copy.deepcopy(optimizer.state_dict())
    with lib.optim.swap_in_optimizer_params_and_state(optimizer, {"w": other}, state):
        descend(optimizer, 1)
    return own, other, state, optimizer.state_dict()


@pytest.mark.parametrize(
    "code",
    [
        lambda lib, x: lib.optim.Adam([x], betas=(0.9, 1.0)),
        lambda lib, x: lib.optim.Adam([x], lr=lib.ones(2)),
        lambda lib, x: lib.optim.Adam([x], fused=True, foreach=True),
        lambda lib, x: lib.optim.Adam([{"params": [("x", x)]}, {"params": [x.detach()]}]),
        lambda lib, x: lib.optim.Muon([x]),
        lambda lib, x: lib.optim.Rprop([x], etas=(1.5, 2)),
        lambda lib, x: lib.optim.LBFGS([{"params": x}, {"params": x.detach()}]),
        lambda lib, x: descend(lib.optim.SparseAdam([x]), 1),
        lambda lib, x: embedding_steps(lib, "Adam"),
        lambda lib, x: embedding_steps(lib, "Adagrad", weight_decay=0.1),
    ],
)
def test_misuse_raises_what_torch_raises(code):
    assert_both_raise(lambda lib: code(lib, counting(lib, 2, grad=True)))


def test_a_required_setting_must_be_given():
    with pytest.raises(ValueError, match="lr"):
        refflow.optim.Optimizer([refflow.ones(1)], {"lr": refflow.optim.optimizer.required})


def test_a_state_of_another_shape_is_refused():
    small, large = (refflow.optim.Adam([counting(refflow, n, grad=True)]) for n in (2, 3))
    descend(small, 1)
    large.load_state_dict(small.state_dict())
    with pytest.raises(RuntimeError, match="exp_avg"):
        descend(large, 1)


@pytest.mark.parametrize("kind", ["swa", "ema"])
@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_is_that_of_torch(kind, use_buffers):
    def code(lib):
        swa, x = lib.optim.swa_utils, counting(lib, 4, 2)
        model = lib.nn.BatchNorm1d(2, dtype=lib.float64)
        average = swa.get_ema_avg_fn(0.75) if kind == "ema" else None
        averaged = swa.AveragedModel(model, avg_fn=average, use_buffers=use_buffers)
        for _ in range(4):
            model(x)
            model.bias.data += 1
            averaged.update_parameters(model)
        before = copy.deepcopy(averaged.state_dict())
        swa.update_bn([(x, None), (x * x, None)], averaged)
        return before, averaged.state_dict(), averaged.module.momentum

    assert_close(code)
