import pytest
from twins import as_in_torch, assert_both_raise, counting


def setup(library, **options):
    x = counting(library, 3, dtype="float32", grad=True)
    return x, library.optim.SGD([x], lr=0.25), library.amp.GradScaler("cpu", **options)


@pytest.mark.parametrize("enabled", [True, False])
@as_in_torch
def test_an_overflow_skips_the_step_and_good_steps_grow_the_scale(library, enabled):
    x, optimizer, scaler = setup(library, init_scale=8.0, growth_interval=2, enabled=enabled)
    history = []
    for factor in (1, 2.0**126, 1, 1, 1):
        optimizer.zero_grad()
        scaler.scale((x * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append((x.detach().clone(), scaler.get_scale(), scaler.state_dict()))
    return history


@as_in_torch
def test_gradients_are_unscaled_once_and_the_state_can_be_loaded(library):
    x, optimizer, scaler = setup(library)
    scaler.scale([x.sum()])[0].backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update(4.0)
    other = setup(library)[2]
    other.load_state_dict(scaler.state_dict())
    return x, x.grad, other.scale(x), other.state_dict()


@pytest.mark.parametrize("calls", ["unscale_ unscale_", "step step", "step unscale_"])
def test_calls_out_of_order_are_refused(calls):
    def code(library):
        x, optimizer, scaler = setup(library)
        scaler.scale(x.sum()).backward()
        for name in calls.split():
            getattr(scaler, name)(optimizer)

    assert_both_raise(code)
