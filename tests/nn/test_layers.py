import inspect
import re

import pytest
import torch
from closeness import assert_close
from twins import as_in_torch, assert_both_raise, counting

import refflow

REQUIRED = {
    **dict.fromkeys(
        ["in_features", "num_features", "in_channels", "num_channels", "normalized_shape"], 4
    ),
    **dict.fromkeys(
        ["kernel_size", "groups", "size", "num_groups", "norm_type", "in1_features"], 2
    ),
    **dict.fromkeys(["upscale_factor", "downscale_factor"], 2),
    **dict.fromkeys(["output_size", "in2_features", "embedding_dim", "num_classes"], 3),
    **dict.fromkeys(["out_features", "out_channels", "num_embeddings", "n_classes"], 6),
    "cutoffs": [2, 4],
    "padding": 1,
    "value": 1.5,
    "threshold": 0.5,
    "dim": 1,
    "unflattened_size": [2, 2],
}
ELSEWHERE = re.compile("RNN|LSTM|GRU|Transformer|Multihead|DataParallel|Sync")
LAYERS = [
    name
    for name, kind in vars(torch.nn).items()
    if inspect.isclass(kind) and issubclass(kind, torch.nn.Module) and not ELSEWHERE.search(name)
]
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


def build(lib, name, **options):
    parameters = inspect.signature(getattr(torch.nn, name)).parameters.values()
    needed = {
        p.name: REQUIRED[p.name] for p in parameters if p.default is p.empty and p.name in REQUIRED
    }
    if name.startswith("Fractional"):
        needed["output_size"] = 2
    if name.startswith("Upsampl"):
        needed["scale_factor"] = 2
    lib.manual_seed(0)
    return getattr(lib.nn, name)(**needed | options)


@pytest.mark.parametrize("name", LAYERS)
@as_in_torch
def test_a_layer_prints_and_draws_as_in_torch(lib, name):
    layer = build(lib, name)
    state = layer.state_dict()
    is_exact = not name.startswith(("Lazy", "Embedding"))  # normal draws differ in their rounding
    values = list(state.values()) if is_exact else None
    return repr(layer), list(state), values, dict(state._metadata), lib.rand(1)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_attributes_that_it_has_in_torch(name):
    ours, theirs = build(refflow, name), build(torch, name)
    public = {key: value for key, value in vars(theirs).items() if not key.startswith("_")}
    assert {key: getattr(ours, key) for key in public} == public


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in LAYERS
        if re.search(r"[123]d$", name) and not re.search("Unpool|Loss|LRN", name)
    ],
)
def test_a_spatial_layer_trains_as_in_torch(name):
    def run(lib):
        layer = build(lib, name).double()
        x = lib.rand(2, 4, *[5] * int(name[-2]), dtype=lib.float64, requires_grad=True)
        y = layer(x)
        y.backward(lib.rand(y.shape, dtype=lib.float64))
        return y, x.grad, [p.grad for p in layer.parameters()], layer.state_dict(), repr(layer)

    assert_close(run)


@pytest.mark.parametrize(
    "name",
    [name for name in LAYERS if "inplace" in inspect.signature(getattr(torch.nn, name)).parameters],
)
@as_in_torch
def test_inplace_is_shown_and_obeyed(lib, name):
    layer, x = (
        build(lib, name, inplace=True),
        lib.ones(2, 2, 2, *[2] * ("3d" in name) * 2, *[2] * ("2d" in name)),
    )
    return repr(layer), layer(x).data_ptr() == x.data_ptr()


@as_in_torch
def test_unusual_settings_are_shown(lib):
    nn = lib.nn
    layers = [
        nn.Embedding(5, 3, -1, 1.0, 1.0, True, True),
        nn.EmbeddingBag(5, 3, 1.0, 1.0, True, "sum", True, None, True, -1),
        nn.ConvTranspose1d(2, 2, 3, 2, 1, 1, 2, False, 2),
        nn.Conv2d(2, 2, 3, padding="same", padding_mode="reflect"),
        nn.Upsample(size=3, mode="linear"),
        nn.ParameterList([lib.ones(2, 3), 3]),
        nn.ParameterDict({"b": lib.ones(2, 3), "a": 3}),
        nn.ModuleDict({"b": nn.ReLU(), "a": None}),
    ]
    return [repr(layer) for layer in layers]


@as_in_torch
def test_containers_edit_like_lists_and_dicts(lib):
    nn = lib.nn
    row = nn.Sequential(nn.ReLU(), nn.Tanh()) * 2 + nn.Sequential(nn.GELU())
    row.insert(1, nn.ELU())
    row *= 2
    popped = row.pop(slice(2, 5))
    listed = nn.ModuleList(row) + nn.ModuleList([nn.SiLU()])
    del listed[::2]
    named = nn.ParameterDict({"b": lib.ones(1), "a": lib.ones(2)}) | nn.ParameterDict(
        {"c": lib.ones(3)}
    )
    taken = named.pop("a"), named.popitem(), named.get("z")
    return repr(row), repr(popped), repr(listed), taken, named.state_dict()


@as_in_torch
def test_a_lazy_layer_takes_its_shapes_from_a_state_dict(lib):
    lib.manual_seed(0)
    lazy, source = lib.nn.LazyLinear(2).double(), lib.nn.Linear(3, 2)
    weight = lazy.weight
    lazy.load_state_dict(source.state_dict())
    lazy(lib.ones(3, dtype=lib.float64))
    return lazy.weight is weight, type(weight).__name__, weight, repr(lazy)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("affine", [True, False])
@as_in_torch
def test_batch_norm_works_in_16_bits(lib, dtype, affine):
    layer = lib.nn.BatchNorm1d(2, momentum=0.5, affine=affine).to(getattr(lib, dtype))
    return layer(counting(lib, 2, 2, dtype=dtype)), layer.state_dict()


@pytest.mark.parametrize("size", [2, 3, 4])
def test_cross_map_norm_follows_torch_where_channel_0_is_zero(size):
    def run(lib):
        x = lib.rand(2, 7, 2, 2, dtype=lib.float64)
        x[:, 0] = 0
        return lib.nn.CrossMapLRN2d(size, alpha=1)(x)

    assert_close(run)


def test_cross_map_norm_keeps_channel_0_to_its_own_windows():
    x = refflow.tensor([3.0, 0, 0, 1]).view(1, 4, 1, 1)
    assert refflow.nn.CrossMapLRN2d(3, alpha=3, beta=1)(x)[0, 3].item() == 1 / (1 + 1)


def test_adaptive_softmax_follows_torch():
    def run(lib):
        layer = build(lib, "AdaptiveLogSoftmaxWithLoss", div_value=2).double()
        x = lib.rand(8, 4, dtype=lib.float64) * 20 - 10
        result = layer(x, lib.arange(8) % 6)
        result.loss.backward()
        grads = [p.grad for p in layer.parameters()]
        return result, grads, layer.log_prob(x), layer.predict(x), layer(x[0], lib.tensor(5))

    assert_close(run)


@as_in_torch
def test_output_size_picks_the_output_padding(lib):
    return lib.nn.ConvTranspose2d(1, 1, 3, 3)(lib.ones(1, 1, 2, 2), output_size=(7, 8)).shape


@pytest.mark.parametrize(
    "code",
    [
        lambda nn, x: nn.Dropout(1.5),
        lambda nn, x: nn.GroupNorm(3, 4),
        lambda nn, x: nn.Embedding(2, 2, padding_idx=2),
        lambda nn, x: nn.ConvTranspose1d(1, 1, 1, padding_mode="reflect"),
        lambda nn, x: nn.ConvTranspose1d(1, 1, 1)(x, output_size=[5]),
        lambda nn, x: nn.InstanceNorm1d(3, affine=True)(x),
        lambda nn, x: nn.FractionalMaxPool2d(2),
        lambda nn, x: nn.AdaptiveLogSoftmaxWithLoss(4, 4, [3, 2]),
        lambda nn, x: nn.Unflatten(0, 2),
        lambda nn, x: nn.ParameterList(x),
        lambda nn, x: nn.LazyLinear(1).weight.shape,
        lambda nn, x: nn.LazyLinear(1).weight.numel(),
        lambda nn, x: nn.Tanh(1),
        lambda nn, x: nn.factory_kwargs({"size": 1}),
    ],
)
def test_a_bad_setting_raises_what_torch_raises(code):
    assert_both_raise(lambda lib: code(lib.nn, lib.ones(1, 2)))


@pytest.mark.parametrize("rank", [1, 2, 3])
@as_in_torch
def test_the_result_of_max_pooling_may_be_overwritten(lib, rank):
    x = counting(lib, 1, 2, *[4] * rank, grad=True)
    y = getattr(lib.nn, f"MaxPool{rank}d")(2)(x)
    y -= 3
    y.relu_().sum().backward()
    return x.grad


@pytest.mark.parametrize(("images", "is_right"), [(1, False), (2, True)])
def test_batch_norm_has_the_gradient_that_pytorch_misses_for_one_image(images, is_right):
    def is_the_sum(lib):
        norm, grad = lib.nn.BatchNorm2d(3).double().eval(), counting(lib, images, 5, 3)[:, 1:]
        norm(counting(lib, images, 3, 2, 2)).view(images, 3, 4).permute(0, 2, 1).backward(grad)
        return norm.bias.grad.equal(grad.sum((0, 1)))

    assert (is_the_sum(refflow), is_the_sum(torch)) == (True, is_right)
