"""Judges what a program computed for a golden folder."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from refflow.core.tensor import dtypes
from refflow.core.tensor.storage import Array
from refflow.oracle.bounds.elements import rounded, same
from refflow.oracle.bounds.judge import Verdict
from refflow.oracle.bounds.statistics import Limits, partitions
from refflow.oracle.case import carrier
from refflow.oracle.golden import files
from refflow.oracle.golden.files import Stored
from refflow.oracle.outcome import CannotCheckError
from refflow.oracle.reports import documents, source


class Fault(NamedTuple):
    id: str
    op: str
    rule: str
    verdict: Verdict
    detail: str


@dataclass
class Verification:
    passed: int = 0
    faults: list[Fault] = field(default_factory=list)  # The first fault of each failing case.
    suspects: list[Fault] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # The cases for which no output was given.
    strays: list[str] = field(default_factory=list)  # Tensors that belong to no case.


def verify(
    folder: str | os.PathLike[str], outputs: str | os.PathLike[str], any_order: bool = False
) -> Verification:
    """Judges `outputs`, which is a safetensors file or a folder of them.

    If the manifest says so, a suspect result fails as inconclusive, unless `any_order` accepts it.
    """
    folder = Path(folder)
    manifest = files.read_manifest(folder)
    given = _by_case(Path(outputs), folder, _limit(folder, manifest["files"]))
    found = Verification()
    name, golden = "", dict[str, Stored]()
    for case in manifest["cases"]:
        if (theirs := given.pop(case["id"], None)) is None:
            found.missing.append(case["id"])
            continue
        if case["file"] != name:
            name = case["file"]
            if files.digest(folder / name) != manifest["files"][name]:
                raise CannotCheckError(f"{folder / name} is not the file that the manifest lists")
            golden = files.load(folder / name)
        with np.errstate(all="ignore"):
            judged = [
                Fault(case["id"], case["op"], case["rule"], *each)
                for each in _judge(case, golden, theirs)
            ]
        if faults := [each for each in judged if each.verdict.is_fault]:
            found.faults.append(faults[0])
        elif judged and manifest.get("suspects_fail") and not any_order:
            found.faults.append(judged[0]._replace(detail=f"inconclusive: {judged[0].detail}"))
        elif judged:
            found.suspects.append(judged[0])
        else:
            found.passed += 1
    found.strays = [f"{id}/{label}".rstrip("/") for id, theirs in given.items() for label in theirs]
    if len(found.missing) == len(manifest["cases"]):
        example = f", such as {found.missing[0]}/result" if found.missing else ""
        raise CannotCheckError(f"no tensor in {outputs} is named for a case's output{example}")
    return found


def _limit(folder: Path, names: Iterable[str]) -> int:
    """Returns the largest size allowed for the outputs, based on that of the golden files."""
    return files.LARGEST_FILE + sum(min(_size(folder / name), files.LARGEST_FILE) for name in names)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # The error is reported when the file is read.
        return 0


def _by_case(outputs: Path, folder: Path, limit: int) -> dict[str, dict[str, Stored]]:
    if outputs.resolve() == folder.resolve():
        raise CannotCheckError("the outputs must be apart from the golden files")
    cases: dict[str, dict[str, Stored]] = {}
    paths = sorted(outputs.glob(f"*{files.SUFFIX}")) if outputs.is_dir() else [outputs]
    documents.require_at_most(limit, sum(map(_size, paths)), outputs)
    for path in paths:
        for name, tensor in files.load(path).items():
            id, _, label = name.partition("/")
            if cases.setdefault(id, {}).setdefault(label, tensor) is not tensor:
                raise CannotCheckError(f"{name} is in {path} and in another file too")
    return cases


def _judge(
    case: Mapping[str, Any], golden: Mapping[str, Stored], theirs: Mapping[str, Stored]
) -> Iterator[tuple[Verdict, str]]:
    if "error" in theirs or case.get("error"):
        if "error" not in theirs:
            yield Verdict.MISSING_ERROR, "it gave a result, and should have refused"
        elif not case.get("error"):
            yield Verdict.UNEXPECTED_ERROR, theirs["error"].array.tobytes().decode(errors="replace")
        return
    for label, output in case["outputs"].items():
        found = _of_meta(output, theirs.get(label))
        if not found and not output.get("any_values"):
            name, actual = f"{case['id']}/{label}", _values(theirs[label], output["dtype"])
            parts = _parts(golden, name, output)
            if "index_dim" in output:
                actual = _with_our_ties(golden, name, output["index_dim"], parts["truth"], actual)
            found = _of_values(parts, actual, output["dtype"])
            if not found and "noise" in output:
                found = _of_noise(golden, name, output["noise"], parts, actual)
        if found:
            is_gradient = label.endswith(".grad") and found[0].is_fault
            yield Verdict.WRONG_GRADIENT if is_gradient else found[0], label + found[1]


def _stored_shape(output: Mapping[str, Any]) -> tuple[int, ...]:
    return (*output["shape"], *[2] * dtypes.BY_NAME[output["dtype"]].is_complex)


def _of_meta(output: Mapping[str, Any], theirs: Stored | None) -> tuple[Verdict, str] | None:
    if theirs is None:
        return Verdict.WRONG_SHAPE, " is missing"
    if theirs.dtype != (dtype := files.real_dtype(output["dtype"])):
        return Verdict.WRONG_DTYPE, f" is {theirs.dtype}, expected {dtype}"
    if theirs.array.shape != (shape := _stored_shape(output)):
        return Verdict.WRONG_SHAPE, f" has shape {theirs.array.shape}, expected {shape}"
    return None


def _values(tensor: Stored, dtype: str) -> Array:
    return tensor.as_complex() if dtypes.BY_NAME[dtype].is_complex else tensor.array


def _parts(golden: Mapping[str, Stored], name: str, output: Mapping[str, Any]) -> dict[str, Array]:
    """Returns an output's truth, bound, limit and alternative, with defaults for absent ones."""
    truth = golden.get(f"{name}/truth")
    if truth is None or truth.array.shape != _stored_shape(output):
        raise CannotCheckError(f"{name}/truth is not stored as the manifest says")
    parts = {"truth": _values(truth, output["dtype"])}
    parts["also"] = _values(golden.get(f"{name}/also", truth), output["dtype"])
    bound = golden.get(f"{name}/bound", Stored("float64", np.zeros(output["shape"])))
    return parts | {"bound": bound.array, "limit": golden.get(f"{name}/limit", bound).array}


def _with_our_ties(
    golden: Mapping[str, Stored], name: str, dim: int, truth: Array, actual: Array
) -> Array:
    """Replaces an index in `actual` by the true index wherever both select the same score."""
    if (stored := golden.get(f"{name}/scores")) is None or dim >= stored.array.ndim:
        raise CannotCheckError(f"{name}/scores is not stored as the manifest says")
    scores = stored.array
    shape = (*scores.shape[:dim], -1, *scores.shape[dim + 1 :])
    ours, theirs = truth.reshape(shape).astype(np.int64), actual.reshape(shape).astype(np.int64)
    is_valid = ((theirs >= 0) & (theirs < scores.shape[dim])).all(dim, keepdims=True)
    is_valid &= (np.diff(np.sort(theirs, dim), axis=dim) != 0).all(dim, keepdims=True)
    given = np.take_along_axis(scores, np.where(is_valid, theirs, ours), dim)
    wanted = np.take_along_axis(scores, ours, dim)
    is_tied = same(given, wanted)
    if slack := golden.get(f"{name}/slack"):
        is_tied |= np.abs(given - wanted) <= np.take_along_axis(slack.array, ours, dim)
    return np.where((is_valid & is_tied).reshape(truth.shape), truth, actual)


def _of_noise(
    golden: Mapping[str, Stored],
    name: str,
    noise: Mapping[str, Any],
    parts: Mapping[str, Array],
    actual: Array,
) -> tuple[Verdict, str] | None:
    """Tests the norms and the bias of the error, once each element has passed its own bound."""
    truth, error = parts["truth"], actual - parts["truth"]
    unit = float(np.abs(truth[np.isfinite(truth)]).max(initial=0)) or 1.0
    stored = {each.name: golden.get(f"{name}/norm/{each.name}") for each in partitions(truth.shape)}
    norms = {part: limit.array / unit for part, limit in stored.items() if limit is not None}
    octaves = found.array if (found := golden.get(f"{name}/octaves")) else None
    limits = Limits(unit, np.asarray(np.inf), norms, noise["systematic"], noise["bias"], octaves)
    excess = limits.test(
        truth, np.where(np.isfinite(error) & np.isfinite(parts["bound"]), error, 0)
    )
    if excess.ratio <= 1:
        return None
    verdict = Verdict.SUSPECT if noise.get("only_suspect") else Verdict.INACCURATE
    return verdict, f": {excess.describe('it')}"


def _of_values(parts: Mapping[str, Array], actual: Array, dtype: str) -> tuple[Verdict, str] | None:
    truth = parts["truth"]
    wide = np.result_type(truth, np.float64)
    is_right = same(actual, rounded(truth, dtype)) | same(actual, rounded(parts["also"], dtype))
    error = np.abs(actual.astype(wide) - truth.astype(wide))
    if truth.dtype.kind in "iu":  # Large integers that differ may be equal in float64.
        error = np.maximum(error, 1)

    def outside(bound: Array) -> Array:
        furthest = rounded(truth + np.sign(actual.astype(wide)) * bound, dtype)
        overflows = np.isinf(actual) & (furthest == actual)
        return np.asarray(~(is_right | (error <= bound) | np.isinf(bound) | overflows))

    for verdict, bound in (
        (Verdict.WRONG_VALUE, parts["limit"]),
        (Verdict.SUSPECT, parts["bound"]),
    ):
        if (wrong := outside(bound)).any():
            excess = np.where(wrong, np.nan_to_num(error / bound, nan=np.inf, posinf=np.inf), -1)
            at = tuple(map(int, np.unravel_index(np.argmax(excess), wrong.shape)))
            wanted, found = (
                source.shortest(np.asarray(each[at]).astype(carrier(dtype)))
                for each in (rounded(truth, dtype), actual)
            )
            margin = f" ± {bound[at]:.2g}" if bound[at] else ""
            others = f" ({wrong.sum():,} of {wrong.size:,} elements)" if wrong.size > 1 else ""
            return (
                verdict,
                f"{list(at) if at else ''} is {found}, expected {wanted}{margin}{others}",
            )
    return None
