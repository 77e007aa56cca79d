"""The recursive filters of torchaudio's extension, which SciPy computes on the host."""

from __future__ import annotations

import numpy as np

import refflow
from refflow.compat import absent
from refflow.compat.supplied.operators import Kernel
from refflow.core.lazy_imports import scipy
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array

_DC_BLOCKER_POLE = 0.995


def _values(x: Tensor) -> Array:
    return x.detach().double().numpy(force=True)


def _lfilter_core_loop(signal: Tensor, flipped: Tensor, padded_output: Tensor) -> Tensor:
    """Applies each channel's feedback coefficients, and writes the result after the padding."""
    samples, feedback = _values(signal), _values(flipped)[:, ::-1]
    for channel, coefficients in enumerate(feedback):
        filtered = scipy.signal.lfilter([1.0], [1.0, *coefficients[1:]], samples[:, channel])
        padded_output[:, channel, feedback.shape[1] - 1 :] = refflow.from_numpy(filtered)
    return padded_output


def _overdrive_core_loop(
    waveform: Tensor, distorted: Tensor, last_in: Tensor, last_out: Tensor, output: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Removes the constant part of the distorted signal, and mixes it with the original."""
    if refflow.is_grad_enabled() and waveform.requires_grad:
        absent.refuse("the gradient of torchaudio's overdrive")
    state = _values(_DC_BLOCKER_POLE * last_out - last_in)[:, np.newaxis]
    blocked, _ = scipy.signal.lfilter([1, -1], [1, -_DC_BLOCKER_POLE], _values(distorted), zi=state)
    wet = refflow.from_numpy(blocked).to(output.device)
    output.copy_(0.5 * waveform + 0.75 * wet)
    return last_in.copy_(distorted[:, -1]), last_out.copy_(wet[:, -1]), output


QUERIES: dict[str, Kernel] = {
    "_torchaudio::cuda_version": lambda: None,
    "_torchaudio::is_align_available": lambda: False,
}
OPS: dict[str, Kernel] = {
    "torchaudio::_lfilter_core_loop": _lfilter_core_loop,
    "torchaudio::_overdrive_core_loop": _overdrive_core_loop,
}
