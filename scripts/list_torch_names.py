"""Writes `refflow/compat/torch_names.gz`, the catalog of PyTorch's modules and their members.

Run it with the release of PyTorch that refflow follows. `refflow/compat/catalog.py` describes the
format. A module that cannot be imported here, or that acts when it is imported, is parsed instead.
"""

import ast
import gzip
import importlib
import inspect
import json
import re
import sys
import typing
import warnings
from pathlib import Path
from types import ModuleType

import torch

TARGET = Path(__file__).resolve().parents[1] / "refflow" / "compat" / "torch_names.gz"
ONLY_PARSED = re.compile(
    r"__main__|examples?\b|testing\._internal|benchmark|vendored|serialized_patterns|\.show_pickle"
)


def source_files():
    for package in "torch", "functorch":
        root = Path(torch.__file__).parents[1]
        for path in sorted((root / package).rglob("*.py")):
            parts = path.relative_to(root).with_suffix("").parts
            if all(part.isidentifier() for part in parts) and "py312" not in path.name:
                yield ".".join(parts).removesuffix(".__init__"), path


def members_of(module):
    found = {}
    wrapped = vars(module).get("m")  # Some of `torch.backends` forward to the real module.
    inner = dir(wrapped) if isinstance(wrapped, ModuleType) else []
    for name in {*vars(module), *dir(module), *inner}:
        if name.isidentifier() and not name.startswith("__"):
            try:
                found[name] = getattr(module, name)
            except Exception:
                continue
    return found


def parsed_members(path):
    found = {}
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.ClassDef):
            found[node.name] = "class"
        elif isinstance(node, ast.FunctionDef):
            found[node.name] = "function"
        elif isinstance(node, ast.ImportFrom):
            found |= {each.asname or each.name: "object" for each in node.names if each.name != "*"}
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found |= {each.id: "object" for each in targets if isinstance(each, ast.Name)}
    return {name: kind for name, kind in found.items() if not name.startswith("__")}


def is_constant(value):
    """Longer strings are prose or paths, which do not belong in the catalog."""
    if type(value) is str:
        return re.fullmatch(r"[\w.:-]{0,40}", value) is not None
    return value is None or type(value) in (bool, int, float)


def kind_of(value):
    if isinstance(value, type):
        bases = {Warning: "warning", BaseException: "exception", type: "metaclass"}
        return next((kind for base, kind in bases.items() if issubclass(value, base)), "class")
    if isinstance(value, typing.TypeVar):
        return "typevar"
    if type(value) in (dict, list, set):
        return type(value).__name__
    return "function" if inspect.isroutine(value) else "object"


def definition(value):
    """Returns the module and the name under which Python code defined a class or a function."""
    try:
        module, name = value.__module__, value.__name__
        found = vars(sys.modules[module]).get(name)
    except Exception:
        return None
    return (module, name) if found is value and not re.match(r"torch\._C\b", module) else None


def preference(path):
    module, name = path
    return "._" in module, name.startswith("_"), module.count("."), module, name


def main():
    warnings.simplefilter("ignore")
    files, catalog = dict(source_files()), {}
    for name, path in files.items():
        try:
            if not ONLY_PARSED.search(name):
                importlib.import_module(name)
        except Exception as error:
            print(f"{name} is parsed: {error!r:.80}")
        catalog[name] = parsed_members(path)
    loaded = {
        name: members_of(module)
        for name, module in sorted(sys.modules.items())
        if re.match(r"(func)?torch\b", name) and not re.match(r"torch\.(ops|classes|_VF)\b", name)
    }
    paths = {}
    for module, members in loaded.items():
        for name, value in members.items():
            paths.setdefault(id(value), []).append((module, name))
    homes = {key: min(found, key=preference) for key, found in paths.items()}
    module_names = {id(sys.modules[name]): name for name in sorted(loaded, reverse=True)}
    module_names[id(torch.ops)] = "torch.ops"

    def entry(module, name, value):
        if issubclass(type(value), ModuleType):
            is_child = sys.modules.get(f"{module}.{name}") is value
            known = f"{module}.{name}" if is_child else module_names.get(id(value), value.__name__)
            return {"module": known}
        if is_constant(value):  # A flag of PyTorch's build must not claim a feature for refflow.
            return {"value": False if value is True else value}
        home = definition(value) or homes[id(value)]
        return kind_of(value) if home == (module, name) else list(home)

    for module, members in loaded.items():
        catalog[module] = {name: entry(module, name, value) for name, value in members.items()}
    for name in list(catalog):  # These are folders without an `__init__.py`.
        while (name := name.rpartition(".")[0]) and name not in catalog:
            catalog[name] = {}
    for op in torch._C._dispatch_get_all_op_names():
        namespace, name = op.partition(".")[0].split("::")
        catalog.setdefault(f"torch.ops.{namespace}", {})[name] = "function"

    hidden = [
        name
        for name in catalog
        for parent, _, last in [name.rpartition(".")]
        if isinstance(catalog.get(parent, {}).get(last), list) and parent in loaded
    ]
    lines = [f"{name}\t{compact(members)}" for name, members in sorted(catalog.items())]
    text = "\n".join([compact(sorted(hidden)), *lines])
    TARGET.write_bytes(gzip.compress(text.encode(), mtime=0))
    print(f"{len(catalog):,} modules, {sum(map(len, catalog.values())):,} names")


def compact(value):
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


if __name__ == "__main__":
    main()
