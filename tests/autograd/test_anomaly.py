import pytest

import refflow


def test_a_nan_gradient_names_its_forward_line():
    x = refflow.zeros(2, requires_grad=True)
    with refflow.autograd.detect_anomaly():
        culprit = x.sqrt()
        loss = (culprit * 0).sum()
        with (
            pytest.warns(UserWarning),
            pytest.raises(RuntimeError, match="SqrtBackward0") as caught,
        ):
            loss.backward()
    assert "culprit = x.sqrt()" in str(caught.value)
    assert not refflow.is_anomaly_enabled()
    (x.sqrt() * 0).sum().backward()
    assert x.grad.isnan().all()


def test_an_overwritten_tensor_names_the_line_that_saved_it():
    with refflow.autograd.set_detect_anomaly(True):
        culprit = refflow.ones(2, requires_grad=True).exp()
        with pytest.raises(RuntimeError, match="inplace") as caught:
            culprit.add_(1).sum().backward()
    assert "culprit = refflow.ones" in caught.value.__notes__[0]
