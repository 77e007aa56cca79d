"""Automatic differentiation: the backward pass over the graph that ops record."""

from refflow.autograd.engine import backward, grad
from refflow.autograd.function import Function, FunctionCtx
from refflow.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from refflow.autograd.gradcheck import GradcheckError, gradcheck, gradgradcheck

__all__ = [
    "Function",
    "FunctionCtx",
    "GradcheckError",
    "backward",
    "enable_grad",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "no_grad",
    "set_grad_enabled",
]
