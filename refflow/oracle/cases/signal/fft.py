"""Cases for Fourier transforms and windows."""

from __future__ import annotations

from typing import Any

from refflow.oracle.case import Case, Named, call
from refflow.oracle.cases.inputs import FLOATS, LONG, Draw, cycle, given
from refflow.oracle.cases.rules import (
    PLAIN,
    Cases,
    cases,
    invalid,
    parameters,
    rule,
    varied,
    with_gradients,
)

_DTYPES = ("float32", "float64", "float16", "int64", "bool", "complex64", "complex128")
_NORMS = ("forward", "ortho", "backward")


def _transforms(*suffixes: str) -> str:
    names = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    return " ".join(f"fft.{name}{suffix}" for name in names for suffix in suffixes)


def _signals(draw: Draw, op: str) -> Draw:
    """Returns a source of inputs that are complex if the op accepts that."""
    return draw if op.startswith(("fft.rfft", "fft.ihfft")) else draw.but("complex64")


@cases(_transforms(""))
def _along_one_dim(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 4)), _DTYPES)
    draw = _signals(draw, op)
    yield from with_gradients(
        "options", draw, lambda d: [call(d(4, 2, 3), n, 0) for n in (None, 1, 2, 3, 9)]
    )
    yield from with_gradients("norm", draw, lambda d: [call(d(5), norm=norm) for norm in _NORMS])
    yield from rule("0-d and 0-size", call(draw(2, 0), 3), call(draw(2, 0)), call(draw()))
    yield from rule("no signals", call(draw(0, 4)))
    yield from rule("one element", call(draw(3, 1)))
    yield from rule("large offset", call(draw(2, 33, mean=3000)))
    yield from rule("long", call(draw(1024)), call(draw(LONG)), call(cycle([1, -1, 0], (360,))))
    yield from invalid(call(draw(3), 0), call(draw(3), -1), call(draw(3), dim=1))
    yield from invalid(call(draw(3), norm="none"))


@cases(_transforms("2", "n"))
def _along_several_dims(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 4)), ("float32", "float64", "complex64"))
    draw = _signals(draw, op)
    choices: list[dict[str, Any]] = [
        {"s": (5, 3)},
        {"s": (-1, 6), "dim": (2, 0), "norm": "ortho"},
        {"s": (2, -1), "norm": "forward"},
        {"dim": (1,)},
        {"dim": (2, 1, 0)},
    ]
    yield from with_gradients("options", draw, lambda d: [call(d(2, 3, 4), **o) for o in choices])
    yield from rule("0-d and 0-size", call(draw()), call(draw(2, 0)), call(draw(2, 3), dim=()))
    yield from invalid(call(draw(2, 3), dim=(1, -1)), call(draw(2, 3), (2, 2, 2)))
    yield from invalid(call(draw(2, 3), (2, 0)), call(draw(2, 3), dim=(0, 2)))


@cases("fft.fftshift fft.ifftshift")
def _shift(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 5)), _DTYPES)
    yield from rule("each dim", *(call(draw(3, 4, 5), dim) for dim in (0, -1, (2, 1))))
    yield from rule("0-d and 0-size", call(draw()), call(draw(0, 3)))
    yield from invalid(call(draw(3), 1), call(draw(3), ()))


def _in_each_dtype(made: Case) -> Cases:
    for dtype in (*FLOATS, "int64"):
        yield made.but(rule="dtypes", kwargs={**made.kwargs, "dtype": Named(dtype)})
    yield made.but(rule="options", kwargs={**made.kwargs, "requires_grad": True})


@cases("fft.fftfreq fft.rfftfreq")
def _frequencies(draw: Draw, op: str) -> Cases:
    yield from rule(PLAIN, call(8), call(7, 0.1))
    yield from rule("0-d and 0-size", call(0), call(1), call(2))
    yield from _in_each_dtype(call(5, d=3.0))
    yield from invalid(call(-4))


_WINDOW_OPTIONS: dict[str, list[Any]] = {
    "alpha": [0.7],
    "beta": [0.0, 0.3, 30.0, -1.0],
    "std": [2.5, 0.0],
    "tau": [2.5, 0.0],
    "center": [1.5],
    "a": [[0.5], [], 0.5],
}


@cases("hann_window hamming_window blackman_window bartlett_window kaiser_window")
@cases(
    " ".join(
        f"signal.windows.{name}"
        for name in (
            *("hann", "hamming", "general_hamming", "blackman", "nuttall", "general_cosine"),
            *("bartlett", "kaiser", "cosine", "gaussian", "exponential"),
        )
    )
)
def _window(draw: Draw, op: str) -> Cases:
    known = parameters(op)
    needed = {"a": [0.4, 0.5, -0.1]} if "a" in known else {}
    yield from rule(PLAIN, call(8, **needed))
    yield from _in_each_dtype(call(9, **needed))
    yield from invalid(call(-1, **needed))
    for flag in (True, False):
        usual: dict[str, Any] = {"sym" if "sym" in known else "periodic": flag, **needed}
        yield from rule("lengths", *(call(length, **usual) for length in (0, 1, 2, 7, 400)))
        for name in sorted(known.keys() & _WINDOW_OPTIONS.keys()):
            # PyTorch's `hamming_window` takes a beta only after an alpha.
            before = usual | ({"alpha": 0.6} if op == "hamming_window" else {})
            yield from rule(
                "options", *(call(6, **before | {name: v}) for v in _WINDOW_OPTIONS[name])
            )


@cases("stft")
def _stft(draw: Draw, op: str) -> Cases:
    def of(x: Any, n_fft: int = 6, hop: int | None = 2, **options: Any) -> Case:
        return call(x, n_fft, hop, **{"return_complex": True} | options)

    yield from varied(draw, lambda draw: of(draw(2, 11), window=draw(6)), _DTYPES)
    choices: list[dict[str, Any]] = [
        {"center": False},
        {"pad_mode": "constant", "normalized": True},
        {"onesided": False, "win_length": 3},
        {"return_complex": False},
        {"center": False, "win_length": 4, "align_to_window": True},
    ]
    yield from with_gradients("options", draw, lambda d: [of(d(13), **o) for o in choices])
    yield from rule("options", of(draw(30), 9, None), of(draw(9), window=draw.but("complex64")(6)))
    yield from invalid(call(draw(9), 4), of(draw(2, 2, 9)), of(draw(9), 6, 0), of(draw(3)))
    yield from invalid(of(draw(5), center=False), of(draw(9), window=draw(5)))
    yield from invalid(of(draw(9), win_length=7), of(draw(9), align_to_window=True))
    yield from invalid(of(draw.but("complex64")(9), onesided=True))


@cases("istft")
def _istft(draw: Draw, op: str) -> Cases:
    def taper(draw: Draw, length: int = 6) -> Any:
        real = "float64" if draw.dtype == "complex128" else "float32"
        return draw.but(real).uniform((length,), 0.5, 1)

    spectra = draw.but("complex64")
    yield from varied(
        spectra, lambda d: call(d(2, 4, 3), 6, 2, window=taper(d)), ("complex64", "complex128")
    )
    yield from rule("gradient", call(draw.but("complex128", grad=True)(4, 3), 6, 2))
    choices: list[dict[str, Any]] = [
        {"center": False},
        {"normalized": True, "length": 5},
        {"length": 20},
        {"win_length": 4, "window": taper(draw, 4)},
    ]
    yield from with_gradients(
        "options", spectra, lambda d: [call(d(4, 5), 6, 2, **o) for o in choices]
    )
    yield from rule("options", call(spectra(6, 5), 6), call(spectra(4, 5), 7, 3))
    yield from rule("options", call(spectra(6, 5), 6, window=taper(draw), return_complex=True))
    yield from invalid(call(draw(4, 5), 6), call(spectra(5, 5), 6), call(spectra(4, 5), 6, 7))
    yield from invalid(call(spectra(4, 0), 6), call(spectra(4, 5), 6, return_complex=True))
    yield from invalid(call(spectra(4, 5), 6, 3, window=given([0, 0, 1, 1, 0, 0])))
