"""Dynamic sizes: a file is right at any size that it accepts, or else the export is refused."""

import math
import random
from math import sqrt

import numpy as np
import pytest
from exported import Exported

import refflow
from refflow import nn
from refflow.nn import functional as F
from refflow.onnx import OnnxExporterError, export

BOTH = [{0: "batch", 1: "length"}]


def example(batch=2, length=5):
    return refflow.randn(batch, length, 6)


def written(x):
    y = refflow.zeros(len(x), x.shape[1] + 2, 6)
    y[:, 1:-1] = x
    y[:, 0] = x[:, -1]
    y[..., ::2] *= 2
    y.transpose(0, 2)[1].add_(1)
    y[y < -1] = -1
    y[y[..., 0] > 1] = 0
    return y


def causal(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def masked(x):
    return (x @ x.mT).masked_fill(~refflow.ones(x.shape[1], x.shape[1]).tril().bool(), -1e4)


FUNCTIONS = {
    "two sizes merged": lambda x: x.flatten(0, 1).relu().view(len(x), -1, 2, 3),
    "sizes swapped": lambda x: x.reshape(x.shape[1], len(x), 6),
    "the last element": lambda x: x[-1, -1],
    "a count as a number": lambda x: x.sum(1) / x.shape[1] + len(x) * x.shape[1] / 4,
    "a size as an output": lambda x: refflow.tensor(x.shape),
    "a range": lambda x: x * refflow.arange(x.shape[1])[:, None],
    "the strides of a static tensor": lambda x: x * refflow.ones(2, 3).stride(0),
    "more differences than the example has": lambda x: x.diff(6, 1),
    "a cross product along a given dim": lambda x: x[..., :3].cross(x[..., 3:], dim=2),
    "a kernel of a dynamic size": lambda x: F.conv1d(x.mT, x.mT, padding=2),
    "a variance": lambda x: x.var((1, 2)),
    "a doubled size": lambda x: x.repeat(2, 1, 1).repeat_interleave(2, 1),
    "joined": lambda x: refflow.cat([x, x.new_ones(len(x), 1, 6), x.flip(1)], 1),
    "sorted": lambda x: x.sort(1).values,
    "pooled": lambda x: F.avg_pool1d(x.mT, 3, 1, 1),
    "padded": lambda x: F.pad(x, (1, 0, 2, 3), value=1.5),
    "windows": lambda x: x.unfold(2, 3, 2) * 2,
    "a diagonal": lambda x: (x @ x.mT).diagonal(0, 1, 2),
    "rows picked": lambda x: x[refflow.arange(len(x)), x[..., 0].argmax(1)],
    "normalised": lambda x: F.group_norm(x.mT, 2) + F.instance_norm(x).mT,
    "written through views": written,
    "causal attention": causal,
    "a triangular mask": masked,
    "the last frames": lambda x: (x[:, -32:], x[:, :32], x[:, 3:-3:2], x[:, 40:]),
    "halves": lambda x: (x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :], x[:, x.shape[1] // 3]),
    "a bound of either sign": lambda x: x[:, x.shape[1] - 8 :],
    "a root": lambda x: x / len(x) ** 0.5 + math.sqrt(x.size(1)) - sqrt(x.numel()),
    "a logarithm": lambda x: x * math.log(len(x) + 1) * 2 ** math.ceil(math.log2(x.shape[1])),
    "rounding": lambda x: x[:, : int(x.shape[1] * 0.7) + 1] * round(len(x) / 4) * float(len(x)),
    "integer arithmetic": lambda x: x * (len(x) // 8 + 2) + (3 - x.shape[1]) // 2 + len(x) % 3,
    "bits": lambda x: x * (x.shape[1] - 1).bit_length() + (x.shape[1] + 7 & ~7) + (~len(x) & 3),
    "a whole quotient": lambda x: x * (x.shape[1] / 8).is_integer(),
    "a periodic window": lambda x: refflow.hann_window(x.shape[1]),
    "a symmetric window": lambda x: refflow.blackman_window(x.shape[1], periodic=False) + 1,
    "a triangular window": lambda x: refflow.bartlett_window(x.shape[1]),
    "a sampling grid": lambda x: F.affine_grid(x[:, 0].view(-1, 2, 3), (len(x), *x.shape), True),
    "a reflected sample": lambda x: F.grid_sample(
        x[:, None], x[:, None, :, :2], padding_mode="reflection", align_corners=True
    ),
    "pooled globally": lambda x: F.avg_pool2d(x, x.shape[1:]) + F.max_pool1d(x.mT, x.size(1)),
    "pooled across one dim": lambda x: F.max_pool2d(x, kernel_size=(x.size(1), 2)),
    "tiled": lambda x: x[0, 0].tile(len(x), x.shape[1]),
    "min and max": lambda x: x[:, : min(x.shape[1], 16)] / max(len(x), 4),
    "a product by NumPy": lambda x: x.view(len(x), np.prod(x.shape[1:])),
    "in place by a size": lambda x: x.clone().mul_(len(x)).__iadd__(x.shape[1]),
    "filled with a size": lambda x: refflow.full((len(x),), x.shape[1]),
    "a comparison as a number": lambda x: x * (x.shape[1] > 8),
    "padded to a multiple": lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 8)).view(len(x), -1, 48),
    "padded or cropped": lambda x: F.pad(x, (0, 0, 0, 16 - x.shape[1])),
    "padded by joining": lambda x: refflow.cat([x, x.new_zeros(len(x), -x.shape[1] % 5, 6)], 1),
    "replicated": lambda x: F.pad(x.mT, (2, 3), "replicate"),
    "rolled": lambda x: x.roll(3, 1),
    "shifted": lambda x: x[:, 1:] - x[:, :-1],
    "a range with steps": lambda x: refflow.arange(1, x.shape[1] + 1, 3) * refflow.arange(0.5, 1),
    "evenly spaced": lambda x: refflow.linspace(-1, 1, x.shape[1]),
    "an identity matrix": lambda x: refflow.eye(len(x)) @ x[:, 0],
    "max pooled in ceil mode": lambda x: F.max_pool1d(x.mT, 3, 2, 1, ceil_mode=True),
    "max pooled with gaps": lambda x: F.max_pool1d(x.mT, 2, 3, 1, 1, True, return_indices=True),
    "averaged in ceil mode": lambda x: F.avg_pool1d(x.mT, 3, 2, 1, True, count_include_pad=False),
    "pooled adaptively": lambda x: (F.adaptive_avg_pool1d(x.mT, 4), F.adaptive_max_pool1d(x.mT, 3)),
    "the largest few": lambda x: x.topk(min(3, x.shape[1]), 1).values,
    "stacked": lambda x: refflow.stack([x, x * 2], 1).transpose(1, 2).flatten(1, 2),
    "by einsum": lambda x: refflow.einsum("bic,bjc->bij", x, x),
}


@pytest.mark.filterwarnings("error:export")
@pytest.mark.parametrize("sizes", [(2, 5), (1, 6), (8, 40)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_sizes_are_followed(name, sizes):
    refflow.manual_seed(0)
    exported = Exported(FUNCTIONS[name], example(*sizes), dynamic_shapes=BOTH)
    for other in (1, 1), (2, 5), (11, 2), (6, 6), (3, 16), (17, 33), (1, 200):
        exported.assert_matches(example(*other))


def rearranged(x, choose):
    """One random view, copy or write. Dim 0 stays the batch."""
    a, b = (choose.randrange(1, x.ndim) for _ in range(2))
    part = (slice(None),) * a + (slice(choose.randrange(x.shape[a]), None, choose.choice([1, 2])),)
    return choose.choice(
        [
            lambda: x.transpose(a, b),
            lambda: x[part],
            lambda: x.unsqueeze(a),
            lambda: x.select(a, -1) if x.ndim > 2 else x,
            lambda: x.flatten(min(a, b), max(a, b)),
            lambda: x.unflatten(a, (2, -1)) if x.shape[a] % 2 == 0 else x,
            lambda: x.unsqueeze(a).expand(*x.shape[:a], 2, *x.shape[a:]) * 1,
            lambda: x.transpose(0, a).contiguous().transpose(0, a),
            lambda: x.diagonal(0, a, b) if a != b else x,
            lambda: (x[part].mul_(2), x)[1],
            lambda: (x[part].fill_(3), x)[1],
            lambda: x + 1,
        ]
    )()


@pytest.mark.parametrize("seed", range(100))
def test_random_views_and_writes_match_at_any_batch_size(seed):
    def program(x):
        choose, seen = random.Random(seed), [x.clone()]
        for _ in range(8):
            seen.append(rearranged(seen[-1], choose))
        return seen

    exported = Exported(program, refflow.randn(2, 4, 3, 6), dynamic_shapes=[{0: "batch"}])
    for batch in (2, 6):  # at 1, `flatten` may be a view where it is otherwise a copy
        exported.assert_matches(refflow.randn(batch, 4, 3, 6))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: refflow.stack([row * 2 for row in x]),
        lambda x: sum(x[at] for at in range(len(x))),
        lambda x: x.view(2, 30),
        lambda x: x if x.shape[0] == 2 else -x,
        lambda x: x * {2: 1, 3: 5}[x.shape[0]],
        lambda x: x * np.log(np.arange(1, x.shape[0] + 1)).sum(),
        lambda x: x.as_strided((2, 2), x.stride()[1:]),
        lambda x: x * x.transpose(0, 2).contiguous()[..., 0].stride(0),
        lambda x: x + x[-1].storage_offset(),
        lambda x: x * refflow.arange(9)[x.shape[0]].item(),
    ],
)
def test_code_that_needs_the_size_as_a_number_is_refused_with_its_line(function):
    line = f"test_dynamic.py:{function.__code__.co_firstlineno}:"
    with pytest.raises(OnnxExporterError, match=line):
        export(function, example(), dynamic_shapes=[{0: "batch"}])


@pytest.mark.parametrize(
    ("function", "condition", "accepted", "refused"),
    [
        (lambda x: x.sin() if x.shape[1] > 100 else x.cos(), "length <= 100", [1, 100], [101]),
        (lambda x: x * (2 if x.size(1) >= 4 else 3), "4 <= length", [4, 300], [3]),
        (lambda x: x if x.shape[1] % 2 else -x, "!= ", [1, 99], [4]),
        (lambda x: x[:, :, :1].squeeze(), "2 <= length", [2, 9], [1]),
        (lambda x: x.split(4, 1), "length <= 8", [5, 8], [4, 9]),
    ],
)
def test_a_branch_on_a_size_is_stated_and_enforced(function, condition, accepted, refused):
    with pytest.warns(UserWarning, match=r"refuse inputs unless .*test_dynamic.py:\d+"):
        exported = Exported(function, example(), dynamic_shapes=[{1: "length"}])
    assert condition in exported.proto.metadata_props[0].value
    for length in accepted:
        exported.assert_matches(example(2, length))
    for length in refused:
        with pytest.raises(Exception, match="the inputs must satisfy"):
            exported(example(2, length))


def test_a_rank_that_depends_on_a_batch_of_one_is_refused():
    with pytest.raises(OnnxExporterError, match="batch is exactly 1"):
        export(lambda x: x.squeeze(), example(1), dynamic_shapes=[{0: "batch"}])


@pytest.mark.parametrize("start", [(8, 8), (3, 2)])
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "bilinear"},
        {"mode": "bilinear", "align_corners": True},
        {"mode": "bilinear", "antialias": True},
        {"mode": "bicubic"},
        {"mode": "area"},
    ],
    ids=str,
)
def test_an_image_is_resized_to_any_size(options, start):
    def resize(x):
        coarse = F.max_pool2d(x, 2)
        return (
            F.interpolate(coarse, size=x.shape[2:], **options),
            F.interpolate(x, size=(5, 7), **options),
            *(F.interpolate(x, scale_factor=factor, **options) for factor in (2, 0.6, 1.1)),
        )

    dims = [{2: "height", 3: "width"}]
    exported = Exported(resize, refflow.randn(1, 2, *start), dynamic_shapes=dims)
    for size in (2, 2), (12, 6), (5, 7), (9, 31), (101, 70):
        exported.assert_matches(refflow.randn(1, 2, *size))


@pytest.mark.parametrize("mode", ["reflect", "circular"])
def test_padding_that_needs_a_least_size_requires_it(mode):
    exported = Exported(lambda x: F.pad(x.mT, (3, 2), mode), example(), dynamic_shapes=BOTH)
    for sizes in (1, 4), (3, 50):
        exported.assert_matches(example(*sizes))
    with pytest.raises(Exception, match=r"must satisfy|out of data bounds"):
        exported(example(1, 2))


class Encoder(nn.Module):
    def __init__(self, kind, is_sorted):
        super().__init__()
        self.layers = kind(6, 3, 2, batch_first=True, bidirectional=True)
        self.is_sorted = is_sorted

    def forward(self, x, lengths):
        rnn = nn.utils.rnn
        packed, state = self.layers(rnn.pack_padded_sequence(x, lengths, True, self.is_sorted))
        whole = rnn.pad_packed_sequence(packed, True, -1.0, total_length=x.size(1))[0]
        return rnn.pad_packed_sequence(packed), whole + x[..., :1], state, packed.data.sum(0)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_packed_sequences_take_their_lengths_from_an_input(kind, is_sorted):
    inputs, dims = (example(), refflow.tensor([4, 3])), [*BOTH, {0: "batch"}]
    exported = Exported(Encoder(kind, is_sorted), inputs, dynamic_shapes=dims)
    for length, lengths in (1, [1]), (9, [2, 7, 7, 1]), (30, [30, 4, 11]):
        lengths = sorted(lengths, reverse=True) if is_sorted else lengths
        exported.assert_matches(example(len(lengths), length), refflow.tensor(lengths))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_takes_a_batch_that_has_become_empty(kind):
    layer = kind(6, 4, batch_first=True)
    exported = Exported(lambda x: layer(x[1:]), example(3), dynamic_shapes=BOTH)
    for batch in 1, 4:
        exported.assert_matches(example(batch, 7))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_a_channels_last_image_is_resized_from_the_same_pixels(mode):
    def resized(x):
        return F.interpolate(x.permute(0, 3, 1, 2), (2, 147), mode=mode)

    exported = Exported(resized, refflow.randn(1, 2, 5, 4), dynamic_shapes=[{2: "width"}])
    for width in range(2, 150):
        exported.assert_matches(refflow.randn(1, 2, width, 4))


class Caching(nn.Module):
    table, length = None, 0

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length, self.table = x.shape[1], refflow.arange(int(x.shape[1])).sin()
        return x * self.table[: x.shape[1], None]


def test_no_symbol_or_shadowed_name_outlives_the_export():
    model, kept = Caching(), []
    exported = Exported(lambda x: kept.append((x, len(x))) or x, example(), dynamic_shapes=BOTH)
    x, batch = kept[-1]
    assert type(x.shape[0]) is type(batch + 1) is int and "len" not in globals()
    exported = Exported(model, example(), dynamic_shapes=BOTH)
    assert model.table is None
    exported.assert_matches(example(3, 50))


def test_hooks_that_a_model_installs_once_are_not_doubled():
    class Hooking(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.is_hooked = nn.Identity(), False

        def forward(self, x):
            if not self.is_hooked:
                self.is_hooked = self.inner.register_forward_hook(lambda _, __, y: y * 2)
            return self.inner(x) * len(x)

    model, x = Hooking(), example(3)
    Exported(model, example(), dynamic_shapes=BOTH).assert_matches(x)
    assert model(x).equal(x * 6)


def test_rolling_and_pooling_state_only_the_ranges_that_they_need():
    function = lambda x: F.max_pool2d(x, 4).roll((1, -2), (2, 3))  # noqa: E731
    exported = Exported(function, refflow.randn(1, 1, 8, 8), dynamic_shapes=[{2: "h", 3: "w"}])
    assert set(exported.proto.metadata_props[0].value.split(" and ")) == {"4 <= h", "4 <= w"}
    exported.assert_matches(refflow.randn(1, 1, 4, 29))


def test_axes_without_names_may_have_to_be_equal():
    options = {"dynamic_axes": {"x": [0], "y": [0]}}
    exported = Exported(lambda x, y: (x + y).flatten(), (example(), example()), **options)
    exported.assert_matches(example(7), example(7))


def test_a_size_may_have_to_be_a_multiple():
    model = nn.Sequential(nn.PixelUnshuffle(4), nn.Conv2d(16, 2, 1))
    dims = [{2: "height", 3: "width"}]
    exported = Exported(model, refflow.randn(1, 1, 8, 12), dynamic_shapes=dims)
    exported.assert_matches(refflow.randn(1, 1, 20, 4))


def test_the_file_says_which_sizes_are_dynamic():
    graph = export(
        lambda x: (x.sum(1), x.flatten(), x),
        example(),
        output_names=["sums", "flat", "same"],
        dynamic_axes={"x": {0: "batch"}, "same": {0: "rows"}},
    ).model_proto.graph
    shapes = {
        each.name: [dim.dim_param or dim.dim_value for dim in each.type.tensor_type.shape.dim]
        for each in (*graph.input, *graph.output)
    }
    assert shapes == {
        "x": ["batch", 5, 6],
        "sums": ["batch", 6],
        "flat": ["flat_dim0"],
        "same": ["rows", 5, 6],
    }


@pytest.mark.parametrize(
    "function",
    [lambda x: x.softmax(x.shape[1] % 3), lambda x: x.round(decimals=x.shape[1] % 3)],
)
def test_a_size_that_chooses_a_dim_or_a_precision_is_refused(function):
    with pytest.raises(OnnxExporterError, match="as a plain number"):
        export(function, example(), dynamic_shapes=BOTH)
