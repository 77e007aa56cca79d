import copy

import pytest
from twins import assert_both_raise, assert_close

SCHEDULES = {
    "lambda": lambda S, o: S.LambdaLR(o, [lambda n: 1 / (n + 1), lambda n: 0.9**n]),
    "multiplicative": lambda S, o: S.MultiplicativeLR(o, lambda n: 0.9),
    "step": lambda S, o: S.StepLR(o, 3, 0.5),
    "multistep": lambda S, o: S.MultiStepLR(o, [0, 2, 5, 5]),
    "constant": lambda S, o: S.ConstantLR(o),
    "linear": lambda S, o: S.LinearLR(o, 0.2, 0.9, 7),
    "exponential": lambda S, o: S.ExponentialLR(o, 0.9),
    "polynomial": lambda S, o: S.PolynomialLR(o, 9, 2.0),
    "cosine": lambda S, o: S.CosineAnnealingLR(o, 5, 0.001),
    "restarts": lambda S, o: S.CosineAnnealingWarmRestarts(o, 2, 2, 0.001),
    "even restarts": lambda S, o: S.CosineAnnealingWarmRestarts(o, 3),
    "cyclic": lambda S, o: S.CyclicLR(o, 0.01, [0.1, 0.2], 2, 3, "triangular2"),
    "cyclic, decaying": lambda S, o: S.CyclicLR(o, 0.01, 0.1, 3, mode="exp_range", gamma=0.9),
    "cyclic, custom": lambda S, o: S.CyclicLR(o, 0.01, 0.1, 2, scale_fn=lambda n: 1 / n),
    "one cycle": lambda S, o: S.OneCycleLR(o, [1.0, 0.5], 15),
    "three phases": lambda S, o: S.OneCycleLR(
        o, 1.0, None, 4, 4, anneal_strategy="linear", three_phase=True
    ),
    "chained": lambda S, o: S.ChainedScheduler([S.ConstantLR(o), S.CosineAnnealingLR(o, 20)]),
    "sequential": lambda S, o: S.SequentialLR(
        o, [S.LinearLR(o), S.CosineAnnealingLR(o, 6), S.StepLR(o, 2)], [3, 8]
    ),
    "warm-up, then restarts": lambda S, o: S.SequentialLR(
        o, [S.LinearLR(o), S.CosineAnnealingWarmRestarts(o, 4)], [3]
    ),
}


def two_groups(lib, name="SGD"):
    groups = [{"params": [lib.ones(1)]}, {"params": [lib.ones(1)], "lr": 0.5}]
    return getattr(lib.optim, name)(groups, lr=0.1)


def curve(optimizer, scheduler, arguments):
    seen = []
    for each in arguments:
        state = copy.deepcopy(scheduler.state_dict())
        seen.append((state, optimizer.state_dict()["param_groups"], scheduler.get_last_lr()))
        optimizer.step()
        scheduler.step(*each)
    return seen


@pytest.mark.parametrize("optimizer_name", ["SGD", "Adam"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_curve_and_state_are_those_of_torch_across_a_reload(name, optimizer_name):
    def code(lib):
        old, new = two_groups(lib, optimizer_name), two_groups(lib, optimizer_name)
        first, second = (SCHEDULES[name](lib.optim.lr_scheduler, each) for each in (old, new))
        before = curve(old, first, [()] * 6)
        new.load_state_dict(old.state_dict())
        second.load_state_dict(first.state_dict())
        return before, curve(new, second, [()] * 8)

    assert_close(code)


@pytest.mark.parametrize("name", list(SCHEDULES)[:-3])
def test_a_jump_to_an_epoch_is_that_of_torch(name):
    def code(lib):
        optimizer = two_groups(lib)
        scheduler = SCHEDULES[name](lib.optim.lr_scheduler, optimizer)
        return curve(optimizer, scheduler, [(4,), (1,), (7.5,), (12,), ()])

    assert_close(code)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("StepLR", [2]),
        ("ExponentialLR", [0.5]),
        ("CosineAnnealingLR", [9]),
        ("LinearLR", []),
        ("PolynomialLR", []),
        ("CosineAnnealingWarmRestarts", [3]),
        ("OneCycleLR", [1.0, 20]),
    ],
)
def test_resuming_from_last_epoch_is_as_in_torch(name, arguments):
    def code(lib):
        optimizer, kind = two_groups(lib), getattr(lib.optim.lr_scheduler, name)
        curve(optimizer, kind(optimizer, *arguments), [()] * 4)
        return curve(optimizer, kind(optimizer, *arguments, last_epoch=3), [()] * 4)

    assert_close(code)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
def test_plateaus_are_those_of_torch(mode, threshold_mode):
    def code(lib):
        optimizer = two_groups(lib)
        scheduler = lib.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, mode, 0.5, 1, 0.1, threshold_mode, 1, [0.03, 0]
        )
        return curve(
            optimizer, scheduler, [(x,) for x in (5, 4.8, 4.6, 5.2, 5.4, 3, 3, 3, 7, 3, 3, 3)]
        )

    assert_close(code)


@pytest.mark.parametrize("arguments", [(4, "cos"), (4, "linear"), (0, "cos")])
def test_swalr_anneals_as_in_torch(arguments):
    def code(lib):
        optimizer = two_groups(lib)
        return curve(optimizer, lib.optim.swa_utils.SWALR(optimizer, 0.05, *arguments), [()] * 7)

    assert_close(code)


def test_a_rate_that_is_a_tensor_is_changed_in_place():
    def code(lib):
        rate = lib.tensor(0.5)
        optimizer = lib.optim.SGD([lib.ones(1)], rate)
        scheduler = lib.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        curve(optimizer, scheduler, [()] * 2)
        return rate, scheduler.base_lrs, optimizer.param_groups[0]["lr"] is rate

    assert_close(code)


@pytest.mark.parametrize(
    "code",
    [
        lambda S, o: S.StepLR(None, 1),
        lambda S, o: S.StepLR(o, 1, last_epoch=3),
        lambda S, o: S.LambdaLR(o, [abs]),
        lambda S, o: S.LinearLR(o, 0),
        lambda S, o: S.OneCycleLR(o, 1.0),
        lambda S, o: curve(o, S.OneCycleLR(o, 1.0, 5), [()] * 6),
        lambda S, o: S.CyclicLR(o, 0.1, 1, mode="square"),
        lambda S, o: S.SequentialLR(o, [S.LinearLR(o)], [1]),
        lambda S, o: S.ChainedScheduler([S.ReduceLROnPlateau(o)]),
    ],
)
def test_misuse_raises_what_torch_raises(code):
    assert_both_raise(lambda lib: code(lib.optim.lr_scheduler, two_groups(lib)))
