import pytest

import refflow as rf
from refflow import nn, oracle
from refflow.core.dispatch.backend import Backend, load, using
from refflow.ops.nn import convolution


def model():
    rf.manual_seed(0)
    block = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    return nn.Sequential(nn.Conv2d(2, 4, 3), block, nn.Flatten(), nn.Dropout(), nn.Linear(64, 3))


def train(network):
    optimizer = rf.optim.AdamW(network.parameters())
    nn.functional.cross_entropy(network(rf.randn(5, 2, 6, 6)), rf.randint(3, (5,))).backward()
    optimizer.step()
    return network.state_dict()


def test_a_sound_training_step_passes_and_computes_what_it_would_have():
    with rf.set_backend("fast"):
        expected = train(model())
        with oracle.shadow() as checked:
            found = train(model())
    assert {"convolution", "convolution_weight", "batch_norm_backward"} <= checked.keys()
    assert all(rf.equal(found[name], expected[name]) for name in expected)


class Faulty(Backend):
    """The reference, with a kernel that errs by a ten-thousandth on 1×1 convolutions."""

    def __init__(self, primitive):
        super().__init__("faulty")
        self.kernels[primitive] = None

    def find(self, call):
        if call.primitive not in self.kernels or call.attributes["window"].kernel != (1, 1):
            return None

        def kernel(result, *operands):
            load("reference").fallback(call)(result, *operands)
            result.numpy()[..., -1] *= 1.0001

        return kernel


@pytest.mark.parametrize("primitive", [convolution._convolution, convolution._convolution_input])
def test_the_first_bad_kernel_is_reported_with_its_module_and_inputs(primitive, tmp_path):
    with (
        pytest.raises(oracle.KernelError, match=r"in Sequential\.1\.0") as caught,
        using(Faulty(primitive)),
        oracle.shadow(save_to=tmp_path / "inputs.pt"),
    ):
        train(model())
    error = caught.value
    assert (error.primitive, error.module) == (primitive.name, "Sequential.1.0")
    assert "along dim 3, of length 4: only index 3" in str(error)
    assert rf.equal(rf.load(error.saved)["weight"], model()[1][0].weight)
