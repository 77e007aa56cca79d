"""Full-size steps. Each builder takes a dtype, and runs with its device as the default."""

from collections.abc import Callable
from typing import Any

from racing.framework import torch
from racing.nets import large, vision

F = torch.nn.functional

Step = tuple[Callable[..., Any], tuple[Any, ...]]  # A function and its arguments.


def training(model: Any, optimizer: Any, loss: Callable[..., Any], clips: bool) -> Any:
    def step(target: Any, *inputs: Any) -> Any:
        optimizer.zero_grad()
        value = loss(model(*inputs), target)
        value.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        return value.detach()

    return step


def with_adamw(model: Any, loss: Callable[..., Any] = F.cross_entropy) -> Any:
    # On a GPU, `foreach` is what PyTorch chooses by itself.
    return training(model, torch.optim.AdamW(model.parameters(), foreach=True), loss, clips=True)


def classes(*shape: int) -> Any:
    return torch.zeros(shape, dtype=torch.int64)


def text(batch: int, length: int) -> tuple[Any, Any]:
    return classes(batch * length), classes(batch, length)


def resnet50(dtype: Any) -> Step:
    model = vision.resnet50().to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4, foreach=True)
    step = training(model, optimizer, F.cross_entropy, clips=False)
    return step, (classes(128), torch.zeros(128, 3, 224, 224, dtype=dtype))


def gpt2(dtype: Any) -> Step:
    return with_adamw(large.Gpt2().to(dtype)), text(8, 1024)


def llama(dtype: Any) -> Step:
    return with_adamw(large.Llama().to(dtype)), text(2, 2048)


def llama_decode(dtype: Any) -> Step:
    """One token for each of 8 sequences that have 1,024 so far, drawn from the 50 likeliest."""
    model = large.Llama().to(dtype)
    shape = 8, model.SHARED_HEADS, 1024, 64
    past = [[torch.zeros(shape, dtype=dtype) for _ in "kv"] for _ in model.blocks]

    @torch.no_grad()
    def step(tokens: Any) -> Any:
        caches = [list(each) for each in past]
        likeliest = model(tokens, caches).topk(50)
        noise = torch.rand_like(likeliest.values).log().neg().log()
        return likeliest.indices.gather(1, (likeliest.values - noise).argmax(1, True)), caches

    return step, (classes(8, 1),)


def vit(dtype: Any) -> Step:
    images = torch.zeros(128, 3, 224, 224, dtype=dtype)
    return with_adamw(large.Vit().to(dtype)), (classes(128), images)


def unet(dtype: Any) -> Step:
    noise, images = (torch.zeros(32, 3, 64, 64, dtype=dtype) for _ in range(2))
    time = torch.zeros(32, large.UNet.TIME, dtype=dtype)
    return with_adamw(large.UNet().to(dtype), F.mse_loss), (noise, images, time)


STEPS = {each.__name__: each for each in (resnet50, gpt2, llama, llama_decode, vit, unet)}
