"""The modules in which PyTorch defines things that refflow defines elsewhere."""

from __future__ import annotations

from typing import Any

import refflow
from refflow import autograd, nn, optim
from refflow.core.autograd import hooks

_OPTIMIZERS = "ASGD Adadelta Adagrad AdamW Adamax NAdam RAdam RMSprop Rprop"

# PyTorch's module: where refflow has its contents, and their names.
_HOMES: dict[str, tuple[Any, str]] = {
    **{f"optim.{name.lower()}": (optim, name) for name in _OPTIMIZERS.split()},
    "optim.sparse_adam": (optim, "SparseAdam"),
    "autograd.anomaly_mode": (autograd, "detect_anomaly set_detect_anomaly"),
    "cuda.amp.autocast_mode": (refflow.cuda.amp, "autocast custom_bwd custom_fwd"),
    "cuda.amp.grad_scaler": (refflow.cuda.amp, "GradScaler"),
    "nn.modules": (nn, "SyncBatchNorm"),
    "nn.modules.activation": (nn, "MultiheadAttention"),
    "nn.modules.batchnorm": (nn, "SyncBatchNorm"),
    "nn.parallel.distributed": (nn.parallel, "DistributedDataParallel"),
    "utils.hooks": (hooks, "RemovableHandle"),
}


def names() -> dict[str, Any]:
    return {
        f"{home}.{name}": getattr(source, name)
        for home, (source, listed) in _HOMES.items()
        for name in listed.split()
    }
