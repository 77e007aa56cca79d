"""Tests that need the import hook. `test_importing.py` runs them in a process of their own."""

import importlib.metadata
import importlib.util
import pickle
import sys
from typing import Optional

import pytest

import refflow
import refflow.compat
from refflow.compat import catalog

refflow.compat.install()
refflow.compat.install()

import torch  # noqa: E402


def library(tmp_path, monkeypatch, name, source):
    """Imports a module from a folder that looks like an environment's."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module(name)


def test_torch_is_refflow_under_pytorchs_name():
    import torch.distributions.normal
    from torch.optim.adamw import AdamW

    assert torch is refflow and AdamW is refflow.optim.AdamW
    assert torch.distributions.normal.Normal is refflow.distributions.Normal
    assert torch.__name__ == torch.Tensor.__module__ == "torch"
    assert importlib.metadata.version("torch") == torch.__version__ > "2.9"
    assert pickle.loads(pickle.dumps(torch.ones(2))).tolist() == [1, 1]


def test_every_module_and_name_of_pytorch_can_be_imported():
    optional = "torch.utils.tensorboard"  # It needs the tensorboard package, as in PyTorch.
    for module in catalog.modules():
        if not module.startswith((optional, "torch.ops")):
            members = catalog.members(module).items()
            names = [name for name, entry in members if not isinstance(entry, dict)]
            exec(f"from {module} import {', '.join(names)}" if names else f"import {module}", {})
    assert callable(torch.autograd.gradcheck)
    files = [vars(each).get("__file__") for each in list(sys.modules.values())]
    assert not [file for file in files if file and "-packages/torch/" in file]


def test_parameters_are_of_pytorchs_module_and_can_be_saved(tmp_path):
    saved = [torch.nn.Parameter(torch.ones(1)), torch.nn.Buffer(torch.ones(1))]
    torch.save(saved, tmp_path / "saved.pt")
    parameter, buffer = torch.load(tmp_path / "saved.pt")
    assert type(parameter).__module__ == "torch.nn.parameter" and type(buffer) is torch.Tensor
    assert vars(parameter) == {} and type(pickle.loads(pickle.dumps(parameter))) is type(parameter)


def test_a_subclass_can_tell_a_method_from_its_function():
    class Telling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func

    x = torch.ones(1).as_subclass(Telling)
    assert x.unbind() is torch.Tensor.unbind is not torch.unbind is torch.unbind(x)
    assert pickle.loads(pickle.dumps(torch.Tensor.unbind)) is torch.Tensor.unbind


def test_a_misspelling_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        import torch.fxx  # noqa: F401
    with pytest.raises(ImportError):
        from torch.fx import Noed  # noqa: F401
    with pytest.raises(AttributeError):
        refflow.nn.Linaer  # noqa: B018


def test_what_is_lacking_can_be_named_and_raises_when_it_is_used():
    from torch.export import Dim, ExportedProgram

    class Derived(ExportedProgram):
        dim: Dim | None
        other: Optional[torch.export.ExportGraphSignature]  # noqa: UP045

    assert not isinstance(1, Dim) and Dim is torch.export.dynamic_shapes.Dim
    for use in Derived, torch.jit.load, getattr(torch.export, "export"):  # noqa: B009
        with pytest.raises(NotImplementedError, match=r"refflow lacks torch\.(jit|export)\."):
            use(len)
    assert str(torch.qint8) == "torch.qint8"


def test_a_probe_does_not_find_what_is_lacking():
    import torch.distributed.fsdp

    assert not hasattr(torch.distributed.fsdp, "fully_shard") and hasattr(torch, "compile")
    assert getattr(torch, "quantize_per_tensor", None) is None
    assert not hasattr(torch.ops.aten, "cudnn_convolution") and hasattr(torch.ops.aten, "add")
    try:
        from torch.distributed.tensor import DTensor
    except ImportError:
        DTensor = None
    assert DTensor is None


def test_a_librarys_registrations_fail_only_when_they_are_used(tmp_path, monkeypatch):
    source = "import torch\nDEFAULT = torch.ao.quantization.get_default_qconfig('x86')"
    with pytest.raises(NotImplementedError, match="get_default_qconfig"):
        library(tmp_path, monkeypatch, "registering", source).DEFAULT.activation()


def test_an_extension_is_absent_whether_or_not_its_library_expects_that(tmp_path, monkeypatch):
    (path := tmp_path / "_C.so").write_bytes(b"trial::scatter(Tensor x) -> Tensor")
    with pytest.raises(OSError, match="compiled for PyTorch"):
        torch.ops.load_library(path)
    source = (
        f"import torch\ntorch.ops.load_library({str(path)!r})\nscatter = torch.ops.trial.scatter"
    )
    with pytest.raises(NotImplementedError, match=r"refflow lacks torch\.ops\.trial\.scatter"):
        library(tmp_path, monkeypatch, "compiled", source).scatter(torch.ones(1))


def test_other_accelerators_answer_no():
    kinds = torch.xpu, torch.mps, torch.mtia, torch.backends.mps, torch.backends.mkldnn
    assert not any(kind.is_available() for kind in kinds) and torch.xpu.device_count() == 0


def test_autocast_for_another_accelerator_stays_off():
    with torch.autocast("mps"):
        assert not torch.is_autocast_enabled("mps") and not torch.is_autocast_enabled("xpu")


def test_the_size_of_a_storage_includes_its_bytes():
    assert sys.getsizeof(torch.empty(1000).untyped_storage()) > 4000


def test_the_private_helpers_of_attention_can_be_called():
    functional, x = torch.nn.functional, torch.ones(1)
    mask = functional._canonical_mask(torch.tensor([True, False]), "mask", None, "", torch.half)
    assert mask.tolist() == [-torch.inf, 0] and mask.dtype is torch.half
    projected = functional._in_projection_packed(x, 2 * x, x, torch.arange(3.0)[:, None])
    assert [each.item() for each in projected] == [0, 2, 2]


def test_a_compiled_module_is_an_optimized_module():
    compiled = torch.compile(layer := torch.nn.Linear(1, 1))
    assert isinstance(compiled, torch._dynamo.eval_frame.OptimizedModule)
    assert isinstance(compiled, torch._dynamo.OptimizedModule) and compiled._orig_mod is layer


def test_builtin_ops_can_be_called_by_their_overloads():
    assert torch.ops.aten.add.Tensor(torch.ones(1), 2, alpha=2).item() == 5
    assert torch.ops.aten.add.default is not torch.ops.aten.add.Tensor is torch.ops.aten.add.Tensor
