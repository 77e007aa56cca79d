"""The warning and the error of both front ends, and the way they find the user's line."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType

import numpy as np

_LIBRARY_FOLDERS = (
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{Path(np.__file__).parent}{os.sep}",
    "<frozen",
)


class EagerWarning(UserWarning):
    """Some code gives the right results, but does not get the speed that was asked for."""


class CaptureError(RuntimeError):
    """A function that was compiled with `fullgraph=True` does not fit in one graph."""


@cache
def _is_user_file(filename: str) -> bool:
    is_standard = filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename
    return not (is_standard or filename.startswith(_LIBRARY_FOLDERS))


def frames_up_to_user() -> Iterator[FrameType]:
    """Returns the running frames, from the innermost up to the first of the user's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = None if _is_user_file(frame.f_code.co_filename) else frame.f_back


def user_line() -> str:
    """Returns the innermost line of the user's code that is running, as "file:number"."""
    # A list of all frames would hold this one too, and that cycle would keep their tensors alive.
    (frame,) = deque(frames_up_to_user(), maxlen=1)
    filename = frame.f_code.co_filename
    return f"{filename}:{frame.f_lineno}" if _is_user_file(filename) else ""
