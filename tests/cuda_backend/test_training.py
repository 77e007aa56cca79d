"""Narrow versions of well-known models train on the GPU as they do on the reference."""

import numpy as np
import pytest

import refflow
from refflow import nn
from refflow.nn import functional as F
from refflow.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.usefixtures("gpu")

CLASSES, BATCH, STEPS, SIDE, LENGTH, WIDTH = 5, 4, 3, 8, 6, 16


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def convolved(inputs, outputs, kernel=3, **options):
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def classifier(channels):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(channels, CLASSES)


def resnet():
    block = Residual(convolved(8, 8), nn.ReLU(inplace=True), convolved(8, 8))
    stem = convolved(3, 8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, block, nn.ReLU(), convolved(8, 8, stride=2), *classifier(8))


def mobilenet():
    depthwise = convolved(16, 16, groups=16), nn.Hardswish()
    block = Residual(convolved(8, 16, 1), nn.ReLU6(), *depthwise, convolved(16, 8, 1))
    return nn.Sequential(convolved(3, 8, stride=2), nn.ReLU6(), block, *classifier(8))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(convolved(3, 4), nn.ReLU())
        self.below = nn.Sequential(nn.MaxPool2d(2), convolved(4, 8), nn.ReLU(), nn.Dropout2d(0.2))
        self.up = nn.ConvTranspose2d(8, 4, 2, stride=2)
        self.last = nn.Conv2d(16, CLASSES, 1)

    def forward(self, x):
        skip = self.first(x)
        low = self.below(skip)
        stretched = F.interpolate(low, scale_factor=2, mode="bilinear")
        return self.last(refflow.cat([skip, self.up(low), stretched], 1))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(CLASSES, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.projections = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, False))
        hidden = nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        self.mix = Residual(nn.LayerNorm(WIDTH), *hidden, nn.Dropout(0.1))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places(refflow.arange(LENGTH, device=tokens.device))
        q, k, v = self.projections(x).view(BATCH, LENGTH, 3, 2, -1).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(self.mix(x + seen.transpose(1, 2).flatten(2))).transpose(1, 2)


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layers = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=0.2)

    def forward(self, tokens):
        return self.head(self.layers(self.tokens(tokens))[0]).transpose(1, 2)


def images(*target):
    samples = BATCH * STEPS
    return refflow.randn(samples, 3, SIDE, SIDE), refflow.randint(CLASSES, (samples, *target))


def texts():
    tokens = refflow.randint(CLASSES, (BATCH * STEPS, LENGTH + 1))
    return tokens[:, :-1], tokens[:, 1:]


def sgd(parameters):
    return refflow.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=1e-4)


def adamw(parameters):
    return refflow.optim.AdamW(parameters, 0.01)


MODELS = {
    "ResNet": (resnet, images, sgd),
    "MobileNet": (mobilenet, images, sgd),
    "UNet": (UNet, lambda: images(SIDE, SIDE), sgd),
    "GPT": (Gpt, texts, adamw),
    "LSTM": (Lstm, texts, adamw),
}


def training(make_model, make_data, make_optimizer, device="cpu", workers=2):
    """Yields the loss after each step, as a tensor that nobody has waited for."""
    refflow.manual_seed(0)
    loader = DataLoader(TensorDataset(*make_data()), BATCH, shuffle=True, num_workers=workers)
    model = make_model().to(device)
    optimizer = make_optimizer(model.parameters())
    for x, target in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.to(device)), target.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.detach()


@pytest.mark.parametrize("recipe", MODELS.values(), ids=MODELS)
def test_losses_are_the_references_with_the_exact_stream(recipe):
    with refflow.set_backend("reference"):
        expected = [loss.item() for loss in training(*recipe)]
    with refflow.set_backend("cuda", exact_rng=True):
        found = [loss.item() for loss in training(*recipe)]
    assert len(found) == STEPS
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.usefixtures("caching")
@pytest.mark.parametrize("recipe", MODELS.values(), ids=MODELS)
def test_a_step_never_waits_for_the_gpu(recipe, device, driver_calls):
    steps = training(*recipe, device=device, workers=0)
    next(steps)  # the first may check a library against our kernels
    driver_calls.clear()
    *_, loss = steps
    waits = ("Synchronize", "DtoH", "cuMemFree")
    assert [name for name in driver_calls if any(word in name for word in waits)] == []
    assert 0 < loss.item() < 10
    assert any("Synchronize" in name for name in driver_calls)
