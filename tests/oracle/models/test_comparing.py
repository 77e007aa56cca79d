import copy
import warnings

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import refflow
from refflow import oracle
from refflow.cli import app


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act = nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU()

    def forward(self, x):
        return x + self.act(self.up(self.norm(x)))


def network():
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
    stem[1].running_var.fill_(2)
    return nn.Sequential(stem, Block(), Block()).eval()


X = torch.randn(2, 3, 18, generator=torch.Generator().manual_seed(0))


def with_tanh_gelu(model):
    other = copy.deepcopy(model)
    other[1].act.approximate = "tanh"
    return other


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_same_model_passes_in_any_dtype(dtype):
    found = oracle.compare(network(), network().to(dtype), X)
    assert {each.status for each in found.layers} == {"passed"} and len(found.layers) == 13


def test_only_the_wrong_layer_and_those_around_it_are_blamed():
    found = oracle.compare(network(), with_tanh_gelu(network()), X)
    wrong = [each.name for each in found.layers if each.status == "wrong"]
    assert wrong == ["1.act", "1", "the whole model"]


def test_wrong_code_between_layers_is_blamed_on_their_parent():
    other = network()
    other[2].forward = lambda x: x * 0.999 + other[2].act(other[2].up(other[2].norm(x)))
    assert oracle.compare(network(), other, X).first_wrong.name == "2"


def test_a_port_to_refflow_with_a_transposed_weight_is_found():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(18, 8), nn.Linear(8, 8))
    port = refflow.nn.Sequential(refflow.nn.Linear(18, 8), refflow.nn.Linear(8, 8))
    weights = {name: refflow.tensor(x.numpy()) for name, x in model.state_dict().items()}
    port.load_state_dict(weights | {"1.weight": weights["1.weight"].T})
    assert oracle.compare(model, port, X).first_wrong.name == "1"


def test_a_compiled_model_is_judged_by_layer():
    other = torch.compile(with_tanh_gelu(network()), backend="eager")
    assert oracle.compare(network(), other, X).first_wrong.name == "1.act"


def test_activations_from_any_framework_can_be_given():
    model, x = network(), torch.randn(2, 16)
    given = {"1.up": (x.numpy(), model[2].up(x).detach().numpy())}
    assert oracle.compare(model, given).first_wrong.name == "1.up"


def exported(model, path):
    pytest.importorskip("onnxruntime")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (X,), path, dynamo=False)
    return path


def test_an_onnx_file_is_judged_by_layer_and_folded_layers_together(tmp_path):
    found = oracle.compare(network(), exported(network(), tmp_path / "right.onnx"), X)
    assert {each.status for each in found.layers} == {"passed"}
    assert found.layers[0].name == "0.0 + 0.1"
    wrong = exported(with_tanh_gelu(network()), tmp_path / "wrong.onnx")
    assert oracle.compare(network(), wrong, X).first_wrong.name == "1.act"


PROBLEM = """
import torch
class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a, self.b = torch.nn.Linear(width, width), torch.nn.LayerNorm(width)
    def forward(self, x):
        return self.b(self.a(x))
class ModelNew(Model):
    def __init__(self, width):
        super().__init__(width)
        self.b.eps = 1e-3
get_init_inputs, get_inputs = lambda: [32], lambda: [torch.randn(4, 32)]
"""


def test_the_command_names_the_layer_in_the_terminal_and_on_the_page(tmp_path):
    (path := tmp_path / "problem.py").write_text(PROBLEM)
    page = tmp_path / "page.html"
    done = CliRunner().invoke(app, ["compare", str(path), str(path), "--html", str(page)])
    assert done.exit_code == 1, done.output
    for text in (done.output, page.read_text()):
        assert "The first layer that leaves its bound is b (LayerNorm)." in text
    assert CliRunner().invoke(app, ["compare", str(path), "bfloat16"]).exit_code == 0
    missing = CliRunner().invoke(app, ["compare", str(path), "absent.onnx"])
    assert missing.exit_code == 2 and "there is no file absent.onnx" in missing.output


def test_lost_digits_in_the_tail_of_gelu_are_not_blamed():
    x = torch.linspace(-7, 7, 512)[torch.randperm(512)].view(16, 32)
    textbook = 0.5 * x * (1 + torch.erf(x / 2**0.5))
    model = nn.Sequential(nn.GELU())
    assert oracle.compare(model, {"0": (x, textbook)}).first_wrong is None
    assert oracle.compare(model, {"0": (x, textbook + 1e-4 * (x < -3))}).first_wrong.name == "0"
