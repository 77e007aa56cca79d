"""Whole models are exported from one example, and match ONNX Runtime at other batch sizes."""

import runpy
from pathlib import Path

import pytest
from exported import Exported

import refflow
from refflow import nn
from refflow.nn import functional as F

resnet50 = runpy.run_path(Path(__file__).parents[2] / "examples" / "resnet.py")["resnet50"]


def normed(inputs, outputs, size, stride=1, groups=1, activation=nn.ReLU6):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation(inplace=True))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        wide = 6 * inputs
        self.branch = nn.Sequential(
            normed(inputs, wide, 1),
            normed(wide, wide, 3, stride, groups=wide),
            normed(wide, outputs, 1, activation=nn.Identity),
        )

    def forward(self, x):
        y = self.branch(x)
        return x + y if x.shape == y.shape else y


def mobilenet():
    layers = [normed(3, 32, 3, 2), normed(32, 32, 3, groups=32)]
    layers, width = [*layers, normed(32, 16, 1, activation=nn.Identity)], 16
    stages = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for outputs, depth, stride in stages:
        for at in range(depth):
            layers.append(InvertedResidual(width, outputs, 1 if at else stride))
            width = outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, normed(width, 1280, 1), *head)


def twice(inputs, outputs):
    return nn.Sequential(*(normed(n, outputs, 3, activation=nn.ReLU) for n in (inputs, outputs)))


class UNet(nn.Module):
    """Each of its three levels grows back in another way."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([twice(3, 8), twice(8, 16), twice(16, 32)])
        self.bottom = twice(32, 32)
        self.grow = nn.ModuleList(
            [
                nn.ConvTranspose2d(32, 32, 2, stride=2),
                nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
                nn.Upsample(scale_factor=2),
            ]
        )
        self.up = nn.ModuleList([twice(64, 16), twice(32, 8), twice(16, 8)])
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(refflow.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class ViT(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, stride=16)
        self.token = nn.Parameter(refflow.randn(1, 1, width))
        self.positions = nn.Parameter(refflow.randn(1, 17, width))
        layer = nn.TransformerEncoderLayer(
            width, 3, 4 * width, activation="gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width))
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = refflow.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
        return self.head(self.encoder(x)[:, 0])


class BertLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        )
        self.first, self.second = nn.LayerNorm(width, 1e-12), nn.LayerNorm(width, 1e-12)

    def forward(self, x, bias):
        q, k, v = (
            each(x).view(*x.shape[:2], self.heads, -1).transpose(1, 2)
            for each in (self.query, self.key, self.value)
        )
        weights = (q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5 + bias).softmax(-1)
        x = self.first(x + self.mix((weights @ v).transpose(1, 2).reshape(x.shape)))
        return self.second(x + self.feed(x))


class Bert(nn.Module):
    def __init__(self, width=32, longest=24):
        super().__init__()
        self.words, self.types = nn.Embedding(100, width, padding_idx=0), nn.Embedding(2, width)
        self.positions = nn.Embedding(longest, width)
        self.register_buffer("places", refflow.arange(longest).expand(1, -1))
        self.norm, self.pool = nn.LayerNorm(width), nn.Linear(width, width)
        self.layers = nn.ModuleList(BertLayer(width, 4) for _ in range(2))

    def forward(self, ids, mask):
        x = self.words(ids) + self.types(refflow.zeros_like(ids))
        x = self.norm(x + self.positions(self.places[:, : ids.shape[1]]))
        bias = (1.0 - mask[:, None, None, :].float()) * refflow.finfo(x.dtype).min
        for layer in self.layers:
            x = layer(x, bias)
        return x, self.pool(x[:, 0]).tanh()


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(100, 12), nn.Linear(40, 5)
        self.lstm = nn.LSTM(12, 20, 2, batch_first=True, dropout=0.1, bidirectional=True)

    def forward(self, ids):
        y, state = self.lstm(self.words(ids))
        return self.head(y[:, -1]), state


def images(batch, height=64, width=64):
    return (refflow.randn(batch, 3, height, width),)


def words(batch, length=10):
    return (refflow.randint(100, (batch, length)),)


def sentences(batch, length=10):
    lengths = refflow.randint(1, length + 1, (batch, 1))
    return *words(batch, length), (refflow.arange(length) < lengths).long()


def built(make, inputs):
    """Batch norms get a batch's statistics, or else the result would hardly depend on the input."""
    refflow.manual_seed(0)
    model = make()
    with refflow.no_grad():
        for each in model.modules():
            if isinstance(each, nn.BatchNorm2d):
                each.momentum = 1.0
                each.weight.uniform_(0.25, 0.75), each.bias.uniform_(0, 0.5)
        model(*inputs(4))
    return model.eval()


CONVOLUTIONAL = "Conv BatchNormalization "
TRANSFORMER = "MatMul Gemm Add Mul Softmax LayerNormalization Gelu Reshape Transpose Slice "
SIZES = "Shape Gather Concat Expand "


@pytest.mark.parametrize(
    ("make", "inputs", "operators"),
    [
        (resnet50, images, CONVOLUTIONAL + "Relu MaxPool Add GlobalAveragePool Reshape Gemm"),
        (mobilenet, images, CONVOLUTIONAL + "Clip Add GlobalAveragePool Reshape Gemm"),
        (UNet, images, CONVOLUTIONAL + "Relu MaxPool ConvTranspose Add Resize Concat"),
        (ViT, images, TRANSFORMER + SIZES + "Conv"),
        (Bert, sentences, TRANSFORMER + SIZES + "Cast Sub Div Tanh"),
        (Lstm, words, SIZES + "LSTM Gemm Reshape Transpose Slice"),
    ],
    ids=["ResNet-50", "MobileNet", "UNet", "ViT", "BERT", "LSTM"],
)
def test_a_model_matches_at_two_batch_sizes_in_ordinary_operators(make, inputs, operators):
    example = inputs(1)
    exported = Exported(built(make, inputs), example, dynamic_shapes=[{0: "batch"}] * len(example))
    for batch in (1, 6):
        exported.assert_matches(*inputs(batch))
    assert set(exported.operators) <= set(operators.split())


@pytest.mark.parametrize(("make", "inputs"), [(Bert, sentences), (Lstm, words)])
@pytest.mark.parametrize("length", [10, 24], ids=["short", "the longest"])
def test_the_length_of_a_sequence_can_be_dynamic_too(make, inputs, length):
    example = inputs(2, length)
    dims = [{0: "batch", 1: "length"}] * len(example)
    exported = Exported(built(make, inputs), example, dynamic_shapes=dims)
    for sizes in (1, 1), (5, 24), (2, 7):
        exported.assert_matches(*inputs(*sizes))


def test_the_size_of_an_image_can_be_dynamic_too():
    dims = [{0: "batch", 2: "height", 3: "width"}]
    exported = Exported(built(UNet, images), images(1, 32, 32), dynamic_shapes=dims)
    exported.assert_matches(*images(2, 16, 56))


@pytest.mark.parametrize("opset", [13, 17, 23])
@pytest.mark.parametrize(("make", "inputs"), [(UNet, images), (ViT, images), (Lstm, words)])
def test_other_opsets_give_the_same_results(make, inputs, opset):
    options = {"opset_version": opset, "dynamic_shapes": [{0: "batch"}]}
    exported = Exported(built(make, inputs), inputs(2), **options)
    assert exported.proto.opset_import[0].version == opset
    exported.assert_matches(*inputs(5))
