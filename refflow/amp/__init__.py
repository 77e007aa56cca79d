"""Mixed precision: `autocast` chooses each op's dtype; `GradScaler` keeps gradients in range."""

from refflow.amp import autocast_mode, grad_scaler
from refflow.amp.autocast_mode import autocast, custom_bwd, custom_fwd, is_autocast_available
from refflow.amp.grad_scaler import GradScaler, StaticGradScaler

__all__ = [
    "GradScaler",
    "StaticGradScaler",
    "autocast",
    "autocast_mode",
    "custom_bwd",
    "custom_fwd",
    "grad_scaler",
    "is_autocast_available",
]
