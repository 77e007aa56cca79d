import pytest

import refflow
from refflow.compat import library


@pytest.fixture
def triple():
    yield library.custom_op("trial::triple", lambda x: x * 3, mutates_args=())
    del refflow.ops.trial


def test_the_gradient_of_a_custom_op_is_the_registered_one(triple):
    x = refflow.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="trial::triple has no gradient"):
        triple(x).sum().backward()
    library.register_autograd("trial::triple", lambda ctx, grad: grad * 5)
    (y := refflow.ops.trial.triple(x)).sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([3, 3], [5, 5])


def test_a_kernel_serves_only_its_device(triple):
    triple.register_kernel("meta", lambda x: x[:1])
    assert [len(triple(refflow.ones(2, device=where))) for where in ("cpu", "meta")] == [2, 1]


def test_a_compiled_op_is_named_as_lacking():
    with pytest.raises(AttributeError, match=r"refflow lacks torch\.ops\.torchvision\.nms"):
        library.names()["ops.torchvision"].nms(refflow.ones(1, 4))
