"""The modules of PyTorch 2.13 and their members, as `scripts/list_torch_names.py` wrote them.

The first line of the file lists the modules that a function of the same name hides, such as
`torch.autograd.gradcheck`. Every other line has a module's name, a tab, and a JSON object that maps
each member to one of these entries:

- a string, which is the kind of an object that is defined there, such as "class" or "function";
- `[module, name]`, for a second name of an object that is defined elsewhere;
- `{"module": name}`, for a module;
- `{"value": constant}`, for None, a number or a short string.
"""

from __future__ import annotations

import gzip
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

Home = tuple[str, str]
"""The module that defines an object, and the object's name in it."""


@cache
def _read() -> tuple[list[str], dict[str, str]]:
    text = gzip.decompress(Path(__file__).with_name("torch_names.gz").read_bytes()).decode()
    hidden, *lines = text.split("\n")
    return json.loads(hidden), dict(line.split("\t") for line in lines)


def hidden_modules() -> list[str]:
    return _read()[0]


def modules() -> Mapping[str, object]:
    return _read()[1]


@cache
def members(module: str) -> dict[str, Any]:
    """Returns the entries of a module. Each line is parsed only when it is first needed."""
    found: dict[str, Any] = json.loads(_read()[1].get(module, "{}"))
    return found


def home(module: str, name: str) -> Home:
    entry = members(module).get(name)
    return (entry[0], entry[1]) if isinstance(entry, list) else (module, name)


def is_pytorchs(module: str) -> bool:
    return module.partition(".")[0] in ("torch", "functorch")
