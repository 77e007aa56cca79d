"""One step of each elementwise optimizer, for many parameters at once.

Each primitive takes `numbers`, a float64 vector of the values that vary by step, then
the parameters, their gradients and their buffers: real tensors of one dtype, in lists of one
length. The list of a buffer that is switched off is empty. The result is one unused number.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from refflow.core.dispatch.primitive import Body, Primitive, Rounding, primitive
from refflow.core.tensor.storage import Array

Arrays = Sequence[Array]

_UNUSED_RESULT = np.zeros(())


def _step(*buffers: str) -> Callable[[Body], Primitive]:
    return primitive(Rounding.POINTWISE, mutates=("parameters", *buffers))


def _with_weight_decay(
    numbers: Array, parameters: Arrays, grads: Arrays, *buffers: Arrays
) -> Iterator[Any]:
    """Applies weight decay, and yields each parameter with its gradient and its buffers.

    The first three numbers are the gradient's sign, the weight decay that is added to it, and
    the factor by which decoupled weight decay shrinks the parameter.
    """
    sign, decay, shrink = numbers[:3]
    for param, grad, *state in zip_longest(parameters, grads, *buffers):
        grad = sign * grad + decay * param if decay else sign * grad
        param *= shrink
        yield param, grad, *state


def _update_average(mean: Array, latest: Array, beta: float) -> None:
    """Updates an exponential moving average in place."""
    mean[...] = beta * mean + (1 - beta) * latest


@_step("velocities")
def sgd_step(
    numbers: Array, parameters: Arrays, grads: Arrays, velocities: Arrays, *, nesterov: bool
) -> Array:
    lr, momentum, dampening = numbers[3:]
    for param, grad, velocity in _with_weight_decay(numbers, parameters, grads, velocities):
        if velocity is not None:
            velocity[...] = momentum * velocity + (1 - dampening) * grad
            grad = grad + momentum * velocity if nesterov else velocity
        param -= lr * grad
    return _UNUSED_RESULT


@_step("exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")
def adam_step(
    numbers: Array,
    parameters: Arrays,
    grads: Arrays,
    exp_avgs: Arrays,
    exp_avg_sqs: Arrays,
    max_exp_avg_sqs: Arrays,
) -> Array:
    """Adam (Kingma and Ba, 2015). With `max_exp_avg_sqs` it is AMSGrad (Reddi et al., 2018)."""
    lr, beta1, beta2, eps, correction1, correction2 = numbers[3:]
    for param, grad, exp_avg, exp_avg_sq, max_exp_avg_sq in _with_weight_decay(
        numbers, parameters, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs
    ):
        _update_average(exp_avg, grad, beta1)
        _update_average(exp_avg_sq, grad * grad, beta2)
        if max_exp_avg_sq is not None:
            exp_avg_sq = np.maximum(max_exp_avg_sq, exp_avg_sq, out=max_exp_avg_sq)
        param -= lr * (exp_avg / correction1) / (np.sqrt(exp_avg_sq / correction2) + eps)
    return _UNUSED_RESULT


@_step("exp_avgs", "exp_infs")
def adamax_step(
    numbers: Array, parameters: Arrays, grads: Arrays, exp_avgs: Arrays, exp_infs: Arrays
) -> Array:
    lr, beta1, beta2, eps, correction = numbers[3:]
    for param, grad, exp_avg, exp_inf in _with_weight_decay(
        numbers, parameters, grads, exp_avgs, exp_infs
    ):
        _update_average(exp_avg, grad, beta1)
        exp_inf[...] = np.maximum(beta2 * exp_inf, abs(grad) + eps)
        param -= lr * (exp_avg / correction) / exp_inf
    return _UNUSED_RESULT


@_step("exp_avgs", "exp_avg_sqs")
def nadam_step(
    numbers: Array, parameters: Arrays, grads: Arrays, exp_avgs: Arrays, exp_avg_sqs: Arrays
) -> Array:
    lr, beta1, beta2, eps, grad_weight, avg_weight, correction = numbers[3:]
    for param, grad, exp_avg, exp_avg_sq in _with_weight_decay(
        numbers, parameters, grads, exp_avgs, exp_avg_sqs
    ):
        _update_average(exp_avg, grad, beta1)
        _update_average(exp_avg_sq, grad * grad, beta2)
        param -= (
            lr
            * (grad_weight * grad + avg_weight * exp_avg)
            / (np.sqrt(exp_avg_sq / correction) + eps)
        )
    return _UNUSED_RESULT


@_step("exp_avgs", "exp_avg_sqs")
def radam_step(
    numbers: Array, parameters: Arrays, grads: Arrays, exp_avgs: Arrays, exp_avg_sqs: Arrays
) -> Array:
    """`rectifier` is zero while too few steps have been seen to trust the variance."""
    lr, beta1, beta2, eps, correction, rectifier = numbers[3:]
    for param, grad, exp_avg, exp_avg_sq in _with_weight_decay(
        numbers, parameters, grads, exp_avgs, exp_avg_sqs
    ):
        _update_average(exp_avg, grad, beta1)
        _update_average(exp_avg_sq, grad * grad, beta2)
        param -= (
            lr
            * (exp_avg / correction)
            * (rectifier / (np.sqrt(exp_avg_sq) + eps) if rectifier else 1)
        )
    return _UNUSED_RESULT


@_step("state_sums")
def adagrad_step(numbers: Array, parameters: Arrays, grads: Arrays, state_sums: Arrays) -> Array:
    lr, eps = numbers[3:]
    for param, grad, state_sum in _with_weight_decay(numbers, parameters, grads, state_sums):
        state_sum += grad * grad
        param -= lr * grad / (np.sqrt(state_sum) + eps)
    return _UNUSED_RESULT


@_step("square_avgs", "acc_deltas")
def adadelta_step(
    numbers: Array, parameters: Arrays, grads: Arrays, square_avgs: Arrays, acc_deltas: Arrays
) -> Array:
    lr, rho, eps = numbers[3:]
    for param, grad, square_avg, acc_delta in _with_weight_decay(
        numbers, parameters, grads, square_avgs, acc_deltas
    ):
        _update_average(square_avg, grad * grad, rho)
        delta = grad * np.sqrt(acc_delta + eps) / np.sqrt(square_avg + eps)
        _update_average(acc_delta, delta * delta, rho)
        param -= lr * delta
    return _UNUSED_RESULT


@_step("square_avgs", "velocities", "grad_avgs")
def rmsprop_step(
    numbers: Array,
    parameters: Arrays,
    grads: Arrays,
    square_avgs: Arrays,
    velocities: Arrays,
    grad_avgs: Arrays,
) -> Array:
    lr, alpha, eps, momentum = numbers[3:]
    for param, grad, square_avg, velocity, grad_avg in _with_weight_decay(
        numbers, parameters, grads, square_avgs, velocities, grad_avgs
    ):
        _update_average(square_avg, grad * grad, alpha)
        if grad_avg is not None:
            _update_average(grad_avg, grad, alpha)
        update = grad / (
            np.sqrt(square_avg if grad_avg is None else square_avg - grad_avg * grad_avg) + eps
        )
        if velocity is not None:
            update = velocity[...] = momentum * velocity + update
        param -= lr * update
    return _UNUSED_RESULT


@_step("prev_grads", "step_sizes")
def rprop_step(
    numbers: Array, parameters: Arrays, grads: Arrays, prev_grads: Arrays, step_sizes: Arrays
) -> Array:
    eta_minus, eta_plus, min_step, max_step = numbers[3:]
    for param, grad, prev_grad, step_size in _with_weight_decay(
        numbers, parameters, grads, prev_grads, step_sizes
    ):
        agreement = grad * prev_grad
        factor = np.select([agreement > 0, agreement < 0], [eta_plus, eta_minus], 1)
        step_size[...] = np.clip(step_size * factor, min_step, max_step)
        prev_grad[...] = np.where(agreement < 0, 0, grad)
        param -= np.sign(prev_grad) * step_size
    return _UNUSED_RESULT


@_step("averages")
def asgd_step(numbers: Array, parameters: Arrays, grads: Arrays, averages: Arrays) -> Array:
    eta, lambd, mu = numbers[3:]
    for param, grad, average in _with_weight_decay(numbers, parameters, grads, averages):
        param -= eta * (lambd * param + grad)
        average[...] = param if mu == 1 else average + mu * (param - average)
    return _UNUSED_RESULT
