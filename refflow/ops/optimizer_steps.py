"""One step of each elementwise optimizer, for many parameters at once.

Each primitive takes `numbers`, a float64 vector of all that may change from step to step, then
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

_NOTHING = np.zeros(())


def _step(*buffers: str) -> Callable[[Body], Primitive]:
    return primitive(Rounding.POINTWISE, mutates=("parameters", *buffers))


def _each(numbers: Array, parameters: Arrays, grads: Arrays, *buffers: Arrays) -> Iterator[Any]:
    """Each parameter with the slope to descend, and its buffers. All steps begin alike.

    The first three numbers are the gradient's sign, the weight decay that joins the gradient, and
    the factor by which decoupled weight decay shrinks the parameter.
    """
    sign, decay, shrink = numbers[:3]
    for p, grad, *own in zip_longest(parameters, grads, *buffers):
        slope = sign * grad + decay * p if decay else sign * grad
        p *= shrink
        yield p, slope, *own


def _track(mean: Array, latest: Array, beta: float) -> None:
    """Moves an exponential moving average."""
    mean[...] = beta * mean + (1 - beta) * latest


@_step("velocities")
def sgd_step(
    numbers: Array, parameters: Arrays, grads: Arrays, velocities: Arrays, *, nesterov: bool
) -> Array:
    lr, momentum, dampening = numbers[3:]
    for p, g, velocity in _each(numbers, parameters, grads, velocities):
        if velocity is not None:
            velocity[...] = momentum * velocity + (1 - dampening) * g
            g = g + momentum * velocity if nesterov else velocity
        p -= lr * g
    return _NOTHING


@_step("means", "squares", "peaks")
def adam_step(
    numbers: Array, parameters: Arrays, grads: Arrays, means: Arrays, squares: Arrays, peaks: Arrays
) -> Array:
    """Kingma and Ba (2015). With `peaks` it is AMSGrad, of Reddi and others (2018)."""
    lr, beta1, beta2, eps, correction1, correction2 = numbers[3:]
    for p, g, m, v, peak in _each(numbers, parameters, grads, means, squares, peaks):
        _track(m, g, beta1)
        _track(v, g * g, beta2)
        if peak is not None:
            v = np.maximum(peak, v, out=peak)
        p -= lr * (m / correction1) / (np.sqrt(v / correction2) + eps)
    return _NOTHING


@_step("means", "norms")
def adamax_step(
    numbers: Array, parameters: Arrays, grads: Arrays, means: Arrays, norms: Arrays
) -> Array:
    lr, beta1, beta2, eps, correction = numbers[3:]
    for p, g, m, u in _each(numbers, parameters, grads, means, norms):
        _track(m, g, beta1)
        u[...] = np.maximum(beta2 * u, abs(g) + eps)
        p -= lr * (m / correction) / u
    return _NOTHING


@_step("means", "squares")
def nadam_step(
    numbers: Array, parameters: Arrays, grads: Arrays, means: Arrays, squares: Arrays
) -> Array:
    lr, beta1, beta2, eps, of_slope, of_mean, correction = numbers[3:]
    for p, g, m, v in _each(numbers, parameters, grads, means, squares):
        _track(m, g, beta1)
        _track(v, g * g, beta2)
        p -= lr * (of_slope * g + of_mean * m) / (np.sqrt(v / correction) + eps)
    return _NOTHING


@_step("means", "squares")
def radam_step(
    numbers: Array, parameters: Arrays, grads: Arrays, means: Arrays, squares: Arrays
) -> Array:
    """`rectifier` is zero while too few steps have been seen to trust the variance."""
    lr, beta1, beta2, eps, correction, rectifier = numbers[3:]
    for p, g, m, v in _each(numbers, parameters, grads, means, squares):
        _track(m, g, beta1)
        _track(v, g * g, beta2)
        p -= lr * (m / correction) * (rectifier / (np.sqrt(v) + eps) if rectifier else 1)
    return _NOTHING


@_step("sums")
def adagrad_step(numbers: Array, parameters: Arrays, grads: Arrays, sums: Arrays) -> Array:
    lr, eps = numbers[3:]
    for p, g, total in _each(numbers, parameters, grads, sums):
        total += g * g
        p -= lr * g / (np.sqrt(total) + eps)
    return _NOTHING


@_step("squares", "moves")
def adadelta_step(
    numbers: Array, parameters: Arrays, grads: Arrays, squares: Arrays, moves: Arrays
) -> Array:
    lr, rho, eps = numbers[3:]
    for p, g, v, u in _each(numbers, parameters, grads, squares, moves):
        _track(v, g * g, rho)
        delta = g * np.sqrt(u + eps) / np.sqrt(v + eps)
        _track(u, delta * delta, rho)
        p -= lr * delta
    return _NOTHING


@_step("squares", "velocities", "means")
def rmsprop_step(
    numbers: Array,
    parameters: Arrays,
    grads: Arrays,
    squares: Arrays,
    velocities: Arrays,
    means: Arrays,
) -> Array:
    lr, alpha, eps, momentum = numbers[3:]
    for p, g, v, velocity, m in _each(numbers, parameters, grads, squares, velocities, means):
        _track(v, g * g, alpha)
        if m is not None:
            _track(m, g, alpha)
        move = g / (np.sqrt(v if m is None else v - m * m) + eps)
        if velocity is not None:
            move = velocity[...] = momentum * velocity + move
        p -= lr * move
    return _NOTHING


@_step("previous", "sizes")
def rprop_step(
    numbers: Array, parameters: Arrays, grads: Arrays, previous: Arrays, sizes: Arrays
) -> Array:
    slower, faster, smallest, largest = numbers[3:]
    for p, g, last, size in _each(numbers, parameters, grads, previous, sizes):
        agreement = g * last
        factor = np.select([agreement > 0, agreement < 0], [faster, slower], 1)
        size[...] = np.clip(size * factor, smallest, largest)
        last[...] = np.where(agreement < 0, 0, g)
        p -= np.sign(last) * size
    return _NOTHING


@_step("averages")
def asgd_step(numbers: Array, parameters: Arrays, grads: Arrays, averages: Arrays) -> Array:
    eta, lambd, mu = numbers[3:]
    for p, g, average in _each(numbers, parameters, grads, averages):
        p -= eta * (lambd * p + g)
        average[...] = p if mu == 1 else average + mu * (p - average)
    return _NOTHING
