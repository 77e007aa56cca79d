"""Dynamic sizes: a file is right at sizes that no capture had, or else the export is refused."""

import random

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
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_sizes_are_fitted(name):
    refflow.manual_seed(0)
    exported = Exported(FUNCTIONS[name], example(), dynamic_shapes=BOTH)
    for sizes in (1, 1), (2, 5), (11, 2), (6, 6):
        exported.assert_matches(example(*sizes))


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
    ("function", "reason"),
    [
        (lambda x: x / len(x) ** 0.5, r"div\(\) at .*test_dynamic.py:\d+: .*not linear"),
        (lambda x: x * (len(x) // 8 + 2), "not linear"),
        (lambda x: x.sin() if len(x) > 2 else x.cos(), "other ops at batch=3 than at batch=2"),
        (lambda x: x * (2 if len(x) > 2 else 3), "numbers 2.0 at batch=3, and others at batch=2"),
        (lambda x: refflow.stack([row * 2 for row in x]), "other ops"),
        (lambda x: x.view(2, 30), "cannot vary, since at batch=3 it raises"),
        (lambda x: F.pad(x.transpose(0, 2), (1, 1), "reflect"), r"pad\(\).* table"),
    ],
)
def test_what_does_not_follow_the_sizes_is_refused(function, reason):
    with pytest.raises(OnnxExporterError, match=reason):
        export(function, example(), dynamic_shapes=[{0: "batch"}])


def test_a_rank_that_depends_on_the_batch_is_refused():
    with pytest.raises(OnnxExporterError, match="other ranks at batch=3 than at batch=1"):
        export(lambda x: x.squeeze(), example(1), dynamic_shapes=[{0: "batch"}])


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
