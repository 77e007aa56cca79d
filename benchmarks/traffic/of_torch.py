"""Counts PyTorch's step from the ATen ops that it runs on meta tensors.

An op is one launch, even a `foreach` op and attention with its gradients. The exceptions are those
in `passes`, which PyTorch's CUDA build cannot run as one kernel and does not.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from traffic.counts import Counts, bytes_of
from traffic.steps import STEPS

aten, F = torch.ops.aten, torch.nn.functional

NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}
ONLY_WRITES = {"zeros_like", "ones_like", "rand_like", "new_zeros", "fill_", "zero_", "copy_"}
SELECTS = {"embedding", "gather", "index", "index_select", "nll_loss_forward"}


class AsOnGpu(TorchFunctionMode):
    """Chooses the fused ops that PyTorch would for CUDA tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            options = kwargs.get("dropout_p", 0.0), kwargs.get("is_causal", False)
            return aten._scaled_dot_product_flash_attention(*args, *options)[0]
        if func is F.dropout and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func is F.rms_norm:
            return FusedRmsNorm.apply(args[0], kwargs["weight"])
        return func(*args, **kwargs)


class FusedRmsNorm(torch.autograd.Function):
    """PyTorch's has no meta kernel. It shares the kernels of layer norm, which stands in for it."""

    @staticmethod
    def forward(context: Any, x: Any, weight: Any) -> Any:
        y, *statistics = aten.native_layer_norm(x, weight.shape, weight, None, 1e-6)
        context.save_for_backward(x, *statistics, weight)
        return y

    @staticmethod
    def backward(context: Any, grad: Any) -> Any:
        x, *rest = context.saved_tensors
        return aten.native_layer_norm_backward(grad, x, x.shape[-1:], *rest, None, [1, 1, 0])[:2]


def passes(name: str, args: Any, results: list[Any], whole: int) -> Iterator[int]:
    """Yields the bytes of each kernel of an op."""
    if name == "convolution_backward":  # One call of cuDNN for each gradient, and a sum for a bias.
        grad, x, weight = args[:3]
        sizes = *[bytes_of([grad, x, weight])] * 2, bytes_of([grad])
        yield from (size for size, is_needed in zip(sizes, args[-1], strict=True) if is_needed)
        return
    yield whole
    if name == "convolution" and args[2] is not None:  # The bias is added afterwards.
        yield 2 * bytes_of(results)
    elif name in ("native_batch_norm", "native_group_norm"):  # The statistics come first.
        yield bytes_of(args[:1])
    elif name.endswith("_norm_backward"):  # The sums for the parameters have a pass of their own.
        yield bytes_of(args[:2])


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts, self.allocated, self.live = Counts(), 0, weakref.WeakSet[Any]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name, results = op.overloadpacket.__name__, on_device(result)
        for x in results:
            self.note_allocation(x.untyped_storage())
        if op._schema.is_mutable:
            results = on_device(args[0])
        if op.is_view or name in NO_KERNEL or not results:
            return result
        operands = on_device((args[1:] if name in ONLY_WRITES else args, kwargs))
        if name in SELECTS:
            operands = [*operands[1:], results[0]]
        elif name == "nll_loss_backward":  # It needs only the shape of the logarithms.
            operands = operands[:1] + operands[2:]
        whole = bytes_of(results) + bytes_of(operands)
        self.counts.op_bytes += whole
        for nbytes in passes(name, args, results, whole):
            self.counts.add_launch(name, nbytes)
        if formula := flop_registry.get(op.overloadpacket):
            # PyTorch lets cuDNN use TF32 unless it is told not to.
            on_tensor_cores = results[0].element_size() == 2 or "convolution" in name
            self.counts.add_flops(formula(*args, **(kwargs or {}), out_val=result), on_tensor_cores)
        return result

    def note_allocation(self, storage: Any) -> None:
        if storage not in self.live:
            self.live.add(storage)
            self.allocated += storage.nbytes()
            self.counts.peak = max(self.counts.peak, self.allocated)
            weakref.finalize(storage, self.note_release, storage.nbytes())

    def note_release(self, nbytes: int) -> None:
        self.allocated -= nbytes


def on_device(values: Any) -> list[Any]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_meta]


def count(name: str, dtype: str) -> Counts:
    _foreach_utils._get_foreach_kernels_supported_devices = lambda: ["meta"]
    with Counter() as counter, AsOnGpu():
        with torch.device("meta"):
            step, arguments = STEPS[name](getattr(torch, dtype))
        for _ in range(2):  # The first step makes the optimizer's state.
            counter.counts = Counts()
            step(*arguments)
    return counter.counts
