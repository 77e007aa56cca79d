import copy
import pickle

import pytest
import torch.nn.utils.prune  # noqa: F401
from closeness import assert_close
from twins import as_in_torch, assert_both_raise, counting

import refflow

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def orthogonal(name, trivial):
    return lambda utils, m: utils.parametrizations.orthogonal(
        m, orthogonal_map=name, use_trivialization=trivial
    )


WRAPPERS = {
    "weight_norm hook": lambda utils, m: utils.weight_norm(m, dim=1),
    "spectral_norm hook": lambda utils, m: utils.spectral_norm(m),
    "weight_norm": lambda utils, m: utils.parametrizations.weight_norm(m, dim=None),
    "spectral_norm": lambda utils, m: utils.parametrizations.spectral_norm(m),
    "both": lambda utils, m: utils.parametrizations.spectral_norm(
        utils.parametrizations.weight_norm(m)
    ),
    **{
        f"{name} {trivial}": orthogonal(name, trivial)
        for name in ("matrix_exp", "cayley", "householder")
        for trivial in (True, False)
    },
    "l1": lambda utils, m: utils.prune.l1_unstructured(m, "weight", 0.4),
    "random": lambda utils, m: utils.prune.random_unstructured(m, "weight", 5),
    "random rows": lambda utils, m: utils.prune.random_structured(m, "weight", 1, 0),
    "pruned thrice": lambda utils, m: utils.prune.l1_unstructured(
        utils.prune.ln_structured(
            utils.prune.ln_structured(m, "weight", 1, 2, 1), "weight", 1, 1, 1
        ),
        "weight",
        0.5,
    ),
}


@pytest.mark.parametrize("sizes", [(3, 4), (4, 3), (3, 3)])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapped_layer_trains_and_reloads_as_in_torch(kind, sizes):
    def run(lib):
        layer, fresh = (
            WRAPPERS[kind](lib.nn.utils, lib.nn.Linear(*sizes, dtype=lib.float64)) for _ in range(2)
        )
        x = lib.rand(2, sizes[0], dtype=lib.float64)
        (layer(x) * layer(x + 1)).sum().backward()
        fresh.load_state_dict(state := layer.state_dict())
        grads = [p.grad for p in layer.parameters()]
        return repr(layer), state, dict(state._metadata), grads, fresh.eval()(x)

    assert_close(run)


@pytest.mark.parametrize("leave", [True, False])
@as_in_torch
def test_a_parametrization_is_assigned_cached_and_removed(lib, leave):
    class Doubled(lib.nn.Module):
        def forward(self, x):
            return 2 * x

        def right_inverse(self, x):
            return x / 2

    parametrize, layer = lib.nn.utils.parametrize, lib.nn.Linear(2, 2, False, dtype=lib.float64)
    weight = layer.weight
    parametrize.register_parametrization(layer, "weight", Doubled())
    layer.weight = counting(lib, 2, 2)
    with parametrize.cached():
        is_cached = layer.weight is layer.weight
    twin = copy.deepcopy(layer)
    parametrize.remove_parametrizations(layer, "weight", leave)
    return is_cached, layer.weight is weight, weight, repr(layer), twin.state_dict()


def test_a_parametrized_layer_can_be_pickled():
    layer = refflow.nn.utils.parametrizations.weight_norm(refflow.nn.Linear(2, 2))
    assert pickle.loads(pickle.dumps(layer)).weight.equal(layer.weight)


def test_global_pruning_and_its_removal_follow_torch():
    def run(lib):
        prune, model = (
            lib.nn.utils.prune,
            lib.nn.Sequential(lib.nn.Linear(2, 3), lib.nn.Linear(3, 2)),
        )
        prune.global_unstructured([(m, "weight") for m in model], prune.L1Unstructured, amount=0.5)
        prune.remove(model[0], "weight")
        return model.state_dict(), [prune.is_pruned(m) for m in model]

    assert_close(run)


def test_fusion_follows_torch():
    def run(lib):
        nn, norm = lib.nn, lib.nn.BatchNorm1d(3).double().eval()
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor)
        fused = [
            nn.utils.fuse_conv_bn_eval(nn.Conv1d(2, 3, 2, bias=False).double().eval(), norm),
            nn.utils.fuse_conv_bn_eval(nn.ConvTranspose1d(2, 3, 2).double().eval(), norm, True),
            nn.utils.fuse_linear_bn_eval(nn.Linear(2, 3).double().eval(), norm),
        ]
        return [list(layer.parameters()) for layer in fused]

    assert_close(run)


@as_in_torch
def test_functional_call_replaces_tied_weights_and_restores_them(lib):
    model = lib.nn.Sequential(*(lib.nn.Linear(2, 2, False, dtype=lib.float64) for _ in range(2)))
    own = model[1].weight = model[0].weight
    weight = counting(lib, 2, 2, grad=True)
    result = lib.nn.utils.stateless.functional_call(model, {"0.weight": weight}, counting(lib, 2))
    result.sum().backward()
    return result, weight.grad, [layer.weight is own for layer in model]


@as_in_torch
def test_skip_init_draws_nothing_and_a_vector_fills_the_parameters(lib):
    lib.manual_seed(0)
    utils = lib.nn.utils
    layer = utils.skip_init(lib.nn.Conv2d, 2, 2, 2)
    utils.vector_to_parameters(counting(lib, 18, dtype="float32"), layer.parameters())
    vector = utils.parameters_to_vector(layer.parameters())
    utils.convert_conv2d_weight_memory_format(layer, lib.channels_last)
    return lib.rand(1), vector, layer.weight, layer.weight.stride()


@pytest.mark.parametrize(
    "code",
    [
        lambda nn, m: nn.utils.parametrize.register_parametrization(m, "weight", nn.Flatten(0)),
        lambda nn, m: nn.utils.parametrize.register_parametrization(m, "other", nn.Tanh()),
        lambda nn, m: nn.utils.parametrize.remove_parametrizations(m, "weight"),
        lambda nn, m: nn.utils.parametrizations.orthogonal(m, "bias"),
        lambda nn, m: nn.utils.prune.l1_unstructured(m, "weight", 5),
        lambda nn, m: nn.utils.remove_weight_norm(m),
        lambda nn, m: nn.utils.fuse_linear_bn_eval(m, nn.BatchNorm1d(2)),
        lambda nn, m: nn.utils.skip_init(nn.ReLU),
    ],
)
def test_misuse_of_a_tool_raises_what_torch_raises(code):
    assert_both_raise(lambda lib: code(lib.nn, lib.nn.Linear(2, 2)))
