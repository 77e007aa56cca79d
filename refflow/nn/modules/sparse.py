"""Embedding layers: tables of vectors that are looked up by index."""

from __future__ import annotations

from typing import Any, Self

from refflow.autograd import no_grad
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import Device
from refflow.nn import functional, init
from refflow.nn.modules.module import Module
from refflow.nn.parameter import Parameter
from refflow.ops.creation.factories import empty

_DEFAULTS = {
    "padding_idx": None,
    "max_norm": None,
    "norm_type": 2,
    "scale_grad_by_freq": False,
    "sparse": False,
}


class _Table(Module):
    """A normally initialised table. The row at `padding_idx` starts at zero and gets no
    gradient.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        name, shape = type(self).__name__, (num_embeddings, embedding_dim)
        if padding_idx and not -num_embeddings <= padding_idx < num_embeddings:
            raise AssertionError(f"{name}(): {padding_idx=} is not among {num_embeddings} rows")
        if _weight is not None and _weight.shape != shape:
            raise AssertionError(f"{name}(): the weight is {tuple(_weight.shape)}, not {shape}")
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = padding_idx and padding_idx % num_embeddings
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        values = empty(shape, device=device, dtype=dtype) if _weight is None else _weight
        self.weight = Parameter(values, requires_grad=not _freeze)
        if _weight is None:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        self._fill_padding_idx_with_zero()

    @no_grad()
    def _fill_padding_idx_with_zero(self) -> None:
        if self.padding_idx is not None:
            self.weight[self.padding_idx].zero_()

    @classmethod
    def _around(cls, embeddings: Tensor, **settings: Any) -> Self:
        if embeddings.ndim != 2:
            raise AssertionError(f"embeddings must be a matrix, not {tuple(embeddings.shape)}")
        return cls(embeddings.shape[0], embeddings.shape[1], _weight=embeddings, **settings)

    def _unusual(self, *names: str) -> list[str]:
        return [self._settings(name) for name in names if getattr(self, name) != _DEFAULTS[name]]


class Embedding(_Table):
    """Looks up the rows of a learned table with `embedding`."""

    def forward(self, input: Tensor) -> Tensor:
        rows = self.padding_idx, self.max_norm, self.norm_type
        return functional.embedding(input, self.weight, *rows, self.scale_grad_by_freq, self.sparse)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """Returns a layer that shares the memory of `embeddings`. It is frozen by default."""
        return cls._around(
            embeddings,
            _freeze=freeze,
            padding_idx=padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            sparse=sparse,
        )

    def extra_repr(self) -> str:
        return ", ".join(
            [f"{self.num_embeddings}, {self.embedding_dim}", *self._unusual(*_DEFAULTS)]
        )


class EmbeddingBag(_Table):
    """Looks up and reduces bags of rows of a learned table with `embedding_bag`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        rows = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *rows, _weight, False, device, dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        rows = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        bags = per_sample_weights, self.include_last_offset, self.padding_idx
        return functional.embedding_bag(input, self.weight, offsets, *rows, *bags)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """Returns a layer that shares the memory of `embeddings`. It is frozen by default."""
        layer = cls._around(
            embeddings,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            mode=mode,
            sparse=sparse,
            include_last_offset=include_last_offset,
            padding_idx=padding_idx,
        )
        return layer.requires_grad_(not freeze)

    def extra_repr(self) -> str:
        sizes = f"{self.num_embeddings}, {self.embedding_dim}"
        norms = self._unusual("max_norm", "norm_type", "scale_grad_by_freq")
        return ", ".join([sizes, *norms, f"mode={self.mode!r}", *self._unusual("padding_idx")])
