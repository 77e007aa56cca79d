import copy
import pickle

import numpy as np
import pytest
import torch
from twins import as_in_torch, assert_both_raise, counting

import refflow


def network(lib):
    nn = lib.nn
    lib.manual_seed(0)
    features = nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(4, 6, (1, 3), padding="same", dilation=2, groups=2),
        nn.BatchNorm2d(6, momentum=None, affine=False),
    )
    return nn.Sequential(
        features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Identity(), nn.Linear(6, 5)
    )


@as_in_torch
def test_layers_start_with_the_weights_of_torch_and_print_as_it_does(lib):
    model = network(lib)
    repeated = lib.nn.ModuleList(
        [lib.nn.Linear(1, 1), lib.nn.Linear(1, 1), lib.nn.CrossEntropyLoss()]
    )
    return list(model.state_dict().items()), repr(model), repr(repeated), repr(model[0][1:3])


@pytest.mark.parametrize("backend", ["reference", "fast"])
def test_training_follows_torch(backend):
    def train(lib):
        model = network(lib).double()
        optimizer = lib.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            images, labels = lib.rand(4, 3, 12, 12, dtype=lib.float64), lib.randint(5, (4,))
            optimizer.zero_grad()
            lib.nn.CrossEntropyLoss()(model(images), labels).backward()
            optimizer.step()
        results = [model.eval()(images).detach(), *model.state_dict().values()]
        return np.concatenate([x.numpy().ravel() for x in results])

    with refflow.set_backend(backend):
        actual = train(refflow)
    # Half of float64's digits: rounding is far below that, and any slip in a formula far above.
    np.testing.assert_allclose(actual, train(torch), rtol=2**-26, atol=2**-26)


@as_in_torch
def test_attributes_are_registered_once_each_and_in_order(lib):
    model, shared = lib.nn.Module(), lib.nn.Linear(1, 1)
    model.scale = 3
    model.scale = lib.nn.Parameter(lib.ones(1))
    model.first, model.again = shared, shared
    model.register_buffer("kept", lib.ones(1))
    model.register_buffer("scratch", lib.ones(1), persistent=False)
    model.register_parameter("absent", None)
    model.kept = lib.zeros(2)
    walks = (
        model.named_parameters(),
        model.named_buffers(),
        model.named_modules(),
        model.named_children(),
    )
    names = [[name for name, _ in walk] for walk in walks], list(model.state_dict())
    del model.first
    return names, list(model.state_dict()), model.get_submodule("again") is shared, model.absent


@as_in_torch
def test_forward_hooks_replace_inputs_and_outputs(lib):
    layer, x = lib.nn.ReLU(), counting(lib, 3)
    layer.register_forward_pre_hook(lambda module, args: args[0] - 2)
    with layer.register_forward_hook(lambda module, args, output: output + args[0]):
        hooked = layer(x)
    return hooked, layer(x)


@as_in_torch
def test_conversion_keeps_parameters_and_spares_integers(lib):
    model = network(lib)
    weight = model[-1].weight
    weight.sum().backward()
    model.to(lib.float64).to(memory_format=lib.channels_last).half()
    dtypes = [x.dtype for x in model.state_dict().values()]
    return model[-1].weight is weight, weight.grad, dtypes, model[0][0].weight.stride()


@as_in_torch
def test_loading_copies_or_assigns_and_reports_keys(lib):
    source, target = lib.nn.Linear(2, 2), lib.nn.Linear(2, 2, device="meta")
    report = source.load_state_dict({"weight": counting(lib, 2, 2), "other": 1}, strict=False)
    source.bias.data.zero_()
    matched = target.load_state_dict(source.state_dict(), assign=True)
    return list(report), repr(matched), target.weight, target(lib.ones(2))


def test_one_error_lists_all_that_is_wrong_with_a_state_dict():
    state = {"weight": refflow.ones(3), "bias": refflow.ones(3), "extra": 0}
    listed = r"(?s)Missing.*running_mean.*running_var.*Unexpected.*extra.*for weight.*for bias"
    with pytest.raises(RuntimeError, match=listed):
        refflow.nn.BatchNorm1d(2).load_state_dict(state)


@as_in_torch
def test_what_fits_is_loaded_even_if_the_rest_does_not(lib):
    model = lib.nn.Linear(2, 2)
    with pytest.raises(RuntimeError):
        model.load_state_dict({"weight": lib.ones(2, 2), "bias": lib.ones(3)})
    return model.weight


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_computes_the_same_with_weights_of_its_own(duplicate):
    model, x = network(refflow).eval(), refflow.rand(1, 3, 8, 8)
    expected, twin = model(x), duplicate(model)
    model[-1].weight.data.zero_()
    assert twin(x).equal(expected)


@pytest.mark.parametrize(
    "code",
    [
        lambda nn, x: nn.Module()(x),
        lambda nn, x: setattr(nn.Linear(1, 1), "weight", x),
        lambda nn, x: nn.Module().register_buffer("a.b", x),
        lambda nn, x: nn.Linear(1, 1).register_buffer("weight", x),
        lambda nn, x: nn.Sequential(len),
        lambda nn, x: nn.Sequential()[0],
        lambda nn, x: nn.Linear(1, 1).load_state_dict({}),
        lambda nn, x: nn.Linear(1, 1).to(x.long().dtype),
        lambda nn, x: nn.Linear(3, 1)(x),
        lambda nn, x: nn.Conv2d(3, 4, 1, groups=2),
        lambda nn, x: nn.Conv2d(1, 1, 1, stride=2, padding="same"),
        lambda nn, x: nn.BatchNorm2d(2)(x),
        lambda nn, x: nn.BatchNorm1d(2)(x),
    ],
)
def test_misuse_raises_what_torch_raises(code):
    assert_both_raise(lambda lib: code(lib.nn, lib.ones(1, 2)))


@as_in_torch
def test_setting_a_submodule_does_not_ask_a_wrappers_getattr(lib):
    class Wrapper(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = lib.nn.Linear(2, 3)

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.inner, name)

    return Wrapper().out_features
