"""The class of `torch.__version__`, which checkpoints often record."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any


def _release(version: Any) -> tuple[int, ...]:
    """Returns the leading numbers of "2.13.0+cpu" or of (2, 13), without trailing zeros."""
    text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
    leading = re.match(r"\d+(\.\d+)*", text)
    return tuple(map(int, re.sub(r"(\.0+)+$", "", leading[0]).split("."))) if leading else ()


def _by_release(compare: Callable[[Any, Any], bool]) -> Any:
    return lambda self, other: compare(_release(self), _release(other))


class TorchVersion(str):
    """A string that compares as a version, so that "2.13" is greater than "2.9" and (2, 9)."""

    __slots__ = ()
    __lt__, __le__ = _by_release(operator.lt), _by_release(operator.le)
    __gt__, __ge__ = _by_release(operator.gt), _by_release(operator.ge)
