import copy
import gc
import random
import threading
import weakref

import numpy as np
import pytest
from replays import assert_agrees, assert_replays, names

import refflow
from refflow import nn, optim
from refflow.graph import CaptureError, EagerWarning
from refflow.nn import functional as F
from refflow.testing import assert_close

ROUNDING = {"rtol": 1e-4, "atol": 1e-5}
offset = 0


def warmed(function, *args, **options):
    compiled = refflow.compile(function, fullgraph=True, **options)
    for _ in range(4):
        compiled(*args)
    assert compiled.graphs
    return compiled


def classifier():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(16, 3),
    )


def batch():
    return refflow.randn(5, 2, 4, 4), refflow.randint(3, (5,))


def training(make_optimizer, clips=False, scales=False):
    def make(wrap):
        model = classifier()
        optimizer = make_optimizer(model.parameters())
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        scaler = refflow.GradScaler("cpu", growth_interval=3, enabled=scales)

        def step(x, y):
            loss = F.cross_entropy(model(x), y)
            if scales:
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            else:
                loss.backward()
                if clips:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            return loss

        step = wrap(step)
        return lambda number: (step(*batch()), model.state_dict())

    return make


def test_a_training_step_is_replayed_whole(backend):
    tolerance = {"rtol": 1e-4, "atol": 1e-5} if backend == "cuda" else {}
    make = training(lambda p: optim.SGD(p, 0.1, momentum=0.9), clips=True)
    assert "sgd_step" in names(assert_replays(make, 8, **tolerance).graphs[-1].nodes)


@pytest.mark.parametrize(
    "name",
    [
        "Adam",
        "AdamW",
        "RMSprop",
        "Adagrad",
        "Adadelta",
        "Adamax",
        "NAdam",
        "RAdam",
        "ASGD",
        "Rprop",
        "Adafactor",
    ],
)
def test_every_optimizer_steps_as_it_does_eagerly(name):
    assert_replays(training(getattr(optim, name)), 9)


def test_a_grad_scaler_keeps_working():
    assert_replays(training(optim.Adam, scales=True), 9)


def test_a_rate_that_is_set_from_outside_is_seen():
    def make(wrap):
        w = nn.Parameter(refflow.randn(3))
        optimizer = optim.SGD([w], 0.1)

        @wrap
        def step():
            optimizer.zero_grad()
            (w * w).sum().backward()
            optimizer.step()

        def call(number):
            optimizer.param_groups[0]["lr"] = 0.01 * number
            step()
            return w, w.grad

        return call

    assert len(assert_replays(make, 12).graphs) == 1


def test_a_compiled_module_is_differentiated_from_outside(backend):
    def make(wrap):
        model = classifier()
        compiled, optimizer = wrap(model), optim.SGD(model.parameters(), 0.1)

        def call(number):
            x, y = batch()
            optimizer.zero_grad()
            F.cross_entropy(compiled(x.requires_grad_()), y).backward()
            optimizer.step()
            return x.grad, model.state_dict()

        return call

    assert_replays(make, **ROUNDING)


def test_a_result_without_a_gradient_sends_no_nan_back():
    def make(wrap):
        function = wrap(lambda x: (x * 2, (x * 0).sqrt()))

        def call(number):
            x = refflow.randn(3, requires_grad=True)
            return refflow.autograd.grad(function(x)[0].sum(), x)

        return call

    assert_replays(make)


def test_a_second_derivative_can_be_taken_from_outside():
    x = refflow.randn(3, requires_grad=True)
    (slope,) = refflow.autograd.grad(warmed(lambda x: (x**3).sum(), x)(x), x, create_graph=True)
    assert_close(refflow.autograd.grad(slope.sum(), x)[0], 6 * x)


CHANGES = {
    "in place": lambda m: m.weight.detach().mul_(2),
    "through data": lambda m: m.weight.data.add_(1),
    "new data": lambda m: setattr(m.weight, "data", refflow.randn(3, 4)),
    "new parameter": lambda m: setattr(m, "weight", nn.Parameter(refflow.randn(3, 4))),
    "no bias": lambda m: setattr(m, "bias", None),
    "through NumPy": lambda m: m.weight.detach().numpy().__imul__(3),
    "loaded": lambda m: m.load_state_dict(nn.Linear(4, 3).state_dict()),
    "hooked": lambda m: m.register_forward_hook(lambda module, args, y: y + 1),
    "new forward": lambda m: setattr(m, "forward", lambda x: x * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_module_is_seen(kernels, change):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1), nn.Tanh()), refflow.randn(2, 4)
    with refflow.no_grad():
        compiled = warmed(model, x)
        for _ in range(4):
            CHANGES[change](model[0])
            assert_close(compiled(x), model(x))


def test_a_weight_that_numpy_keeps_is_read_anew_each_time():
    model, x = nn.Linear(4, 3), refflow.randn(2, 4)
    with refflow.no_grad():
        compiled = warmed(model, x)
        array = model.weight.detach().numpy()
        for _ in range(3):
            array += 1
            assert_close(compiled(x), model(x))


def test_globals_closures_attributes_and_arrays_are_seen(monkeypatch):
    class Settings:
        power = 1

    factor, settings, table = 1, Settings(), np.ones(2, np.float32)

    def function(x):
        return x**settings.power * factor + offset + refflow.tensor(table)

    x = refflow.randn(2)
    compiled = warmed(function, x)
    factor = 3
    assert_close(compiled(x), function(x))
    factor, settings.power = 1, 2
    assert_close(compiled(x), function(x))
    settings.power = 1
    monkeypatch.setitem(globals(), "offset", 5)
    assert_close(compiled(x), function(x))
    monkeypatch.undo()
    table[0] = 9
    assert_close(compiled(x), function(x))


def test_each_shape_dtype_and_mode_gets_its_own_graph():
    def make(wrap):
        model = nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.Dropout())
        compiled = wrap(model)

        def call(number):
            model.train(number % 3 != 2)
            return compiled(refflow.randn(4 + number % 3 % 2, 3))

        return call

    assert len(assert_replays(make, 15).graphs) == 3


def test_past_the_limit_it_warns_once_and_optimises_no_more():
    compiled = refflow.compile(lambda x: x + 1, recompile_limit=2)
    with pytest.warns(EagerWarning, match="recompile_limit of 2") as caught:
        for size in range(1, 6):
            for _ in range(3):
                assert compiled(refflow.zeros(size)).tolist() == [1] * size
    assert (len(caught), len(compiled.graphs)) == (1, 2)


def branching(x):
    return x * 2 if x.sum() > 0 else x - 1


def test_a_branch_on_values_ends_a_segment_and_fullgraph_names_its_line():
    compiled, line = refflow.compile(branching), branching.__code__.co_firstlineno + 1
    for x in refflow.tensor([[1.0], [-1.0]] * 4):
        assert_close(compiled(x), branching(x))
    assert len(compiled.graphs) == 3
    with pytest.raises(CaptureError, match=f"test_compile.py:{line}"):
        refflow.compile(branching, fullgraph=True)(refflow.ones(1))


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.state, self.history = refflow.zeros(3), []

    def forward(self, x):
        self.state = self.state * 0.5 + x
        self.history.append(self.state.sum())
        return self.state


VARYING = {
    "Python's generator": lambda: lambda x: x + random.random(),
    "NumPy's generator": lambda: lambda x: x + np.random.rand(),
    "a generator of its own": lambda: (lambda own: lambda x: x + (own.random() > 0.9))(
        np.random.default_rng(0)
    ),
    "a counter": Counting,
    "item": lambda: lambda x: x + x[0].item(),
    "NumPy": lambda: lambda x: refflow.from_numpy(x.numpy() * 2),
    "a mask": lambda: lambda x: x[x > 0],
    "an iterator": lambda: (lambda numbers: lambda x: x + next(numbers))(iter(range(99))),
}


@pytest.mark.parametrize("kind", VARYING)
def test_python_that_varies_gives_eagers_results(kind):
    def make(wrap):
        random.seed(0), np.random.seed(0)
        function = wrap(VARYING[kind]())
        return lambda number: function(refflow.randn(3))

    assert_agrees(make, 40)


def test_tensors_that_a_call_stores_are_stored_by_a_replay():
    def make(wrap):
        model = Remembering()
        compiled = wrap(model)
        return lambda number: (compiled(refflow.randn(3)), model.state, model.history)

    assert_replays(make, 8)


def test_results_alias_their_inputs_as_they_do_eagerly(backend):
    compiled = warmed(lambda x: (x[1:].mul_(2), x), refflow.ones(3))
    x = refflow.ones(5)[2:]
    part, same = compiled(x)
    part += 1
    assert same is x and x.tolist() == [1, 3, 3] and x._version == 2


def test_arguments_that_overlap_get_their_own_graph():
    def function(x, y):
        x += 1
        return y * 2

    compiled, both = warmed(function, refflow.ones(2), refflow.ones(2)), refflow.ones(2)
    assert compiled(both, both).tolist() == [4, 4]


def test_an_earlier_result_is_not_overwritten(backend):
    compiled = warmed(lambda x: x.cumsum(0).flip(0).cumsum(0), refflow.ones(2))
    results = [compiled(refflow.full((2,), float(n))) for n in range(5)]
    assert [each.tolist() for each in results] == [[2 * n, 3 * n] for n in range(5)]


def test_arguments_and_results_are_not_kept_alive():
    x = refflow.ones(3)
    compiled = warmed(lambda x: x + 1, x)
    references = weakref.ref(x), weakref.ref(compiled(x))
    del x
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_threads_may_share_a_compiled_function():
    model, inputs, found = (
        nn.Sequential(nn.Linear(64, 64), nn.Softmax(1)),
        refflow.randn(4, 9, 64),
        {},
    )
    model.requires_grad_(False)
    compiled = warmed(model, inputs[0])

    def work(at):
        found[at] = refflow.stack([compiled(inputs[at]) for _ in range(50)])

    threads = [threading.Thread(target=work, args=(at,)) for at in range(4)]
    [each.start() for each in threads], [each.join() for each in threads]
    for at in range(4):
        assert_close(found[at], model(inputs[at]).expand(50, 9, 64))


def test_a_compiled_module_stands_for_the_original():
    model = nn.Linear(2, 2)
    compiled = refflow.compile(model, mode="reduce-overhead", dynamic=True)
    assert list(compiled.state_dict()) == ["_orig_mod.weight", "_orig_mod.bias"]
    compiled.eval().note = "kept"
    assert (compiled.in_features, model.training, model.note) == (2, False, "kept")
    assert model.train().training and compiled.training
    assert len(refflow.compile(nn.Sequential(model))) == 1
    twin, x = copy.deepcopy(compiled), refflow.ones(2)
    nn.init.zeros_(twin.weight)
    assert_close(twin(x), model.bias)
    assert not twin._orig_mod.eval().training and not twin.training


def test_a_module_compiles_in_place_and_its_copy_is_its_own():
    model, x = nn.Linear(2, 2), refflow.ones(2)
    model.compile(fullgraph=True)
    for _ in range(4):
        assert_close(model(x), F.linear(x, model.weight, model.bias))
    assert model.forward.graphs
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin.weight)
    assert_close(twin(x), model.bias)


def test_it_decorates_methods():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @refflow.compile(fullgraph=True)
        def scale(self, x):
            return x * self.factor

    two, three = Scaler(2), Scaler(3)
    assert [each.scale(refflow.ones(1)).item() for each in [two, three] * 4] == [2, 3] * 4


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        ({"model": 3}, TypeError, "int"),
        ({"mode": "quick"}, RuntimeError, "quick"),
        ({"recompile_limit": 0}, ValueError, "recompile_limit"),
        ({"backend": print}, NotImplementedError, "FX"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        refflow.compile(**arguments)
