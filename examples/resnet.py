"""ResNet-50, with the names that `microsoft/resnet-50` gives its weights."""

from __future__ import annotations

from refflow import Tensor, nn


def named(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(modules)


def conv_norm(
    inputs: int, outputs: int, size: int, stride: int = 1, relu: bool = True
) -> nn.Module:
    return named(
        convolution=nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False),
        normalization=nn.BatchNorm2d(outputs),
        activation=nn.ReLU(inplace=True) if relu else nn.Identity(),
    )


class Bottleneck(nn.Module):
    """Narrows to a quarter of the channels for its 3x3 convolution, and adds its input back."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        narrow = outputs // 4
        self.layer = nn.Sequential(
            conv_norm(inputs, narrow, 1),
            conv_norm(narrow, narrow, 3, stride),
            conv_norm(narrow, outputs, 1, relu=False),
        )
        is_same = inputs == outputs and stride == 1
        self.shortcut = (
            nn.Identity() if is_same else conv_norm(inputs, outputs, 1, stride, relu=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layer(x)
        y += self.shortcut(x)
        return y.relu_()


def stage(inputs: int, outputs: int, depth: int, stride: int) -> nn.Module:
    rest = [Bottleneck(outputs, outputs, 1) for _ in range(depth - 1)]
    return named(layers=nn.Sequential(Bottleneck(inputs, outputs, stride), *rest))


def resnet50() -> nn.Module:
    stages = nn.Sequential(
        stage(64, 256, depth=3, stride=1),
        stage(256, 512, depth=4, stride=2),
        stage(512, 1024, depth=6, stride=2),
        stage(1024, 2048, depth=3, stride=2),
    )
    body = named(
        embedder=named(embedder=conv_norm(3, 64, 7, stride=2), pooler=nn.MaxPool2d(3, 2, 1)),
        encoder=named(stages=stages),
        pooler=nn.AdaptiveAvgPool2d(1),
    )
    return named(resnet=body, classifier=nn.Sequential(nn.Flatten(), nn.Linear(2048, 1000)))
