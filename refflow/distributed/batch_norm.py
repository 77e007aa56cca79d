"""Batch normalisation of a batch that is split over several ranks."""

from __future__ import annotations

from typing import Any

from refflow.autograd.function import Function, once_differentiable
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import Device
from refflow.distributed.groups import Group, ProcessGroup, is_initialized, require_group
from refflow.distributed.transfers import ReduceOp, Transfer, transfer
from refflow.nn.modules.batchnorm import _BatchNorm
from refflow.nn.modules.module import Module
from refflow.ops.nn.normalization.batch_norm import (
    _batch_norm_backward,
    along_channels,
    batch_norm,
    batch_norm_update_stats,
    check_parameters,
)
from refflow.ops.shape.joining import cat, stack


class SyncBatchNorm(_BatchNorm):
    """Batch normalisation that uses the statistics of the samples on all ranks.

    The ranks may have different numbers of samples, including none. In evaluation mode, or without
    a process group, it is ordinary batch normalisation.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Group = None,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(*settings, bias=bias)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"SyncBatchNorm: expected at least 2D input, not {input.ndim}D input")

    def forward(self, input: Tensor) -> Tensor:
        is_synced = self.training and is_initialized() and not input.is_global
        if not is_synced or (group := require_group(self.process_group)).size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        running = self.running_mean, self.running_var
        named = {"weight": self.weight, "bias": self.bias, "running_mean": running[0]}
        check_parameters(input, input.shape[1:2], **named)
        x = input.to(dtypes.accumulator(input.dtype))
        count, mean, var = gather_statistics(x.detach(), group)
        if x.numel() <= x.shape[1] and count.item() == 1:
            raise ValueError("SyncBatchNorm: training needs more than 1 value per channel")
        if self.track_running_stats and running[0] is not None:
            self.num_batches_tracked += 1
            momentum = self.momentum
            if momentum is None:
                momentum = self.num_batches_tracked.double().reciprocal()
            update_running_stats(*running, count, mean, var, momentum)
        weight, bias = (None if p is None else p.to(x.dtype) for p in (self.weight, self.bias))
        statistics = count, mean.to(x.dtype), var.to(x.dtype)
        output: Tensor = SyncBatchNormFunction.apply(x, weight, bias, *statistics, self.eps, group)
        return output.to(input.dtype)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Group = None) -> Module:
        """Replaces each batch norm in the module by a `SyncBatchNorm` that shares its tensors."""
        converted = module
        if isinstance(module, _BatchNorm):
            settings = module.eps, module.momentum, module.affine, module.track_running_stats
            converted = SyncBatchNorm(module.num_features, *settings, process_group)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(converted, name, getattr(module, name))
            converted.training = module.training
        for name, child in list(module._modules.items()):
            if child is not None:
                converted.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return converted


def gather_statistics(x: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the count, mean and biased variance of each channel over all ranks.

    It combines the means and variances of the ranks in float64, because sums of squares would lose
    precision through cancellation.
    """
    channels = x.shape[1]
    local = (
        batch_norm_update_stats(x, None, None, 0.0) if x.numel() else [x.new_zeros(channels)] * 2
    )
    number = x.new_full((1,), x.numel() // max(channels, 1), dtype=dtypes.float64)
    row = cat([number, *(each.double() for each in local)])
    table = row.new_empty(group.size(), len(row))
    transfer("batch_norm", Transfer("Allgather"), group, [row], [table])
    counts, means, variances = table.split([1, channels, channels], 1)
    count = counts.sum()
    weights = counts / count.clamp(min=1)
    mean = (weights * means).sum(0)
    return count, mean, (weights * (variances + (means - mean).square())).sum(0)


def update_running_stats(
    running_mean: Tensor,
    running_var: Tensor,
    count: Tensor,
    mean: Tensor,
    var: Tensor,
    momentum: Any,
) -> None:
    """Updates the running statistics outside autograd. An empty batch leaves them unchanged."""
    for running, latest in ((running_mean, mean), (running_var, var * count / (count - 1))):
        old = running.data.double()
        running.data.copy_(((1 - momentum) * old + momentum * latest).where(count > 0, old))


class SyncBatchNormFunction(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        x, weight, bias, count, mean, var, ctx.eps, ctx.group = args
        ctx.save_for_backward(x, weight, count, mean, var)
        return batch_norm(x, weight, bias, mean, var, False, 0.0, ctx.eps, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Computes the gradient for fixed statistics, and then corrects for their own gradients.

        The correction needs two sums over all ranks.
        """
        x, weight, count, mean, var = ctx.saved_tensors
        grad_x, grad_weight, grad_bias = _batch_norm_backward(
            grad, x, mean, var, weight, eps=ctx.eps, training=False
        )
        if ctx.needs_input_grad[0]:
            sums = stack([grad_weight, grad_bias])
            transfer("backward", Transfer("Allreduce", ReduceOp.SUM), ctx.group, [], [sums])
            scale = (var + ctx.eps).rsqrt()
            stretch, shift = sums * (scale if weight is None else scale * weight) / count
            mean, slope, shift = along_channels(x.ndim, mean, stretch * scale, shift)
            grad_x.sub_((x - mean).mul_(slope).add_(shift))
        wanted = zip((grad_x, grad_weight, grad_bias), ctx.needs_input_grad, strict=False)
        return *(each if is_wanted else None for each, is_wanted in wanted), *[None] * 5
