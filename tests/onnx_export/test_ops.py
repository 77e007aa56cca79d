"""Every public op, on the oracle's cases: it matches in ONNX Runtime, or else it is refused."""

import os
import random
import warnings
from fnmatch import fnmatchcase

import numpy as np
import pytest
from exported import Exported, assert_close
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel, RuntimeException

import refflow
from refflow.core.dispatch.backend import current_backend
from refflow.core.trees import tree_leaves, tree_map
from refflow.onnx import OnnxExporterError
from refflow.oracle.case import Input, Judged, Named
from refflow.oracle.cases import cases_of, public_ops
from refflow.oracle.targets.backend import BackendTarget

IS_THOROUGH = bool(os.environ.get("REFFLOW_ALL_CASES"))  # as in `make test-all`
EACH_RULE, EACH_OP = (3, None) if IS_THOROUGH else (1, 4)
SIZES = 1, 2, 7, 45
DTYPES = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"}


def ops(globs):
    """By name, with or without the namespace."""
    return {
        op
        for op in public_ops()
        for glob in globs.split()
        if fnmatchcase(op, glob) or fnmatchcase(op.rpartition(".")[2], glob)
    }


COMPUTE_NO_REAL_TENSOR = ops("""
    allclose equal is_* numel broadcast_shapes result_type promote_types can_cast get_device
    dim_order typename untyped_storage storage cuda pin_memory bfloat16 new_tensor
    *scaled_mm imag view_as_real* istft lobpcg from_file
""")
REFUSED = ops("""
    view_as_complex* complex polar chalf cfloat cdouble angle fft.*fft fft.*fft2 fft.*fftn stft
    apply_ map_ map2_ share_memory_ unique* bincount nonzero* argwhere masked_select masked_scatter
    segment_reduce grouped_mm binary_cross_entropy gaussian_nll_loss mode
    bernoulli* exponential_ geometric_ cauchy_ random_ randint* randperm multinomial poisson
    binomial _sample_dirichlet gumbel_softmax fractional_max_pool* embedding_bag nms roi_pool
    i0* i1* *bessel* airy_ai *gamma* zeta *polynomial* erfinv erfcx log_ndtr ndtri
    frexp ldexp nextafter bitwise_*_shift gcd lcm hash_tensor cumprod cummax cummin logcumsumexp
    vander *solve* *cholesky* lu* ldl* inv inv_ex *inverse tensorinv pinv qr geqrf svd* pca_lowrank
    slogdet logdet eig* matrix_rank matrix_exp lstsq cond nuclear_norm
""") - ops("resolve_* slice_inverse")
REFUSED_WITH_SOME_ARGUMENTS = ops("""
    repeat_interleave where linspace logspace histc histogram* view view_copy index_put __getitem__
    __setitem__ tensordot cov matrix_norm norm matrix_power masked.median *quantile tensor_split
    ctc_loss one_hot *rrelu rnn_tanh rnn_relu gru lstm normal full roi_align
""")
# These need a size as a number, or accept only a range of sizes, with some arguments.
NEED_STATIC_SIZES = ops("""
    as_strided* fill_diagonal_ resize_ resize_as_ slice_inverse combinations ctc_loss pdist
    split split_copy unsafe_split chunk unsafe_chunk squeeze squeeze_copy unbind unbind_copy
    cov cross
""") - {"linalg.cross"}
DRAW = ops("rand rand_like randn randn_like uniform_ normal_ log_normal_ normal")

# Where ONNX Runtime's own operators differ from PyTorch's. docs/onnx.md lists these.
IGNORE_NAN = ops("amax amin aminmax argmax argmin max min index_reduce *max_pool* log_softmax")
DIFFERENCES = {
    "integer limits": ops("pow sum nansum"),
    "tiny and huge": ops("vector_norm norm"),
    "large offset": ops("batch_norm *group_norm"),
}


def as_function(case):
    """The call as a function of contiguous tensors, and a function that makes those."""
    target, inputs = BackendTarget(current_backend()), list(case.inputs.values())

    def function(*bases):
        made = {
            each: getattr(x, each.view.method)(*each.view.arguments) if each.view else x
            for each, x in zip(inputs, bases, strict=True)
        }

        def convert(argument):
            if isinstance(argument, Named):
                return target.find(argument.name)
            return made[argument] if isinstance(argument, Input) else argument

        result = target._call(case.form, *tree_map(convert, (case.args, dict(case.kwargs))))
        return bases if result is None else result

    return function, lambda: tuple(map(target.contiguous, inputs))


def results_of(function, inputs):
    """None if the call is invalid, or yields what ONNX Runtime could not hand over."""
    try:
        found = [x for x in tree_leaves(function(*inputs)) if x is not None]
    except Exception:
        return None
    return found if found and all(isinstance(x, refflow.Tensor) for x in found) else None


def is_a_known_difference(case):
    floats = [x.base for x in case.inputs.values() if x.base.dtype.kind == "f"]
    if case.op in IGNORE_NAN and not all(np.isfinite(x).all() for x in floats):
        return True
    return case.op in DIFFERENCES.get(case.rule, ())


def chosen_cases(op):
    """A few valid cases of each of the oracle's rules, and in place. The plainest comes first."""
    counts, (plainest, *rest) = {}, cases_of(op)
    for case in plainest, *random.Random(op).sample(rest, len(rest)):
        is_in_place = case.form != op and case.form.endswith("_") and "__" not in case.form
        key = is_in_place or case.rule
        is_full = counts.get(key, 0) >= EACH_RULE and op not in REFUSED_WITH_SOME_ARGUMENTS
        if is_full or (case.form != op and not is_in_place):
            continue
        if case.has_gradient or case.size > 5000 or not set(case.dtypes) <= DTYPES:
            continue
        function, inputs = as_function(case)
        expected = results_of(function, inputs())
        if expected and not is_a_known_difference(case):
            counts[key] = counts.get(key, 0) + 1
            yield case, function, inputs, expected


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def resized(inputs, dims, size):
    """Slices are repeated in their order, so that what is sorted stays so."""
    return tuple(
        x.index_select(dims[at], refflow.arange(size) * x.shape[dims[at]] // size)
        if at in dims
        else x
        for at, x in enumerate(inputs)
    )


def growable_dims(case, function, inputs):
    """Yields each dim of the first input that can grow, with those of others that must follow."""
    is_random = case.judged in (Judged.SEEDED, Judged.LAYOUT) or case.op in DRAW
    xs = inputs()
    if is_random or "out" in case.kwargs or "float64" in case.dtypes or not xs:
        return
    for dim, size in enumerate(xs[0].shape if all(x.numel() for x in xs) else ()):
        alike = [
            {
                at: place
                for at, x in enumerate(xs)
                if -x.ndim <= place < x.ndim and x.shape[place] == size
            }
            for place in (dim, dim - xs[0].ndim)
        ]
        for dims in {0: dim}, *alike:
            if all(results_of(function, resized(inputs(), dims, n)) for n in SIZES[2:]):
                yield dims
                break


def assert_matches_at_other_sizes(op, function, inputs, dims):
    """The file may refuse a size, except where it has no reason to."""
    shapes = [{dims[at]: "n"} if at in dims else None for at in range(len(inputs()))]
    try:
        exported = Exported(function, inputs(), optimized=False, dynamic_shapes=shapes)
    except OnnxExporterError:
        if op not in NEED_STATIC_SIZES:
            raise
        return
    for size in SIZES:
        expected = results_of(function, resized(inputs(), dims, size))
        if not expected or not all(x.numel() and x.isfinite().all() for x in expected):
            continue
        try:
            exported.assert_matches(*resized(inputs(), dims, size))
        except Exception as error:
            may_refuse = op in NEED_STATIC_SIZES or size < SIZES[2]
            if not (may_refuse and "the inputs must satisfy" in str(error)):
                raise


@pytest.mark.parametrize("op", sorted({*public_ops()} - REFUSED - COMPUTE_NO_REAL_TENSOR))
def test_an_op_matches_in_onnx_runtime(op):
    """Each case runs at its own sizes, and the first that can grow also with each dim dynamic."""
    matched, has_grown = 0, False
    for case, function, inputs, expected in chosen_cases(op):
        if any(x.dtype.name not in DTYPES or x.is_meta for x in expected):
            continue
        try:
            found = Exported(function, inputs(), optimized=False)(*inputs())
        except OnnxExporterError as error:
            assert op in REFUSED_WITH_SOME_ARGUMENTS or "only for floats" in str(error)
            continue
        except (NoKernel, RuntimeException) as error:  # the runtime has few kernels for float64
            assert isinstance(error, NoKernel) or "does not support double" in str(error)
            assert "float64" in [*case.dtypes, *(x.dtype.name for x in expected)]
            continue
        is_undefined = case.judged in (Judged.SEEDED, Judged.LAYOUT) or op in DRAW
        for actual, wanted in zip(found, (x.detach().numpy() for x in expected), strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), case.rule
            if not is_undefined:
                assert_close(actual, wanted, case.rule)
        matched += any(x.size for x in found)
        for dims in () if has_grown and not IS_THOROUGH else growable_dims(case, function, inputs):
            assert_matches_at_other_sizes(op, function, inputs, dims)
            has_grown = True
        if matched == EACH_OP:
            break
    assert matched


@pytest.mark.parametrize("op", sorted(REFUSED))
def test_an_op_that_onnx_lacks_is_refused(op):
    _, function, inputs, _ = next(each for each in chosen_cases(op) if each[-1][0].numel())
    with pytest.raises(OnnxExporterError, match="cannot export"):
        refflow.onnx.export(function, inputs())
