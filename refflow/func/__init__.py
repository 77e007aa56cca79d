"""Transforms of functions, which compose. They run eagerly: `vmap` is a loop."""

from refflow.func.derivatives import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp
from refflow.func.mapping import vmap
from refflow.func.modules import functional_call, stack_module_state

__all__ = [
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "stack_module_state",
    "vjp",
    "vmap",
]
