"""Whole training scripts: the same losses as on PyTorch, and no memory that creeps up."""

import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import refflow

EXAMPLES = Path(__file__).parents[2] / "examples"


def convolutional(library):
    nn, optim = library.nn, library.optim
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout2d(0.2), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.3), nn.Linear(16, 3))
    optimizer = optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-3)
    return (
        model,
        optimizer,
        optim.lr_scheduler.StepLR(optimizer, 5, 0.5),
        library.randn(24, 2, 6, 6),
    )


def attending(library):
    nn, optim = library.nn, library.optim
    encoder = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(11, 8), encoder, nn.Flatten(), nn.Linear(40, 3))
    optimizer = optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=17)
    return model, optimizer, schedule, library.randint(11, (24, 5))


def recurrent(library):
    nn, optim = library.nn, library.optim

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 5, 2, batch_first=True, dropout=0.25, bidirectional=True)
            self.head = nn.utils.parametrizations.weight_norm(nn.Linear(10, 3))

        def forward(self, x):
            return self.head(self.lstm(x)[0][:, -1])

    model = Model()
    optimizer = optim.RMSprop(model.parameters(), 0.01, eps=1e-4)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 16)
    return model, optimizer, schedule, library.randn(24, 4, 3)


def losses(library, build, workers, resume_from=None):
    """Two epochs, a checkpoint, and two more in new objects. Also returns that checkpoint."""
    seen, checkpoint = [], io.BytesIO()
    for half in ("first", "second"):
        library.manual_seed(7)
        *parts, inputs = model, optimizer, schedule, _ = build(library)
        dataset = library.utils.data.TensorDataset(inputs, library.randint(3, (24,)))
        loader = library.utils.data.DataLoader(dataset, 6, shuffle=True, num_workers=workers)
        if half == "second":
            *states, random = library.load(io.BytesIO(resume_from or checkpoint.getvalue()))
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
            library.set_rng_state(random)
        for x, y in [batch for _ in range(2) for batch in loader]:
            loss = library.nn.functional.cross_entropy(model(x), y, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            library.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            seen.append(loss.item())
        if half == "first":
            states = [part.state_dict() for part in parts]
            library.save([*states, library.get_rng_state()], checkpoint)
    return seen, checkpoint.getvalue()


@pytest.mark.parametrize("backend", ["reference", "fast"])
@pytest.mark.parametrize(("build", "workers"), [(convolutional, 2), (attending, 0), (recurrent, 0)])
def test_a_seeded_script_prints_the_losses_that_it_does_on_torch(build, workers, backend):
    """Another shuffle, mask or initial weight changes the first digit; rounding, the sixth."""
    with refflow.set_backend(backend):
        found, ours = losses(refflow, build, workers)
        expected, theirs = losses(torch, build, workers)
        crossed = losses(refflow, build, 0, theirs)[0], losses(torch, build, 0, ours)[0]
    assert len(set(expected)) == 16
    for each in (found, *crossed):
        np.testing.assert_allclose(each, expected, rtol=1e-4)


LONG_RUN = """
import gc, mmap, refflow
from refflow import nn, optim

layers = nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(inplace=True), nn.Dropout()
model = nn.Sequential(*layers, nn.LayerNorm(64), nn.Linear(64, 4))
optimizer = optim.AdamW(model.parameters())
schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 2200)
x, y = refflow.randn(32, 32), refflow.randint(4, (32,))
gc.disable()
for step in range(2201):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    if step in (200, 2200):
        _, resident, of_files, *_ = map(int, open("/proc/self/statm").read().split())
        print((resident - of_files) * mmap.PAGESIZE, len(gc.get_objects()))
"""


def printed_by(*arguments):
    run = [sys.executable, *arguments]
    return subprocess.run(run, capture_output=True, text=True, check=True).stdout


def test_memory_is_flat_over_2000_steps_without_the_garbage_collector():
    """In a process of its own, whose heap no earlier test has left holes in."""
    marks = printed_by("-c", LONG_RUN).split()
    bytes_before, objects_before, bytes_after, objects_after = map(int, marks)
    assert objects_after - objects_before < 200  # a leak is at least one in each step
    assert bytes_after - bytes_before < 2000 * 1024  # an eighth of one activation in each


@pytest.mark.parametrize(
    "command", ["digits.py --epochs 2", "char_gpt.py --steps 5", "char_lstm.py --steps 5"]
)
def test_an_example_learns(command):
    script, *options = command.split()
    printed = printed_by(EXAMPLES / script, *options)
    first, last = map(float, re.findall(r"  loss (\S+)", printed))
    assert last < first
