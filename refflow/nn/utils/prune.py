"""Pruning: a parameter becomes `<name>_orig` times the buffer `<name>_mask`."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from refflow.core.tensor import Tensor
from refflow.nn.modules.module import Module
from refflow.ops.creation.factories import empty, ones_like
from refflow.ops.shape.joining import cat

Model = TypeVar("Model", bound=Module)


class BasePruningMethod(ABC):
    """A forward pre-hook that prunes. Subclasses define `compute_mask` and `PRUNING_TYPE`.

    If the parameter was pruned before, `compute_mask` sees the remaining elements for
    "unstructured", the remaining slices along `dim` for "structured", and the whole tensor for
    "global".
    """

    PRUNING_TYPE: ClassVar[str]
    _tensor_name: str

    @abstractmethod
    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """Returns a copy of `default_mask` with more zeros, chosen by the scores `t`."""

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self._tensor_name, self.apply_mask(module))

    def apply_mask(self, module: Module) -> Tensor:
        original: Tensor = getattr(module, f"{self._tensor_name}_orig")
        mask: Tensor = getattr(module, f"{self._tensor_name}_mask")
        return mask.to(original.dtype) * original

    @classmethod
    def apply(
        cls,
        module: Module,
        name: str,
        *args: Any,
        importance_scores: Tensor | None = None,
        **kwargs: Any,
    ) -> BasePruningMethod:
        """Prunes a parameter, on top of any earlier pruning. Other arguments go to the
        constructor.
        """
        method: BasePruningMethod = cls(*args, **kwargs)
        method._tensor_name = name
        key, tensor = _key(module, name), getattr(module, name)
        if key is not None:
            earlier = module._forward_pre_hooks[key]
            method = PruningContainer(
                *(earlier if isinstance(earlier, PruningContainer) else [earlier]), method
            )
        mask = method._mask_for(tensor, getattr(module, f"{name}_mask", None), importance_scores)
        if key is None:
            module.register_parameter(f"{name}_orig", tensor)
            del module._parameters[name]
        else:
            del module._forward_pre_hooks[key]
        module.register_buffer(f"{name}_mask", mask)
        module.register_forward_pre_hook(method)
        method(module, ())
        return method

    def _mask_for(self, t: Tensor, mask: Tensor | None, scores: Tensor | None) -> Tensor:
        if scores is not None and scores.shape != t.shape:
            raise AssertionError(
                f"importance_scores are {tuple(scores.shape)}, not {tuple(t.shape)}"
            )
        return self.compute_mask(
            t if scores is None else scores, ones_like(t) if mask is None else mask.clone()
        )

    def prune(
        self, t: Tensor, default_mask: Tensor | None = None, importance_scores: Tensor | None = None
    ) -> Tensor:
        """Returns a pruned copy of any tensor."""
        return t * self._mask_for(t, default_mask, importance_scores)

    def remove(self, module: Module) -> None:
        name, value = self._tensor_name, self.apply_mask(module)
        original = module._parameters[f"{name}_orig"]
        for suffix in ("", "_orig", "_mask"):
            delattr(module, name + suffix)
        module.register_parameter(name, original)
        getattr(module, name).data = value.detach()


class PruningContainer(BasePruningMethod):
    """The methods that were applied to one parameter. The last one computes the next mask."""

    def __init__(self, *args: BasePruningMethod) -> None:
        self._pruning_methods: tuple[BasePruningMethod, ...] = ()
        for method in args:
            self.add_pruning_method(method)

    def add_pruning_method(self, method: BasePruningMethod) -> None:
        if not isinstance(method, BasePruningMethod):
            raise TypeError(f"expected a pruning method, not {type(method).__name__}")
        name = vars(self).setdefault("_tensor_name", method._tensor_name)
        if name != method._tensor_name:
            raise ValueError(f"the container prunes {name!r}, not {method._tensor_name!r}")
        self._pruning_methods += (method,)

    def __len__(self) -> int:
        return len(self._pruning_methods)

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._pruning_methods)

    def __getitem__(self, index: int) -> BasePruningMethod:
        return self._pruning_methods[index]

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        method: Any = self[-1]
        mask = default_mask.to(t.dtype).clone()
        remaining: Any = ...
        if method.PRUNING_TYPE == "unstructured":
            remaining = mask == 1
        elif method.PRUNING_TYPE == "structured":
            before = [slice(None)] * (method.dim % t.ndim)
            remaining = (*before, _slices(mask, method.dim).any(1))
        elif method.PRUNING_TYPE != "global":
            raise ValueError(f"unknown PRUNING_TYPE {method.PRUNING_TYPE!r}")
        mask[remaining] = method.compute_mask(t[remaining], mask[remaining]).to(mask.dtype)
        return mask


class Identity(BasePruningMethod):
    """Prunes nothing."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


class CustomFromMask(BasePruningMethod):
    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if self.mask.shape != t.shape:
            raise AssertionError(f"the mask is {tuple(self.mask.shape)}, not {tuple(t.shape)}")
        return default_mask * self.mask.to(default_mask.dtype)


class _ByAmount(BasePruningMethod):
    """A method whose `amount` is a count if it is an integer, and a fraction if it is a float."""

    PRUNING_TYPE = "unstructured"

    def __init__(self, amount: float) -> None:
        if not isinstance(amount, numbers.Real):
            raise TypeError(f"amount must be a number, not {type(amount).__name__}")
        if amount < 0 or (amount > 1 and not isinstance(amount, numbers.Integral)):
            raise ValueError(f"amount must be a count, or a fraction between 0 and 1, not {amount}")
        self.amount: Any = amount

    def _count(self, total: int) -> int:
        is_count = isinstance(self.amount, numbers.Integral)
        if (count := int(self.amount if is_count else round(self.amount * total))) > total:
            raise ValueError(f"cannot prune {count} of {total}")
        return count


class RandomUnstructured(_ByAmount):
    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if not (count := self._count(t.numel())):
            return default_mask
        return _zeroed(default_mask, ones_like(t).uniform_().flatten().topk(count).indices)


class L1Unstructured(_ByAmount):
    """Prunes the elements with the smallest magnitudes."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        smallest = t.abs().flatten().topk(self._count(t.numel()), largest=False)
        return _zeroed(default_mask, smallest.indices)


class RandomStructured(_ByAmount):
    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, dim: int = -1) -> None:
        super().__init__(amount)
        self.dim = dim

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        total = len(_slices(t, self.dim))
        if not (count := self._count(total)):
            return default_mask
        chosen = empty(total).uniform_().topk(count, largest=False).indices
        return default_mask.index_fill(self.dim, chosen.to(t.device), 0)


class LnStructured(_ByAmount):
    """Prunes the slices along `dim` whose `n`-norms are smallest."""

    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, n: float | str, dim: int = -1) -> None:
        super().__init__(amount)
        self.n, self.dim = n, dim

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        total = len(_slices(t, self.dim))
        norms = t.norm(self.n, [dim for dim in range(t.ndim) if dim != self.dim % t.ndim])
        chosen = norms.topk(self._count(total), largest=False).indices
        return default_mask.index_fill(self.dim, chosen, 0)


def _slices(t: Tensor, dim: int) -> Tensor:
    if t.ndim < 2:
        raise ValueError(f"structured pruning needs 2 dimensions or more, not {tuple(t.shape)}")
    return t.movedim(dim, 0).flatten(1)


def _zeroed(mask: Tensor, places: Tensor) -> Tensor:
    return mask.flatten().index_fill(0, places, 0).view(mask.shape)


def _key(module: Module, name: str) -> int | None:
    hooks = module._forward_pre_hooks.items()
    return next(
        (key for key, x in hooks if isinstance(x, BasePruningMethod) and x._tensor_name == name),
        None,
    )


def identity(module: Model, name: str) -> Model:
    Identity.apply(module, name)
    return module


def custom_from_mask(module: Model, name: str, mask: Tensor) -> Model:
    CustomFromMask.apply(module, name, mask)
    return module


def random_unstructured(module: Model, name: str, amount: float) -> Model:
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(
    module: Model, name: str, amount: float, importance_scores: Tensor | None = None
) -> Model:
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: Model, name: str, amount: float, dim: int) -> Model:
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(
    module: Model,
    name: str,
    amount: float,
    n: float | str,
    dim: int,
    importance_scores: Tensor | None = None,
) -> Model:
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type[BasePruningMethod],
    importance_scores: Mapping[tuple[Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prunes several parameters as if they were one."""
    if pruning_method.PRUNING_TYPE != "unstructured":
        raise TypeError(f"global_unstructured(): {pruning_method.__name__} is not unstructured")
    targets = [(module, name) for module, name in parameters]
    scores = [(importance_scores or {}).get(target, getattr(*target)) for target in targets]
    masks = [getattr(m, f"{name}_mask", ones_like(getattr(m, name))) for m, name in targets]
    method = pruning_method(**kwargs)
    method._tensor_name = "all"
    joined = (cat([x.flatten() for x in each]) for each in (scores, masks))
    parts = PruningContainer(method).compute_mask(*joined).split([x.numel() for x in masks])
    for (module, name), part in zip(targets, parts, strict=True):
        custom_from_mask(module, name, part.view(getattr(module, name).shape))


def remove(module: Model, name: str) -> Model:
    """Makes the pruned value a plain parameter."""
    if (key := _key(module, name)) is None:
        raise ValueError(f"{name!r} of {module._get_name()} is not pruned")
    module._forward_pre_hooks.pop(key).remove(module)
    return module


def is_pruned(module: Module) -> bool:
    """Whether any parameter of the module or its descendants is pruned."""
    hooks = (hook for each in module.modules() for hook in each._forward_pre_hooks.values())
    return any(isinstance(hook, BasePruningMethod) for hook in hooks)
