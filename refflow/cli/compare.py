"""The `refflow compare` command."""

from __future__ import annotations

import copy
import importlib.util
import runpy
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import refflow
from refflow import oracle
from refflow.cli import options
from refflow.cli.options import CLEAN, FAULTS
from refflow.oracle import CannotCheckError
from refflow.oracle.models.comparing import PASSED
from refflow.oracle.outcome import Raised
from refflow.oracle.reports import documents, layers_page
from refflow.oracle.reports.escaping import one_line, visible

_MODEL = (
    "A Python file that defines `model` and `inputs`, or KernelBench's `Model`, `get_inputs` and "
    "`get_init_inputs`."
)
_OTHER = (
    "An `.onnx` file; a Python file that defines `model` or `ModelNew`; `FILE.py:NAME`; "
    "`inductor`; or a device or dtype, such as `cuda` or `bfloat16`."
)
_DTYPES = ("float16", "bfloat16", "float32", "float64")


def compare(
    model: Annotated[str, typer.Argument(help=_MODEL, show_default=False)],
    other: Annotated[str, typer.Argument(help=_OTHER, show_default=False)],
    html_file: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Write a page to browse here.")
    ] = None,
    tf32: Annotated[bool, typer.Option("--tf32", help="Allow TF32 in matrix products.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the files' weights and inputs.")] = 0,
) -> None:
    """Find the first layer in which a second implementation of a model is wrong.

    Exits with 0 when no layer is wrong, 1 when one is, and 2 when they cannot be compared.
    """
    with options.reporting_errors("compare"):
        reference, names = _model_of(model, "Model", {}, seed)
        if "inputs" not in names and "get_inputs" not in names:
            raise CannotCheckError(f"{model} must define `inputs` or `get_inputs`")
        inputs = names["inputs"] if "inputs" in names else names["get_inputs"]()
        inputs = inputs if isinstance(inputs, tuple | list) else [inputs]
        if not hasattr(reference, "named_modules"):
            raise CannotCheckError(f"the model in {model} is not a module")
        second = _second(other, reference, names, seed)
        found = oracle.compare(reference, second, *inputs, profile=oracle.Profile(tf32=tf32))
        width = max(len(each.name) for each in found.layers)
        for layer in found.layers:
            note = f"{layer.used:.0%} of its bound" if layer.status == PASSED else layer.message
            line = f"{layer.name:{width}}  {layer.status:10}  {note.splitlines()[0]}"
            typer.echo(one_line(line))
        typer.echo(f"\n{one_line(found.summary)}")
        if found.first_wrong:
            typer.echo(visible(found.first_wrong.message))
        if html_file:
            documents.write(html_file, layers_page.render(found, f"{model} and {other}"))
    raise typer.Exit(FAULTS if found.first_wrong else CLEAN)


def _second(other: str, reference: Any, names: dict[str, Any], seed: int) -> Any:
    if other.endswith(".onnx"):
        if not Path(other).is_file():
            raise CannotCheckError(f"there is no file {other}")
        return other
    if other.endswith(".py") or ".py:" in other:
        return _model_of(other, "ModelNew", names, seed)[0]
    framework = refflow if isinstance(reference, refflow.nn.Module) else sys.modules["torch"]
    twin = copy.deepcopy(reference)
    if other == "inductor" and framework is not refflow:
        return framework.compile(twin)
    try:
        return twin.to(getattr(framework, other) if other in _DTYPES else other)
    except Exception as error:
        raise CannotCheckError(f"cannot move the model to {other!r}: {Raised.of(error)}") from None


def _model_of(
    spec: str, class_name: str, inherited: dict[str, Any], seed: int
) -> tuple[Any, dict[str, Any]]:
    """Runs a user's file, and returns its model in evaluation mode, and all that it defines."""
    path, _, name = spec.rpartition(":") if ".py:" in spec else (spec, "", "")
    if not Path(path).is_file():
        raise CannotCheckError(f"there is no file {path}")
    sys.path.insert(0, str(Path(path).resolve().parent))  # Python does so for a script too.
    try:
        if importlib.util.find_spec("torch"):
            importlib.import_module("torch")  # It must be loaded before it can be seeded.
        _seed(seed)
        names = runpy.run_path(path)
        found = names.get(name) if name else names.get("model", names.get(class_name))
        if isinstance(found, type):
            _seed(seed)
            found = found(*{**inherited, **names}.get("get_init_inputs", list)())
    except (Exception, SystemExit) as error:
        raise CannotCheckError(f"cannot load {path}: {Raised.of(error)}") from None
    if found is None:
        raise CannotCheckError(f"{path} must define `{name or 'model'}`")
    return found.eval() if hasattr(found, "eval") else found, names


def _seed(seed: int) -> None:
    for framework in filter(None, (refflow, sys.modules.get("torch"))):
        framework.manual_seed(seed)
