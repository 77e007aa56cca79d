"""The C and CUDA kernels against the reference. Each test fails unless every kernel really ran."""

import pytest

import refflow
from refflow import oracle
from refflow._cuda.kernels.templates.procedures import Procedure
from refflow.core.dispatch.backend import BackendUnavailableError, load
from refflow.ops import fusions, optimizer_steps, tensor_lists
from refflow.ops.nn import padding, resampling, seeded_dropout
from refflow.ops.sparse import products


def is_judged_elsewhere(primitive):
    """No case communicates, or is sparse, a step, a clipping or a fusion. GPU draws are off."""
    elsewhere = products, optimizer_steps, tensor_lists, fusions, seeded_dropout
    modules = [each.__name__ for each in elsewhere]
    return primitive.effect is not None or primitive.body.__module__ in modules


def is_judged_elsewhere_when_large(primitive):
    """A table has no blocks or threads, and test_resampling.py has the other two."""
    is_table = primitive.is_decomposition and not primitive.operands
    return (
        is_table
        or primitive in (padding._constant_pad, resampling._resample_backward)
        or is_judged_elsewhere(primitive)
    )


def assert_kernels_are_right(name, keep, is_exempt=is_judged_elsewhere):
    report = oracle.check(name, in_process=True, keep=keep)
    assert not report.findings, "\n".join(map(str, report.findings))
    registered = {each.name for each in load(name).kernels if not is_exempt(each)}
    assert registered - report.kernels.keys() == set(), "no case reached these kernels"


@pytest.fixture
def three_threads():
    """So that large cases are split, and unevenly, whatever the machine."""
    before = refflow.get_num_threads()
    refflow.set_num_threads(3)
    yield
    refflow.set_num_threads(before)


def reaches_kernels_its_own_way(case):
    """Other names for an op, and calls that it refuses, are settled above every backend."""
    writes = case.form.endswith("_") and not case.form.endswith("__")
    return (case.form == case.op or writes) and case.rule != "invalid call"


def test_the_c_kernels_are_right_on_edge_cases():
    assert_kernels_are_right(
        "fast",
        lambda case: reaches_kernels_its_own_way(case) and "large" not in case.rule.split(", "),
    )


def test_the_c_kernels_are_right_in_blocks_and_on_threads(three_threads):
    assert_kernels_are_right(
        "fast", lambda case: "large" in case.rule.split(", "), is_judged_elsewhere_when_large
    )


_LAYERS = """
    max_pool2d avg_pool2d interpolate layer_norm batch_norm group_norm embedding
    nll_loss cross_entropy mse_loss smooth_l1_loss scaled_dot_product_attention
    gelu silu mish logsigmoid softplus elu leaky_relu hardtanh softshrink hardsigmoid hardswish
"""
WITH_BACKWARD_KERNELS = (
    *("conv1d", "lstm", "gru", "rnn_tanh", "softmax", "log_softmax", "rms_norm", "tanh", "sigmoid"),
    *(f"nn.functional.{name}" for name in _LAYERS.split()),
)
WITH_KERNELS_OF_THEIR_OWN = {
    ("median", "all dims"),
    ("sgn", "conjugated"),
    ("unique", "examples"),
    ("multinomial", "examples"),
    ("nn.functional.embedding", "options"),
    ("nn.functional.embedding_bag", "modes"),
}


def needs_few_cuda_variants(case):
    """Each dtype and layout is a kernel to compile, so most ops get only float32."""
    if case.form != case.op:
        return False
    is_backward = case.op in WITH_BACKWARD_KERNELS and case.rule == "gradient"
    if is_backward or (case.op, case.rule) in WITH_KERNELS_OF_THEIR_OWN:
        return set(case.dtypes) <= {"float32", "complex64", "int64", "bool"}
    if case.op in ("sub", "amax"):  # one op stands for each template
        return case.rule != "gradient" and not case.rule.startswith("promotion")
    if case.op == "relu" or case.op.startswith("bitwise"):
        return case.rule in ("plain", "gradient at kinks and zeros", "integer zeros")
    rules = ("plain", "NaN, infinities and zeros", "tiny and huge", "a range of values", "ties")
    if case.op in ("gcd", "lcm", "nn.functional.one_hot"):
        return set(case.dtypes) == {"int64"}
    has_indices = set(case.dtypes) == {"float32", "int64"}
    return case.rule in rules and (has_indices or set(case.dtypes) <= {"float32", "bool"})


def is_judged_elsewhere_on_cuda(primitive):
    """tests/cuda_backend has NVIDIA's libraries, and the sizes that these two kernels need."""
    is_procedure = isinstance(load("cuda").kernels[primitive], Procedure)
    needs_sizes = primitive.name in ("topk_indices", "repeat_pixels")
    return is_procedure or needs_sizes or is_judged_elsewhere(primitive)


def test_the_cuda_kernels_are_right_on_edge_cases():
    try:
        load("cuda")
    except BackendUnavailableError as error:
        pytest.skip(f"{error} (tests/with-standin-gpu provides a stand-in driver)")
    with refflow.set_backend("cuda", exact_rng=False):  # The oracle must ask for it by itself.
        assert_kernels_are_right("cuda", needs_few_cuda_variants, is_judged_elsewhere_on_cuda)
