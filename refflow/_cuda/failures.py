"""Errors that a kernel finds in its data, such as a zero divisor.

A kernel cannot raise, and a trap would leave the context unusable. So it writes a number to a word
on the GPU and carries on, and the host looks at that word when it next waits for the GPU anyway.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from refflow._cuda.memory import Buffer

_messages: dict[int, tuple[type[Exception], str]] = {}  # by number; 0 means that all is well
_unchecked = False


@cache
def _word() -> Buffer:
    word = Buffer(16)
    word.write(np.zeros(2, np.int64))
    return word


@cache
def register(message: str, kind: type[Exception] = RuntimeError) -> tuple[int, int]:
    """Where a kernel is to write, and what, to have `message` raised. As `Failure` in CUDA."""
    number = len(_messages) + 1
    _messages[number] = kind, message
    return _word().address, number


def expect() -> None:
    """Says that a kernel which can fail has been launched."""
    global _unchecked
    _unchecked = True


def check() -> None:
    """Raises the error of a kernel that has failed since the last check."""
    global _unchecked
    if not _unchecked:
        return
    _unchecked = False
    number = np.zeros(2, np.int64)
    _word().read(number)
    if number[0]:
        _word().write(np.zeros(2, np.int64))
        kind, message = _messages[int(number[0])]
        raise kind(message.replace("{value}", str(number[1])))
