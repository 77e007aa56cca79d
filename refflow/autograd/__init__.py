"""Automatic differentiation: the backward pass over the graph that ops record."""

from refflow.autograd import forward_ad, functional, graph, profiler
from refflow.autograd.anomaly import detect_anomaly, set_detect_anomaly
from refflow.autograd.engine import backward, grad
from refflow.autograd.function import Function, FunctionCtx
from refflow.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from refflow.autograd.gradcheck import GradcheckError, gradcheck, gradgradcheck
from refflow.autograd.variable import Variable

__all__ = [
    "Function",
    "FunctionCtx",
    "GradcheckError",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "forward_ad",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "graph",
    "inference_mode",
    "no_grad",
    "profiler",
    "set_detect_anomaly",
    "set_grad_enabled",
]
