"""References that are written for PyTorch, and their gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import refflow
from refflow.oracle import assert_matches, backward_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Cached(nn.Module):
    def forward(self, x):
        self.table = torch.arange(x.shape[-1], device=x.device, dtype=torch.float32).cos()
        return x * self.table.to(x.dtype)


MODULES = {
    "convolution": (
        lambda: nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
        ),
        (4, 3, 8, 8),
    ),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 16, 0.0), (5, 2, 16)),
    "cached table": (Cached, (4, 32)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODULES)
def test_a_module_is_a_reference_with_its_weights_and_stays_as_it_was(name, dtype):
    make, shape = MODULES[name]
    module, x = make().to(dtype), torch.randn(shape).to(dtype)
    result = module(x)
    before = {name: each.clone() for name, each in module.state_dict().items()}
    assert 0 <= assert_matches(result, module, x) < 1
    with pytest.raises(AssertionError):
        assert_matches(result * 1.05, module, x)
    assert all(torch.equal(each, before[name]) for name, each in module.state_dict().items())
    assert type(getattr(module, "table", x)) is torch.Tensor


def test_a_function_sees_pytorchs_dtypes_and_may_close_over_tensors():
    weight = torch.randn(8, 8)

    def reference(x):
        scale = 2 if x.dtype == torch.float16 and isinstance(x, torch.Tensor) else 3
        with torch.no_grad():
            return torch.einsum("ij,jk", x.float(), weight).topk(3).values * scale

    x = torch.randn(4, 8).half()
    assert_matches(reference(x), reference, x)


def test_an_op_that_refflow_lacks_is_named():
    with pytest.raises(ValueError, match="_cummax_helper, which refflow does not have"):
        assert_matches(torch.ones(2), lambda x: torch._cummax_helper(x, x, x, 0), torch.ones(2))


def test_gradients_come_for_inputs_and_then_parameters():
    layer, x, grad = nn.Linear(16, 8), torch.randn(4, 16), torch.randn(4, 8)
    dx, dw, db = grad @ layer.weight, grad.T @ x, grad.sum(0)
    assert_matches((dx, dw, db), backward_of(layer), grad, x)
    assert_matches((db, dx), backward_of(layer, wrt=["bias", 0]), grad, x)
    with pytest.raises(AssertionError, match=r"result\[2\]"):
        assert_matches((dx, dw, grad[1:].sum(0)), backward_of(layer), grad, x)
    with pytest.raises(ValueError, match="'gain' is neither"):
        assert_matches(dx, backward_of(layer, wrt=["gain"]), grad, x)


@pytest.mark.parametrize("loss", [F.cross_entropy, refflow.nn.functional.cross_entropy])
def test_integer_inputs_get_no_gradient_in_either_framework(loss):
    x, target = torch.randn(6, 50), torch.randint(50, (6,))
    gradient = (x.softmax(1) - F.one_hot(target, 50)) / 6
    assert_matches(gradient, backward_of(loss), torch.tensor(1.0), x, target)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        ctx.save_for_backward(x)
        ctx.limit = limit
        return x.round()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        assert ctx.needs_input_grad == (True, False)
        return grad * (ctx.saved_tensors[0].abs() < ctx.limit), None


class StraightThroughWithSetup(StraightThrough):
    @staticmethod
    def forward(x, limit):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.limit = inputs[1]


@pytest.mark.parametrize("apply", [StraightThrough.apply, StraightThroughWithSetup.apply])
def test_a_custom_function_contributes_its_own_gradient(apply):
    x, grad = torch.randn(8, 16, requires_grad=True), torch.randn(8, 16)
    reference = backward_of(lambda x: apply(x * 4, 2) * x)
    with pytest.raises(AssertionError):
        assert_matches(grad * (x * 4).round(), reference, grad, x)
    assert_matches(torch.autograd.grad(apply(x * 4, 2) * x, x, grad), reference, grad, x)


@pytest.mark.parametrize("framework", [torch, refflow])
def test_results_in_a_dict_are_matched_by_their_keys(framework):
    def reference(x):
        return {"sine": framework.sin(x), "cosine": framework.cos(x)}

    x = torch.randn(16)
    assert_matches({"cosine": x.cos(), "sine": x.sin()}, reference, x)
    assert_matches((x.sin(), x.cos()), reference, x)
    with pytest.raises(AssertionError, match="wrong value"):
        assert_matches({"cosine": x.sin(), "sine": x.cos()}, reference, x)
    with pytest.raises(AssertionError, match=r"expected the keys \['sine', 'cosine'\]"):
        assert_matches({"sine": x.sin()}, reference, x)


def test_a_hook_changes_the_gradient_of_a_reference():
    def reference(x):
        doubled = x * 2
        doubled.register_hook(lambda grad: torch.clamp(grad, -0.5, 0.5))
        return doubled.sin()

    x = torch.randn(16)
    assert_matches(2 * (2 * x).cos().clamp(-0.5, 0.5), backward_of(reference), torch.ones(16), x)


def test_a_compiled_reference_runs_eagerly():
    x = torch.randn(16)
    assert_matches(x.sin(), torch.compile(lambda x: torch.sin(x), backend="eager"), x)


class Packed(nn.GRU):
    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [3, 5], enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(super().forward(packed)[0])[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        lambda: lambda x: torch.distributions.Normal(x, 1.0).log_prob(2 * x),
        lambda: Packed(8, 4),
    ],
    ids=["weight norm", "a distribution", "packed sequences"],
)
def test_a_reference_may_use_layers_that_call_private_functions(make):
    reference, x = make(), torch.randn(5, 2, 8)
    assert_matches(reference(x), reference, x)
    with pytest.raises(AssertionError):
        assert_matches(reference(x) * 1.01, reference, x)
