"""The Transformer of Vaswani et al. (2017): its encoder and decoder layers, and their stacks."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import Device
from refflow.nn import functional, init
from refflow.nn.modules.activation import GELU, ReLU
from refflow.nn.modules.attention import MultiheadAttention
from refflow.nn.modules.container import ModuleList
from refflow.nn.modules.dropout import Dropout
from refflow.nn.modules.linear import Linear
from refflow.nn.modules.module import Module
from refflow.nn.modules.normalization import LayerNorm
from refflow.ops.creation.factories import full
from refflow.ops.nn.multi_head_attention import additive_mask

Activation = str | Callable[[Tensor], Tensor]


class _Layer(Module):
    """Attention followed by a two-layer MLP, each with a residual connection and a layer norm.

    The norm comes after each residual sum, or before each block with `norm_first`.
    """

    _attentions: tuple[str, ...]
    self_attn: MultiheadAttention
    norm1: LayerNorm
    norm2: LayerNorm
    dropout1: Dropout
    dropout2: Dropout

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = functional.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            heads = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **shared)
            self.add_module(name, heads)
        self.linear1 = Linear(d_model, dim_feedforward, **shared)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **shared)
        blocks = range(1, len(self._attentions) + 2)
        for block in blocks:
            self.add_module(f"norm{block}", LayerNorm(d_model, layer_norm_eps, **shared))
        for block in blocks:
            self.add_module(f"dropout{block}", Dropout(dropout))
        if isinstance(activation, str) and activation not in ("relu", "gelu"):
            raise RuntimeError(f"activation must be 'relu', 'gelu' or callable, not {activation!r}")
        self.norm_first = norm_first
        self.activation = (
            getattr(functional, activation) if isinstance(activation, str) else activation
        )

    def _residual(self, norm: Module, block: Callable[..., Tensor], x: Tensor, *rest: Any) -> Any:
        return x + block(norm(x), *rest) if self.norm_first else norm(x + block(x, *rest))

    def _sa_block(
        self,
        x: Tensor,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        is_causal: bool = False,
    ) -> Any:
        return self.dropout1(_attend(self.self_attn, x, x, attn_mask, key_padding_mask, is_causal))

    def _perceptron(self, x: Tensor) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _attend(
    heads: Module,
    x: Tensor,
    seen: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Any:
    masks = {"attn_mask": mask, "key_padding_mask": padding}
    return heads(x, seen, seen, **masks, need_weights=False, is_causal=is_causal)[0]


class TransformerEncoderLayer(_Layer):
    """Self-attention followed by an MLP. `norm_first` normalises before each block, not after."""

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Any:
        x = self._residual(
            self.norm1, self._sa_block, src, src_mask, src_key_padding_mask, is_causal
        )
        return self._residual(self.norm2, self._ff_block, x)

    def _ff_block(self, x: Tensor) -> Any:
        return self.dropout2(self._perceptron(x))

    def _torch_attributes(self) -> dict[str, Any]:
        """Returns the code by which PyTorch's fused layer identifies the activation, or 0."""
        is_relu = self.activation is functional.relu or isinstance(self.activation, ReLU)
        is_exact_gelu = getattr(self.activation, "approximate", None) == "none"
        is_gelu = self.activation is functional.gelu or is_exact_gelu
        return {"activation_relu_or_gelu": 1 if is_relu else 2 if is_gelu else 0}


class TransformerDecoderLayer(_Layer):
    """Like `TransformerEncoderLayer`, with cross-attention to `memory` between the two blocks."""

    _attentions = ("self_attn", "multihead_attn")
    multihead_attn: MultiheadAttention
    norm3: LayerNorm
    dropout3: Dropout

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        own = tgt_mask, tgt_key_padding_mask, tgt_is_causal
        other = memory, memory_mask, memory_key_padding_mask, memory_is_causal
        x = self._residual(self.norm1, self._sa_block, tgt, *own)
        x = self._residual(self.norm2, self._mha_block, x, *other)
        return self._residual(self.norm3, self._ff_block, x)

    def _mha_block(
        self,
        x: Tensor,
        mem: Tensor,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        is_causal: bool = False,
    ) -> Any:
        attended = _attend(self.multihead_attn, x, mem, attn_mask, key_padding_mask, is_causal)
        return self.dropout2(attended)

    def _ff_block(self, x: Tensor) -> Any:
        return self.dropout3(self._perceptron(x))


def _get_clones(module: Module, N: int) -> ModuleList:
    return ModuleList([copy.deepcopy(module) for _ in range(N)])


class TransformerEncoder(Module):
    """A stack of `num_layers` copies of a layer, which start with equal weights, and then `norm`.

    In inference PyTorch skips padded positions for many common configurations, which leaves zeros
    there before `norm`. This class produces the same zeros unless `enable_nested_tensor` is false.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__()
        self.layers = _get_clones(encoder_layer, num_layers)
        self.num_layers, self.norm = num_layers, norm
        self.enable_nested_tensor, self.mask_check = enable_nested_tensor, mask_check
        self.use_nested_tensor = enable_nested_tensor and _is_common(encoder_layer)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Any:
        mask, padding = (
            None if each is None else additive_mask(name, each, src.dtype)
            for name, each in (("mask", mask), ("src_key_padding_mask", src_key_padding_mask))
        )
        x = src
        for layer in self.layers:
            x = layer(x, src_mask=mask, src_key_padding_mask=padding, is_causal=bool(is_causal))
        if mask is None and padding is not None and self._skips(src, is_padding := padding != 0):
            x = x.masked_fill(is_padding.unsqueeze(-1), 0)
        return x if self.norm is None else self.norm(x)

    def _skips(self, src: Tensor, is_padding: Tensor) -> bool:
        first = self.layers[0]
        if not self.use_nested_tensor or first.training or src.ndim != 3:
            return False
        if is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters())):
            return False
        return not self.mask_check or not (is_padding[:, :-1] & ~is_padding[:, 1:]).any()


def _is_common(layer: Module) -> bool:
    """Whether PyTorch would run this layer on nested tensors, which skip the padding."""
    if not isinstance(layer, TransformerEncoderLayer) or layer.norm_first:
        return False
    heads, activation = layer.self_attn, layer.activation
    return (
        (activation in (functional.relu, functional.gelu) or isinstance(activation, ReLU | GELU))
        and heads.batch_first
        and heads.in_proj_bias is not None
        and not heads.num_heads % 2
    )


class TransformerDecoder(Module):
    """A stack of `num_layers` copies of a layer, which start with equal weights, and
    then `norm`.
    """

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__()
        self.layers = _get_clones(decoder_layer, num_layers)
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        x = tgt
        for layer in self.layers:
            x = layer(
                x,
                memory,
                tgt_mask=tgt_mask,
                memory_mask=memory_mask,
                tgt_key_padding_mask=tgt_key_padding_mask,
                memory_key_padding_mask=memory_key_padding_mask,
                tgt_is_causal=bool(tgt_is_causal),
                memory_is_causal=memory_is_causal,
            )
        return x if self.norm is None else self.norm(x)


class Transformer(Module):
    """An encoder and a decoder. It reinitialises all their matrices, even in custom ones."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = functional.relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps
        settings = *sizes, batch_first, norm_first, bias, device, dtype

        def norm() -> LayerNorm:
            return LayerNorm(d_model, layer_norm_eps, bias=bias, device=device, dtype=dtype)

        encoder, decoder = custom_encoder, custom_decoder
        if encoder is None:
            encoder = TransformerEncoder(
                TransformerEncoderLayer(*settings), num_encoder_layers, norm()
            )
        if decoder is None:
            decoder = TransformerDecoder(
                TransformerDecoderLayer(*settings), num_decoder_layers, norm()
            )
        self.encoder, self.decoder = encoder, decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        shapes, batch = f"{tuple(src.shape)} and {tuple(tgt.shape)}", 0 if self.batch_first else 1
        if src.ndim == 3 and src.size(batch) != tgt.size(batch):
            raise RuntimeError(f"src and tgt must have one batch size, not shapes {shapes}")
        if not src.size(-1) == tgt.size(-1) == self.d_model:
            raise RuntimeError(f"src and tgt must have d_model={self.d_model} features: {shapes}")
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: Device | None = None, dtype: dtypes.dtype | None = None
    ) -> Tensor:
        """Returns a causal mask: minus infinity above the diagonal, and zero elsewhere."""
        return full((sz, sz), -math.inf, device=device, dtype=dtype).triu(1)
