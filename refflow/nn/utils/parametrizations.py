"""Ready-made parametrizations."""

from __future__ import annotations

import enum
import functools
from typing import Any, TypeVar

from refflow.autograd import no_grad
from refflow.core.tensor import Tensor
from refflow.nn import functional
from refflow.nn.modules.module import Module
from refflow.nn.utils.parametrize import register_parametrization
from refflow.nn.utils.spectral_norm import PowerIteration, output_dim
from refflow.nn.utils.weight_norm import with_length
from refflow.ops.creation.factories import eye
from refflow.ops.linalg.inverse import solve
from refflow.ops.linalg.qr import householder_product, linalg_qr
from refflow.ops.linalg.vector_norms import norm_except_dim
from refflow.ops.shape.joining import cat

Model = TypeVar("Model", bound=Module)

_FIRST_ROUNDS = 15  # The number of power iterations before the first call.
_MAPS = ("matrix_exp", "cayley", "householder")
_OrthMaps = enum.Enum("_OrthMaps", _MAPS)  # type: ignore[misc]  # how PyTorch pickles a map


def _tensor_of(module: Module, name: str) -> Tensor:
    if not isinstance(tensor := getattr(module, name, None), Tensor):
        raise ValueError(f"{module._get_name()} has no parameter or buffer {name!r}")
    return tensor


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return with_length(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return norm_except_dim(weight, 2, self.dim), weight

    def _add_hooks(self, module: Module, name: str) -> None:
        module._register_load_state_dict_pre_hook(functools.partial(_rename_hook_keys, name))


def _rename_hook_keys(name: str, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    keys = [f"{prefix}{name}_g", f"{prefix}{name}_v"]
    if all(key in state for key in keys):
        for index, key in enumerate(keys):
            state[f"{prefix}parametrizations.{name}.original{index}"] = state.pop(key)


def weight_norm(module: Model, name: str = "weight", dim: int | None = 0) -> Model:
    """Reparametrises a weight as a length and a direction. It loads old-style checkpoints too."""
    register_parametrization(module, name, function := _WeightNorm(dim), unsafe=True)
    function._add_hooks(module, name)
    return module


class _SpectralNorm(Module, PowerIteration):
    def __init__(
        self, weight: Tensor, n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12
    ) -> None:
        super().__init__()
        if not -weight.ndim <= dim < weight.ndim:
            raise IndexError(f"dim {dim} is out of range for shape {tuple(weight.shape)}")
        self._configure(n_power_iterations, dim % weight.ndim, eps)
        if weight.ndim > 1:
            for name, vector in zip(
                ("_u", "_v"), self._random_vectors(weight.detach()), strict=True
            ):
                self.register_buffer(name, vector)
            self._iterate(self._matrix(weight), self._u, self._v, _FIRST_ROUNDS)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return self._unit(weight)
        if self.training:
            self._iterate(self._matrix(weight), self._u, self._v, self.n_power_iterations)
        return self._normed(weight, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: Model,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> Model:
    """Divides a weight by its largest singular value. Each read in training refines the
    estimate.
    """
    function = _SpectralNorm(
        _tensor_of(module, name), n_power_iterations, output_dim(module, dim), eps
    )
    return register_parametrization(module, name, function)


class _Orthogonal(Module):
    """Maps the lower triangle of a matrix to orthonormal columns, and rotates them by `base`."""

    def __init__(
        self, weight: Tensor, orthogonal_map: str, *, use_trivialization: bool = True
    ) -> None:
        super().__init__()
        self.shape, self.orthogonal_map = weight.shape, orthogonal_map
        if use_trivialization:
            self.register_buffer("base", None)

    def _torch_attributes(self) -> dict[str, Any]:
        return {"orthogonal_map": _OrthMaps[self.orthogonal_map]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.orthogonal_map = getattr(self.orthogonal_map, "name", self.orthogonal_map)

    def _upright(self, x: Tensor) -> Tensor:
        return x.mT if self.shape[-2] < self.shape[-1] else x

    def forward(self, X: Tensor) -> Tensor:
        x = self._upright(X)
        rows, columns = x.shape[-2:]
        if self.orthogonal_map == "householder":
            below = x.tril(-1)
            signs = x.diagonal(0, -2, -1).int().unsqueeze(-2)
            q = householder_product(below, 2 / (1 + below.square().sum(-2))) * signs
        else:
            lower = functional.pad(x.tril(), (0, rows - columns))
            skew, one = lower - lower.mH, eye(rows, dtype=x.dtype, device=x.device)
            is_cayley = self.orthogonal_map == "cayley"
            q = solve(one - skew / 2, one + skew / 2) if is_cayley else skew.matrix_exp()
            q = q[..., :columns]
        return self._upright(self.base @ q if "base" in self._buffers else q)

    @no_grad()
    def right_inverse(self, Q: Tensor) -> Tensor:
        if Q.shape != self.shape:
            raise ValueError(f"expected shape {tuple(self.shape)}, not {tuple(Q.shape)}")
        q = self._upright(Q)
        rows, columns = q.shape[-2:]
        if "base" in self._buffers:
            square = cat([q, q.new_empty(*q.shape[:-1], rows - columns).normal_()], -1)
            base, r = linalg_qr(square)
            diagonal = r.diagonal(0, -2, -1)
            self.base = base * (diagonal.sgn() + (diagonal == 0)).unsqueeze(-2)
            start = Q.new_zeros(Q.shape)  # Every map takes this matrix to the identity.
            start.diagonal(0, -2, -1).fill_(-1)
            return start
        if self.orthogonal_map != "householder":
            raise NotImplementedError(
                f"{self.orthogonal_map} has no inverse without trivialization"
            )
        reflectors, tau = q.geqrf()
        diagonal = reflectors.diagonal(0, -2, -1)
        diagonal.copy_(diagonal.sign().where(tau != 0, -diagonal.sign()))
        return self._upright(reflectors)


def orthogonal(
    module: Model,
    name: str = "weight",
    orthogonal_map: str | None = None,
    *,
    use_trivialization: bool = True,
) -> Model:
    """Keeps the rows or the columns of a matrix orthonormal, whichever are fewer.

    The default map is "matrix_exp" for a square or complex matrix, and "householder" otherwise.
    """
    weight = _tensor_of(module, name)
    if weight.ndim < 2:
        raise ValueError(f"orthogonal(): {name!r} is not a matrix: shape {tuple(weight.shape)}")
    if orthogonal_map is None:
        is_square = weight.shape[-2] == weight.shape[-1]
        orthogonal_map = "matrix_exp" if is_square or weight.is_complex() else "householder"
    maps = _MAPS[:2] if weight.is_complex() else _MAPS
    if orthogonal_map not in maps:
        raise ValueError(f"orthogonal(): the map must be one of {maps}, not {orthogonal_map!r}")
    function = _Orthogonal(weight, orthogonal_map, use_trivialization=use_trivialization)
    return register_parametrization(module, name, function, unsafe=True)
