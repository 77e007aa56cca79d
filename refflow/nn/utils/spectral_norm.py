"""Spectral normalisation (Miyato et al., 2018), as a hook."""

from __future__ import annotations

from typing import Any, TypeVar

from refflow.autograd import no_grad
from refflow.core.tensor import Tensor
from refflow.nn import functional
from refflow.nn.modules.conv import _ConvTransposeNd
from refflow.nn.modules.module import Module
from refflow.nn.utils.derived import DerivedAttribute

Model = TypeVar("Model", bound=Module)


def output_dim(module: Module, dim: int | None) -> int:
    return int(isinstance(module, _ConvTransposeNd)) if dim is None else dim


class PowerIteration:
    """Estimates a weight's largest singular value from its vectors `u` and `v`."""

    def _configure(self, n_power_iterations: int, dim: int, eps: float) -> None:
        if n_power_iterations <= 0:
            raise ValueError(f"n_power_iterations must be positive, not {n_power_iterations}")
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).reshape(weight.shape[self.dim], -1)

    def _unit(self, vector: Tensor) -> Tensor:
        return functional.normalize(vector, dim=0, eps=self.eps)

    def _random_vectors(self, weight: Tensor) -> list[Tensor]:
        return [self._unit(weight.new_empty(n).normal_()) for n in self._matrix(weight).shape]

    @no_grad()
    def _iterate(self, matrix: Tensor, first: Tensor, second: Tensor, rounds: int) -> None:
        for _ in range(rounds):
            first.copy_(self._unit(matrix.mv(second)))
            second.copy_(self._unit(matrix.mH.mv(first)))

    def _normed(self, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
        # The next call overwrites the vectors, perhaps before this one's backward pass.
        return weight / u.clone().vdot(self._matrix(weight).mv(v.clone()))


class SpectralNorm(DerivedAttribute, PowerIteration):
    _suffixes = ("_orig", "_u", "_v")
    _label = "spectral_norm"

    def __init__(
        self, name: str = "weight", n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12
    ) -> None:
        self.name = name
        self._configure(n_power_iterations, dim, eps)

    def compute_weight(self, module: Module, do_power_iteration: bool = False) -> Tensor:
        weight, u, v = (getattr(module, self.name + each) for each in self._suffixes)
        if do_power_iteration:
            self._iterate(self._matrix(weight.detach()).mH, v, u, self.n_power_iterations)
        return self._normed(weight, u, v)

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module, module.training))

    def _note_version(
        self, module: Module, state: Any, prefix: str, metadata: dict[str, Any]
    ) -> None:
        """Records the format's version. Without it, PyTorch would assume its older format."""
        metadata.setdefault("spectral_norm", {})[f"{self.name}.version"] = 1


class SpectralNormStateDictHook:
    def __init__(self, fn: SpectralNorm) -> None:
        self.fn = fn

    def __call__(self, module: Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
        self.fn._note_version(module, state, prefix, metadata)


class SpectralNormLoadStateDictPreHook:
    """Upgrades a state from before PyTorch 1.0, which has the normalised weight in place of `v`."""

    def __init__(self, fn: SpectralNorm) -> None:
        self.fn = fn

    @no_grad()
    def __call__(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        key = prefix + self.fn.name
        if f"{key}_v" not in state and state.keys() >= {key, f"{key}_orig", f"{key}_u"}:
            weight, u = state[f"{key}_orig"], state[f"{key}_u"]
            matrix, sigma = self.fn._matrix(weight), weight.norm() / state.pop(key).norm()
            v = matrix.pinverse().mv(u)
            state[f"{key}_v"] = v * (sigma / u.dot(matrix.mv(v)))


def spectral_norm(
    module: Model,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> Model:
    """Divides `<name>_orig` by its largest singular value, as a matrix with `dim` as its rows.

    Each call in training improves the estimate, which is kept in `<name>_u` and `<name>_v`.
    """
    hook = SpectralNorm(name, n_power_iterations, output_dim(module, dim), eps)
    weight = hook._take(module)
    module.register_parameter(f"{name}_orig", weight)
    setattr(module, name, weight.data)  # This lets initialisers still reach the parameter.
    for suffix, vector in zip("uv", hook._random_vectors(weight.detach()), strict=True):
        module.register_buffer(f"{name}_{suffix}", vector)
    module._register_state_dict_hook(SpectralNormStateDictHook(hook))
    module._register_load_state_dict_pre_hook(SpectralNormLoadStateDictPreHook(hook))
    return module


def remove_spectral_norm(module: Model, name: str = "weight") -> Model:
    hook = SpectralNorm._remove_from(module, name)
    for table in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, entry in list(table.items()):
            other = getattr(entry, "hook", entry)  # PyTorch wraps its hooks.
            if getattr(other, "fn", None) is hook or other == hook._note_version:
                del table[key]
    return module
