"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor
from refflow.ops.creation.ranges import arange
from refflow.ops.nn.padding import pad
from refflow.ops.pointwise.complex_numbers import view_as_real
from refflow.ops.rules.transforms import any_true
from refflow.ops.signal.fft import fft, ifft, irfft, rfft
from refflow.ops.signal.fft_primitives import resized

_LEAST_ENVELOPE = 1e-11  # A sample with less total weight than this cannot be recovered.


def _hop(n_fft: int, hop_length: int | None) -> int:
    hop = n_fft // 4 if hop_length is None else hop_length
    if n_fft < 1 or hop < 1:
        raise RuntimeError(f"n_fft ({n_fft}) and hop_length ({hop}) must be positive")
    return hop


def _taper(x: Tensor, n_fft: int, win_length: int | None, window: Tensor | None) -> Tensor:
    """Centres the window, by default of ones, among `n_fft` zeros."""
    length = n_fft if win_length is None else win_length
    if not 0 < length <= n_fft:
        raise RuntimeError(f"win_length must be from 1 to n_fft ({n_fft}), not {length}")
    if window is None:
        window = x.new_ones(length, dtype=x.dtype.to_real())
    if window.shape != (length,):
        raise RuntimeError(
            f"window must be a vector of win_length ({length}), not of shape {tuple(window.shape)}"
        )
    before = (n_fft - length) // 2
    return pad(window, [before, n_fft - length - before])


@op(method=True)
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """Computes the spectrum of a windowed frame every `hop_length` samples.

    The result is (batch, frequency, frame). `center` pads the signal so that frame t is centred on
    sample `t * hop_length`. Without it, the frame starts at that sample, or with `align_to_window`
    its window does.
    """
    if input.ndim not in (1, 2):
        raise RuntimeError(f"input must have 1 or 2 dims, but has shape {tuple(input.shape)}")
    if center and align_to_window is not None:
        raise RuntimeError("align_to_window needs center=False")
    hop, taper = _hop(n_fft, hop_length), _taper(input, n_fft, win_length, window)
    is_complex = input.is_complex() or taper.is_complex()
    if return_complex is None and not is_complex:
        raise RuntimeError("a real input needs return_complex; True is the usual choice")
    if onesided and is_complex:
        raise RuntimeError("onesided needs a real input and a real window")

    x = pad(input.unsqueeze(0), [n_fft // 2] * 2, pad_mode).squeeze(0) if center else input
    if not x.dtype.is_inexact:
        raise RuntimeError(f"input must hold floats or complex numbers, not {x.dtype.name}")
    if n_fft > x.shape[-1]:
        raise RuntimeError(f"n_fft ({n_fft}) exceeds the signal's length ({x.shape[-1]})")
    if align_to_window:
        spare = n_fft - (win_length or n_fft)
        x = pad(x, [spare // 2, spare - spare // 2])
    frames = (x.unfold(-1, n_fft, hop) * taper).contiguous()
    forward = fft if is_complex or onesided is False else rfft
    spectra = forward(frames, norm="ortho" if normalized else None).mT
    return view_as_real(spectra) if return_complex is False else spectra


@op(method=True)
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Recovers the signal whose `stft` is nearest to `input`, truncated or padded to `length`.

    The frames are windowed again, added where they overlap, and divided by the summed squares of
    the windows there. It is an error if that envelope vanishes anywhere.
    """
    if not input.is_complex() or input.ndim not in (2, 3) or not input.numel():
        raise RuntimeError(
            "input must be complex, not empty, and of shape ([batch,] frequency, frame), "
            f"not {input.dtype.name} of shape {tuple(input.shape)}"
        )
    hop, taper = _hop(n_fft, hop_length), _taper(input, n_fft, win_length, window)
    if hop > (win_length or n_fft):
        raise RuntimeError(f"hop_length ({hop}) exceeds win_length ({win_length or n_fft})")
    is_half = input.shape[-2] != n_fft if onesided is None else onesided
    if input.shape[-2] != (bins := n_fft // 2 + 1 if is_half else n_fft):
        raise RuntimeError(f"n_fft {n_fft} needs {bins} frequencies, not {input.shape[-2]}")
    if (is_half and return_complex) or (taper.is_complex() and not return_complex):
        raise RuntimeError(
            "a complex window needs return_complex=True, and that needs a two-sided input"
        )

    inverse = ifft if return_complex else irfft
    frames = inverse(input.mT, n_fft, norm="ortho" if normalized else None)
    signal = _overlap_add(frames * taper, hop)
    envelope = _overlap_add(taper.square().expand(frames.shape[-2:]), hop)
    start = n_fft // 2 if center else 0
    length = signal.shape[-1] - 2 * start if length is None else length
    kept = slice(start, start + length)
    if length < 1 or any_true(envelope[kept].abs() < _LEAST_ENVELOPE):
        raise RuntimeError(f"the windows, {hop} apart, do not cover a signal of length {length}")
    return resized(signal[..., kept] / envelope[kept], signal.ndim - 1, length)


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    *batch, count, size = frames.shape
    places = arange(size + hop * (count - 1), device=frames.device)
    total = frames.new_zeros([*batch, len(places)])
    return total.index_add(-1, places.unfold(0, size, hop).flatten(), frames.flatten(-2))
