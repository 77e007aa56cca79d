"""A bool is any non-zero byte: Pillow's masks hold 255, and a view of other data holds anything."""

import io
from dataclasses import replace

import numpy as np
import pytest

import refflow
from refflow.core.dispatch.backend import BackendUnavailableError, load
from refflow.oracle.case import Judged
from refflow.oracle.cases import cases_of, public_ops
from refflow.oracle.targets.backend import BackendTarget

# Some pairs have no bit in common, some add up to 256, and some multiply to it.
TRUE_BYTES = np.uint8([255, 2, 128, 1, 16, 254, 64])


def with_other_bytes(bools, turn=0):
    return np.asarray(bools * np.resize(np.roll(TRUE_BYTES, turn), bools.shape)).view(bool)


def as_bools(input):
    bools = np.asarray(input.base > np.median(input.base))
    return replace(input, base=bools, dtype="bool", requires_grad=False)


def cases_with_bools(op):
    """The op's own, and its first cases with bools in place of all inputs, or of each one."""
    cases = [
        case
        for case in cases_of(op)
        if case.form == op and case.judged is not Judged.LAYOUT and case.rule != "invalid call"
        if case.inputs and all(each.base.size for each in case.inputs.values())
    ]
    yield from (case for case in cases if "bool" in case.dtypes)
    for case in [case for case in cases if set(case.dtypes) <= {"float32", "int64"}][:2]:
        inputs = list(case.inputs.values())
        floats = [each for each in inputs if each.dtype == "float32"]
        for chosen in dict.fromkeys(map(tuple, [inputs, floats or inputs, *zip(inputs)])):
            yield case.with_inputs({each: as_bools(each) for each in chosen})


def observed(outcome):
    arrays = {name: np.asarray(each.array) for name, each in outcome.values.items()}
    return outcome.raised, {
        name: (array.view(np.uint8) != 0 if array.dtype == bool else array).tobytes()
        for name, array in arrays.items()
    }


def depends_on_bytes(target, case):
    expected = target.run(case)
    others = {
        each: replace(each, base=with_other_bytes(each.base, turn))
        for turn, each in enumerate(case.inputs.values())
        if each.dtype == "bool"
    }
    return not expected.raised and observed(target.run(case.with_inputs(others))) != observed(
        expected
    )


def ops_that_depend_on_bytes(ops, *backends):
    targets = [BackendTarget(load(name)) for name in backends]
    return {
        (op, target.backend.name)
        for op in ops
        for case in cases_with_bools(op)
        for target in targets
        if depends_on_bytes(target, case)
    }


@pytest.mark.filterwarnings("ignore")
def test_only_views_as_another_dtype_tell_true_bytes_apart():
    ops = [op for op in public_ops() if op not in ("Tensor.view", "view_copy")]
    assert not ops_that_depend_on_bytes(ops, "reference", "fast")


def test_cuda_kernels_take_any_true_byte():
    try:
        load("cuda")
    except BackendUnavailableError as error:
        pytest.skip(f"{error} (tests/with-standin-gpu provides a stand-in driver)")
    ops = ["bitwise_not", "bitwise_xor", "any", "argsort", "nonzero", "masked_fill"]
    assert not ops_that_depend_on_bytes(ops, "cuda")


def through_a_file(array):
    refflow.save(refflow.from_numpy(array), file := io.BytesIO())
    return refflow.load(io.BytesIO(file.getvalue()))


def viewed(array):
    return refflow.tensor(array.view(np.uint8)).view(refflow.bool)


@pytest.mark.parametrize("backend", ["reference", "fast"])
@pytest.mark.parametrize(
    "make", [refflow.tensor, refflow.from_numpy, refflow.from_dlpack, viewed, through_a_file]
)
def test_a_mask_from_pillow_can_be_inverted_and_compared(make, backend):
    with refflow.set_backend(backend):
        mask = make(np.full((40, 40), 255, np.uint8).view(bool))
        true = refflow.ones(40, 40, dtype=refflow.bool)
        counts = [each.sum().item() for each in (mask, ~mask, mask == true, mask ^ true)]
        assert counts == [1600, 0, 1600, 0]
        for computed in (mask & mask, mask.any(0), mask.amax(1), mask.to(refflow.uint8)):
            assert computed.view(refflow.uint8).unique().tolist() == [1]


def test_a_compiled_chain_takes_any_true_byte():
    a, b = (refflow.from_numpy(with_other_bytes(np.ones(300, bool), turn)) for turn in (0, 1))
    differs = refflow.compile(lambda a, b: (~a | (a ^ b)) | (a != b))
    assert not any(differs(a, b).any() for _ in range(4))
