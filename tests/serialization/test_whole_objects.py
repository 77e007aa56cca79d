"""Objects that are pickled whole, with `weights_only=False`, from either library to the other."""

import importlib
import inspect
import io
import pickle
import pickletools
import pkgutil
import re
import subprocess
import sys
import zipfile
from operator import attrgetter

import numpy as np
import pytest
import torch
from twins import describe
from whole_objects import EXAMPLES, ONLY_REFFLOW_SAVES

import refflow

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

# PyTorch pickles the inverse of a transform without the transform.
LOST_BY_PYTORCH = {"ComposeTransform", *ONLY_REFFLOW_SAVES}


def saved(library, value, **options):
    library.save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


def passed(writer, reader, value, **options):
    return reader.load(saved(writer, value, **options), weights_only=False)


def globals_in(file):
    archive = zipfile.ZipFile(file)
    pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    found = pickletools.genops(pickled)
    return {name.replace(" ", ".") for code, name, _ in found if code.name == "GLOBAL"}


def assert_alike(actual, expected):
    """Floats agree in half of float32's digits, since the two libraries round differently."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_alike([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, 2**-12, 2**-16)
    else:
        np.testing.assert_equal(actual, expected)


def used(library, name, value):
    library.manual_seed(1)
    return describe(library, EXAMPLES[name][1](library, value))


def made(library, name):
    library.manual_seed(0)
    return EXAMPLES[name][0](library)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in LOST_BY_PYTORCH])
def test_what_pytorch_pickled_works_here_and_after_going_back(name):
    loaded = passed(torch, refflow, made(torch, name))
    back = passed(refflow, torch, loaded)
    expected = used(torch, name, made(torch, name))
    assert_alike(used(refflow, name, loaded), expected)
    assert_alike(used(torch, name, back), expected)


@pytest.mark.parametrize("name", EXAMPLES)
def test_what_refflow_pickled_works_in_pytorch_alone_and_here(name):
    content = saved(refflow, made(refflow, name)).getvalue()
    assert not [each for each in globals_in(io.BytesIO(content)) if "refflow" in each]
    expected = used(refflow, name, made(refflow, name))
    for reader in (refflow, torch):
        loaded = reader.load(io.BytesIO(content), weights_only=False)
        assert_alike(used(reader, name, loaded), expected)


DIRECTIONS = pytest.mark.parametrize(
    ("writer", "reader"), [(torch, refflow), (refflow, torch), (refflow, refflow)]
)


@pytest.mark.parametrize("writer", [torch, refflow])
@pytest.mark.parametrize(
    "options", [{"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}], ids=str
)
@pytest.mark.parametrize(
    "name", ["Generator", "LowRankMultivariateNormal", "CyclicLR", "LazyLinear", "containers"]
)
def test_the_legacy_format_and_newer_protocols_hold_the_same(name, options, writer):
    loaded = passed(writer, refflow, made(writer, name), **options)
    assert_alike(used(refflow, name, loaded), used(writer, name, made(writer, name)))


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in ONLY_REFFLOW_SAVES])
def test_a_class_is_saved_under_the_path_that_pytorchs_allow_list_knows(name):
    def classes(library):
        paths = globals_in(saved(library, made(library, name)))
        return {path.rpartition(".")[2]: path for path in paths if path.startswith("torch")}

    ours, theirs = classes(refflow), classes(torch)
    shared = [each for each in ours.keys() & theirs.keys() if each[0].isupper()]
    assert {each: ours[each] for each in shared} == {each: theirs[each] for each in shared}


@pytest.mark.parametrize(
    "space",
    ["nn.functional", "nn.init", "linalg", "special", "fft", "signal.windows", "Tensor", ""],
)
def test_every_function_is_the_other_librarys_function(space):
    ours, theirs = (attrgetter(space)(lib) if space else lib for lib in (refflow, torch))
    wrong = []
    for name, function in vars(ours).items():
        if name[0] == "_" or not inspect.isfunction(function) or not hasattr(theirs, name):
            continue
        there = passed(refflow, torch, function)
        if passed(refflow, refflow, function) is not function:
            wrong.append(f"{name} here")
        for each in (there, getattr(theirs, name)):
            try:
                file = saved(torch, each)
            except (pickle.PicklingError, AttributeError, TypeError):
                continue
            try:
                assert refflow.load(file, weights_only=False) is function
            except (AssertionError, pickle.UnpicklingError) as error:
                wrong.append(f"{name}: {error!s:.80}")
    assert not wrong, "\n".join(wrong)


@DIRECTIONS
def test_named_results_keep_their_fields(writer, reader):
    x, linalg = writer.eye(2) * 2, writer.linalg
    results = [x.max(0), x.sort(), x.topk(1), x.aminmax(), x.frexp(), x.histogram(2), x.geqrf()]
    results += [x.svd(), x.slogdet(), x.triangular_solve(x), writer.histogramdd(x, [2, 2])]
    results += [writer.max(x, 0, out=(writer.empty(0), writer.empty(0).long()))]
    results += [linalg.lstsq(x, x), linalg.solve_ex(x, x)]
    for name in ["cholesky_ex", "eig", "eigh", "inv_ex", "lu", "qr", "svd", "slogdet"]:
        results.append(getattr(linalg, name)(x))
    for name in ["lu_factor", "lu_factor_ex", "ldl_factor", "ldl_factor_ex"]:
        results.append(getattr(linalg, name)(x))
    for old, new in zip(results, passed(writer, reader, results), strict=True):
        assert new.__match_args__ == old.__match_args__
        assert_alike(describe(reader, new), describe(writer, old))


@DIRECTIONS
def test_a_sparse_gradient_stays_sparse(writer, reader):
    table = writer.nn.Embedding(4, 2, sparse=True)
    table(writer.tensor([2, 2, 0])).sum().backward()
    grad = reader.load(saved(writer, table.weight.grad))
    assert grad.is_sparse and grad.to_dense()[:, 0].tolist() == [1, 0, 2, 0]


@DIRECTIONS
def test_classes_and_constants_are_the_readers(writer, reader):
    def values(lib):
        kinds = [lib.nn.ReLU, lib.nn.Module, lib.optim.AdamW, lib.optim.lr_scheduler.StepLR]
        kinds += [lib.nn.LinearCrossEntropyOptions, lib.linalg.LinAlgError, lib.TypedStorage]
        kinds += [lib.vmap, lib.autograd.grad, lib.no_grad, lib.utils.data.get_worker_info]
        kinds += [type(importlib.import_module(f"{lib.__name__}.optim.optimizer").required)]
        kinds += [lib.distributions.Distribution, lib.utils.data.Dataset, lib.autograd.Function]
        return [
            *kinds,
            lib.FloatTensor,
            lib.Generator,
            lib.Size,
            lib.dtype,
            lib.device,
            lib.strided,
        ]

    assert passed(writer, reader, values(writer)) == values(reader)


def test_pytorchs_version_stays_ordered_as_a_version():
    version = passed(torch, refflow, torch.__version__)
    assert version == str(torch.__version__) and version > "2.9"
    assert type(passed(refflow, torch, version)) is type(torch.__version__)


def test_a_compiled_module_passes_through_pytorch_alone(tmp_path):
    """In a process of its own, also because `torch.compile` patches PyTorch."""
    refflow.save(compiled := refflow.compile(refflow.nn.Linear(2, 1)), tmp_path / "a.pt")
    script = """
import sys, torch
sys.modules["refflow"] = None
torch.save(torch.load("a.pt", weights_only=False), "b.pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for name in ("a.pt", "b.pt"):
        loaded = refflow.load(tmp_path / name, weights_only=False)
        assert list(loaded.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]
        assert loaded(refflow.zeros(2)).equal(compiled.bias)


def test_an_inverse_that_pytorch_lost_says_so():
    inverse = passed(torch, refflow, torch.distributions.ExpTransform().inv)
    with pytest.raises(RuntimeError, match="without the transform"):
        inverse(refflow.ones(1))


def test_weight_norm_still_loads_the_hooks_keys():
    module = passed(refflow, refflow, made(refflow, "parametrized weight_norm"))
    hooked = refflow.nn.utils.weight_norm(refflow.nn.Linear(4, 6))
    module.load_state_dict(hooked.state_dict())
    assert module.weight.equal(hooked.weight)


@DIRECTIONS
def test_spectral_norm_can_be_removed(writer, reader):
    module = passed(writer, reader, made(writer, "spectral_norm"))
    reader.nn.utils.remove_spectral_norm(module)
    assert not module._state_dict_hooks | module._forward_pre_hooks


def test_the_first_format_of_spectral_norm_is_upgraded():
    module = made(refflow, "spectral_norm")
    module(refflow.ones(4))
    state, before = module.state_dict(), module.weight.detach()
    state = {key: value for key, value in state.items() if key != "weight_v"} | {"weight": before}
    module.weight_v.zero_()
    module.load_state_dict(state)
    module.eval()(refflow.ones(4))
    refflow.testing.assert_close(module.weight, before)


@pytest.mark.parametrize("writer", [torch, refflow])
def test_the_advice_to_allow_a_class_helps(writer):
    content = saved(
        writer, [writer.nn.Linear(1, 1), writer.ones(2).max(0), writer.nn.functional.gelu]
    )
    allowed = []
    while True:
        try:
            with refflow.serialization.safe_globals(allowed):
                loaded = refflow.load(io.BytesIO(content.getvalue()))
            break
        except pickle.UnpicklingError as error:
            advised = pkgutil.resolve_name(re.search(r"allow (\S+) with", str(error))[1])
            assert advised not in allowed
            allowed.append(advised)
    assert len(allowed) == 3 and loaded[1].values == 1


HOOK_TABLES = [name for name in vars(torch.nn.Module()) if re.search("hook|_set", name)]


@pytest.mark.parametrize(
    ("name", "lacking"),
    [
        ("Conv2d", "padding_mode _reversed_padding_repeated_twice"),
        ("ConvTranspose1d", "padding_mode"),
        ("AvgPool2d", "divisor_override"),
        ("AvgPool3d", "padding ceil_mode count_include_pad divisor_override"),
        ("BatchNorm2d", "track_running_stats"),
        ("GELU", "approximate"),
        ("Hardswish", "inplace"),
        ("Upsample", "recompute_scale_factor align_corners"),
        ("EmbeddingBag", "sparse include_last_offset padding_idx"),
        ("LSTM", "proj_size _flat_weights_names"),
        ("MultiheadAttention", "_qkv_same_embed_dim batch_first"),
        ("TransformerEncoderLayer", "activation norm_first activation_relu_or_gelu"),
        ("TransformerDecoderLayer", "activation norm_first"),
        ("TransformerEncoder", "enable_nested_tensor use_nested_tensor mask_check"),
        ("Transformer", "batch_first"),
        ("CrossEntropyLoss", "label_smoothing"),
        ("KLDivLoss", "log_target"),
        ("SmoothL1Loss", "beta"),
        ("CTCLoss", "zero_infinity"),
    ],
)
def test_a_module_from_an_old_release_behaves_as_it_did(name, lacking, monkeypatch):
    expected, old = used(torch, name, made(torch, name)), made(torch, name)
    for attribute in (*HOOK_TABLES, *lacking.split()):
        del vars(old)[attribute]
    vars(old).pop("_flat_weight_refs", None)
    monkeypatch.setattr(type(old), "__getstate__", object.__getstate__, raising=False)
    loaded = passed(torch, refflow, old, _use_new_zipfile_serialization=False)
    assert_alike(used(refflow, name, loaded), expected)


def test_batch_norm_from_before_it_counted_batches_trains():
    old = made(torch, "BatchNorm2d")
    del old.num_batches_tracked, old.track_running_stats
    expected = used(torch, "BatchNorm2d", made(torch, "BatchNorm2d"))
    assert_alike(used(refflow, "BatchNorm2d", passed(torch, refflow, old)), expected)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "NAdam"])
def test_an_optimizer_from_an_old_release_steps(name):
    old = made(torch, name)
    for settings in (old.defaults, *old.param_groups):
        for key in ("maximize", "foreach", "capturable", "differentiable", "fused", "amsgrad"):
            settings.pop(key, None)
    assert_alike(
        used(refflow, name, passed(torch, refflow, old)), used(torch, name, made(torch, name))
    )


def test_a_scheduler_that_kept_its_annealing_function_goes_on():
    name = "OneCycleLR linear"
    old = made(torch, name)
    del old._anneal_func_type
    old.anneal_func = old._annealing_linear
    loaded = passed(torch, refflow, old)
    assert_alike(used(refflow, name, loaded), used(torch, name, made(torch, name)))
