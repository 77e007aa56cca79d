import pytest
from twins import as_in_torch, assert_both_raise, counting

# Powers of two, so that every step is exact.
SETTINGS = [
    {},
    {"momentum": 0.5},
    {"momentum": 0.5, "dampening": 0.25, "weight_decay": 0.125},
    {"momentum": 0.5, "nesterov": True, "maximize": True},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@as_in_torch
def test_steps_and_state_are_those_of_torch_across_a_reload(lib, settings):
    a, b, unused = (counting(lib, n, grad=True) for n in (2, 3, 1))

    def make():
        return lib.optim.SGD(
            [{"params": [a, unused]}, {"params": b, "lr": 0.125}], 0.25, **settings
        )

    def closure():
        optimizer.zero_grad(set_to_none=False)
        loss = (a * a).sum() + (b * a[0]).sum()
        loss.backward()
        return loss

    optimizer = make()
    losses = [optimizer.step(closure) for _ in range(2)]
    state, optimizer = optimizer.state_dict(), make()
    optimizer.load_state_dict(state)
    return losses, optimizer.step(closure), a, b, optimizer.state_dict(), repr(optimizer)


@pytest.mark.parametrize(
    "code",
    [
        lambda SGD, x: SGD([]),
        lambda SGD, x: SGD(x),
        lambda SGD, x: SGD([1.0]),
        lambda SGD, x: SGD([x * 2]),
        lambda SGD, x: SGD([x], lr=-1),
        lambda SGD, x: SGD([x], nesterov=True),
        lambda SGD, x: SGD([{"params": [x]}, {"params": [x]}]),
        lambda SGD, x: SGD([x]).load_state_dict({"state": {}, "param_groups": []}),
    ],
)
def test_misuse_raises_what_torch_raises(code):
    assert_both_raise(lambda lib: code(lib.optim.SGD, counting(lib, 2, grad=True)))
