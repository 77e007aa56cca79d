"""Models at the sizes that people run on a GPU: GPT-2, a Llama, ViT-B/16 and a diffusion UNet."""

from typing import Any

from racing.framework import torch

nn, F = torch.nn, torch.nn.functional


def heads_of(x: Any, width: int) -> Any:
    return x.view(*x.shape[:2], -1, width).transpose(1, 2)


def merged(heads: Any) -> Any:
    return heads.transpose(1, 2).flatten(2)


class Block(torch.nn.Module):
    """A layer of GPT-2, or without dropout and a causal mask one of ViT."""

    def __init__(self, width: int, dropout: float, is_causal: bool) -> None:
        super().__init__()
        self.norm, self.is_causal = nn.LayerNorm(width), is_causal
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.drop = nn.Dropout(dropout)
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh" if is_causal else "none"),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Any) -> Any:
        heads = (heads_of(each, 64) for each in self.qkv(self.norm(x)).chunk(3, -1))
        seen = F.scaled_dot_product_attention(
            *heads, dropout_p=self.drop.p, is_causal=self.is_causal
        )
        x = x + self.drop(self.mix(merged(seen)))
        return x + self.feed(x)


class Gpt2(torch.nn.Module):
    WORDS = 50257

    def __init__(self, dropout: float = 0.1, width: int = 768, depth: int = 12) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(self.WORDS, width), nn.Embedding(1024, width)
        blocks = (Block(width, dropout, True) for _ in range(depth))
        self.layers = nn.Sequential(nn.Dropout(dropout), *blocks, nn.LayerNorm(width))

    def forward(self, tokens: Any) -> Any:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.layers(self.tokens(tokens) + self.positions(places))
        return F.linear(x, self.tokens.weight).flatten(0, 1)


class Vit(torch.nn.Module):
    def __init__(self, width: int = 768, depth: int = 12) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.summary = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, 197, width))
        blocks = (Block(width, 0, False) for _ in range(depth))
        self.layers, self.head = nn.Sequential(*blocks, nn.LayerNorm(width)), nn.Linear(width, 1000)

    def forward(self, images: Any) -> Any:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.summary.expand(len(x), -1, -1), x], 1) + self.positions
        return self.head(self.layers(x)[:, 0])


def rotated(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class LlamaBlock(torch.nn.Module):
    def __init__(self, width: int, hidden: int, shared: int) -> None:
        super().__init__()
        self.attention_norm, self.feed_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.key, self.value, self.mix = (
            nn.Linear(width, size, bias=False) for size in (width, shared, shared, width)
        )
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Any, rotation: tuple[Any, Any], cache: Any) -> Any:
        h = self.attention_norm(x)
        query, key = (rotated(heads_of(each(h), 64), *rotation) for each in (self.query, self.key))
        value = heads_of(self.value(h), 64)
        if cache is not None:
            key, value = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
            cache[2:] = key, value
        seen = F.scaled_dot_product_attention(
            query, key, value, is_causal=cache is None, enable_gqa=True
        )
        x = x + self.mix(merged(seen))
        h = self.feed_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(torch.nn.Module):
    """TinyLlama's 1.1 billion parameters. A layer's cache is its keys and values so far, after
    which it puts the longer ones.
    """

    WORDS, SHARED_HEADS = 32000, 4

    def __init__(self, width: int = 2048, depth: int = 22) -> None:
        super().__init__()
        self.tokens = nn.Embedding(self.WORDS, width)
        self.blocks = nn.ModuleList(
            LlamaBlock(width, width * 11 // 4, 64 * self.SHARED_HEADS) for _ in range(depth)
        )
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, self.WORDS, bias=False))

    def forward(self, tokens: Any, caches: Any = None) -> Any:
        x, start = self.tokens(tokens), caches[0][0].shape[2] if caches else 0
        places = torch.arange(start, start + tokens.shape[1], device=x.device)
        angles = places[:, None] * 1e-4 ** (torch.arange(64, device=x.device) % 32 / 32)
        rotation = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for at, block in enumerate(self.blocks):
            x = block(x, rotation, caches[at] if caches else None)
        return self.head(x).flatten(0, 1)


class Residual(torch.nn.Module):
    def __init__(self, inputs: int, outputs: int, attends: bool) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, size), nn.SiLU(), nn.Conv2d(size, outputs, 3, padding=1))
            for size in (inputs, outputs)
        )
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(UNet.TIME, outputs))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        self.attention = Block(outputs, 0, False) if attends else None

    def forward(self, x: Any, time: Any) -> Any:
        y = self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])
        if self.attention is None:
            return y
        tokens = self.attention(y.flatten(2).transpose(1, 2).contiguous())
        return tokens.transpose(1, 2).contiguous().view(y.shape)


class UNet(torch.nn.Module):
    """It predicts the noise in 64 x 64 images, with attention at the two lowest resolutions."""

    TIME = 512

    def __init__(self, widths: tuple[int, ...] = (128, 256, 256, 512)) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, widths[0], 3, padding=1)
        before = (widths[0], *widths[:-1])
        levels = list(enumerate(zip(before, widths, strict=True)))
        self.down = nn.ModuleList(Residual(a, b, at > 1) for at, (a, b) in levels)
        self.shrink = nn.ModuleList(nn.Conv2d(b, b, 3, 2, 1) for b in widths[:-1])
        self.middle = Residual(widths[-1], widths[-1], True)
        self.up = nn.ModuleList(Residual(2 * b, a, at > 1) for at, (a, b) in reversed(levels))
        self.head = nn.Sequential(
            nn.GroupNorm(32, widths[0]), nn.SiLU(), nn.Conv2d(widths[0], 3, 3, padding=1)
        )

    def forward(self, images: Any, time: Any) -> Any:
        x, skips = self.stem(images), []
        for at, block in enumerate(self.down):
            skips.append(x := block(self.shrink[at - 1](x) if at else x, time))
        x = self.middle(x, time)
        for at, block in enumerate(self.up):
            x = F.interpolate(x, scale_factor=2.0) if at else x
            x = block(torch.cat([x, skips.pop()], 1), time)
        return self.head(x)
