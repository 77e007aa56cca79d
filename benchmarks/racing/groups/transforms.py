"""Function transforms: per-sample gradients, Jacobians and Hessians."""

from typing import Any

from racing.framework import torch
from racing.kit import Kit
from racing.workload import Group, Trial

group = Group("transforms")
nn = torch.nn


def mlp(kit: Kit, inputs: int, width: int, outputs: int) -> Any:
    layers = nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return kit.load(nn.Sequential(*layers, nn.Linear(width, outputs))).requires_grad_(False)


def per_sample_gradients(kit: Kit, model: Any, samples: Any) -> Trial:
    parameters = {name: x.detach() for name, x in model.named_parameters()}
    labels = kit.integers(10, len(samples))

    def loss(parameters: Any, sample: Any, label: Any) -> Any:
        logits = torch.func.functional_call(model, parameters, sample[None])
        return nn.functional.cross_entropy(logits, label[None])

    gradients = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
    return Trial(lambda: tuple(gradients(parameters, samples, labels).values()))


@group.add("per_sample_mlp", tolerance=1e-4, quick=True)
def per_sample_mlp(kit: Kit) -> Trial:
    return per_sample_gradients(kit, mlp(kit, 784, 128, 10), kit.normal(64, 784))


@group.add("per_sample_cnn", tolerance=1e-4)
def per_sample_cnn(kit: Kit) -> Trial:
    first = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    model = kit.load(nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32 * 7 * 7, 10)))
    return per_sample_gradients(kit, model, kit.normal(64, 1, 28, 28))


@group.add("jacobian_mlp", tolerance=1e-4)
def jacobian(kit: Kit) -> Trial:
    rows, x = torch.func.jacrev(mlp(kit, 128, 256, 128)), kit.normal(128)
    return Trial(lambda: rows(x))


@group.add("hessian_mlp", tolerance=1e-4)
def hessian(kit: Kit) -> Trial:
    model, x = mlp(kit, 64, 256, 1), kit.normal(64)
    second = torch.func.hessian(lambda x: model(x).sum())
    return Trial(lambda: second(x))
