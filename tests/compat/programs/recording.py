"""What the programs in this folder share. They are plain PyTorch, and run on either library.

`PROGRAM FILE [CASE ...]` pickles, for each case, what it returns or else its traceback.
"""

import contextlib
import importlib.util
import pickle
import random
import sys
import traceback
from itertools import pairwise

import cuda_stubs
import numpy as np
import torch

if "refflow" not in torch.__version__:
    cuda_stubs.load()

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def normal(*shape):
    return torch.tensor(np.random.default_rng(0).standard_normal(shape, np.float32))


def tokens(*shape):
    return torch.tensor(np.random.default_rng(0).integers(3, 50, shape))


def cat():
    from PIL import Image
    from skimage.data import chelsea

    return Image.fromarray(chelsea())


def mlp(*sizes):
    layers = [
        layer for pair in pairwise(sizes) for layer in (torch.nn.Linear(*pair), torch.nn.Tanh())
    ]
    return torch.nn.Sequential(*layers[:-1])


def loader():
    data = torch.utils.data
    return data.DataLoader(data.TensorDataset(normal(32, 4), torch.arange(32) % 3), 8, shuffle=True)


def descend(parameters, loss, steps=3, lr=0.05):
    """Takes some steps of gradient descent on `loss()`, and returns the losses."""
    optimizer, losses = torch.optim.SGD(parameters, lr), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss())
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses)


def gradients(model):
    """As one vector, since some are zero but for rounding. Large ones are sampled."""
    found = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return torch.cat([each[:: 1 + len(each) // 4096] for each in found])


def with_gradients(model, *outputs):
    sum((y * normal(*y.shape)).sum() for y in outputs).backward()
    return {"outputs": outputs, "gradients": gradients(model)}


@contextlib.contextmanager
def in_float64():
    """For the gradients of large networks with ReLUs.

    In float32 some input of a ReLU is within rounding of 0, and may fall on either side. That puts
    PyTorch's own gradients of MobileNetV2 1% away from those that it gives in float64.
    """
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def plain(value):
    if isinstance(value, torch.Tensor):
        return np.array(value.detach().numpy())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple | list) else value


def main():
    path, *names = sys.argv[1:]
    results = {"library": importlib.util.find_spec("torch").origin}
    for name in names or CASES:
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        try:
            results[name] = plain(CASES[name]())
        except Exception:
            results[name] = RuntimeError(traceback.format_exc())
    with open(path, "wb") as file:
        pickle.dump(results, file)
