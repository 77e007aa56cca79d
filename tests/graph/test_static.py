import gc

import pytest

import refflow
from refflow import nn, optim
from refflow.nn import functional as F
from refflow.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error::refflow.graph.EagerWarning")


def parts(**group):
    refflow.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    optimizer = optim.SGD([{"params": model.parameters(), **group}], 0.1, momentum=0.9)
    return model, optimizer, optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


class Training(nn.Graph):
    def __init__(self, model, optimizer, scheduler):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer, lr_sch=scheduler)

    def build(self, x, y):
        loss = F.mse_loss(self.model(x).float(), y)
        loss.backward()
        return loss


class Inference(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def build(self, x):
        return {"y": [self.model(x), None]}


def batches(count=8):
    generator = refflow.Generator().manual_seed(1)
    return [[refflow.randn(6, n, generator=generator) for n in (4, 2)] for _ in range(count)]


def trained_eagerly(limit=None, amp=False):
    model, optimizer, scheduler = parts()
    for x, y in batches():
        with refflow.autocast("cpu", enabled=amp):
            F.mse_loss(model(x).float(), y).backward()
        if limit:
            nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
    return model.state_dict()


def trained(graph, data=None):
    for x, y in data or batches():
        graph(x, y)
    assert "matmul" in repr(graph)
    return graph.model.state_dict()


def test_each_call_steps_the_optimizer_and_its_scheduler():
    assert_close(trained(Training(*parts())), trained_eagerly())


@pytest.mark.parametrize(
    "scaler",
    [
        lambda: None,
        lambda: refflow.amp.StaticGradScaler(64),
        lambda: refflow.GradScaler("cpu", growth_interval=2),
    ],
)
@pytest.mark.parametrize("steps", [1, 3])
def test_scaling_accumulating_and_clipping_give_the_plain_steps(scaler, steps):
    graph = Training(*parts(clip_grad_max_norm=0.2))
    graph.set_grad_scaler(scaler())
    graph.config.set_gradient_accumulation_steps(steps)
    assert_close(trained(graph), trained_eagerly(limit=0.2))
    assert graph(*batches()[0]).shape == ((3,) if steps == 3 else ())


def test_a_step_that_overflows_is_skipped():
    graph, scaler = Training(*parts()), refflow.GradScaler("cpu", 4.0)
    graph.set_grad_scaler(scaler)
    before = {name: x.clone() for name, x in trained(graph).items()}
    graph(refflow.ones(6, 4), refflow.full((6, 2), refflow.inf))
    assert_close(graph.model.state_dict(), before)
    assert scaler.get_scale() == 2


def test_amp_is_autocast():
    graph = Training(*parts())
    graph.config.enable_amp(dtype=refflow.bfloat16)
    assert_close(trained(graph), trained_eagerly(amp=True))


def test_training_resumes_from_a_state_dict(tmp_path):
    first, second = Training(*parts()), Training(*parts())
    for x, y in batches()[:3]:
        first(x, y)
    refflow.save(first.state_dict(), tmp_path / "state")
    second.load_state_dict(refflow.load(tmp_path / "state"))
    assert_close(trained(second, batches()[3:]), trained_eagerly())
    with pytest.raises(RuntimeError, match="before the graph's first call"):
        second.load_state_dict(first.state_dict())


def test_the_first_call_fixes_the_mode_and_the_shapes():
    model, x = nn.Dropout().eval(), refflow.ones(50)
    graph = Inference(model)
    graph(x)
    model.train()
    for _ in range(4):
        assert_close(graph(x), {"y": [x, None]})
    assert model.training
    with pytest.raises(RuntimeError, match=r"\(50,\).*\(5,\)"):
        graph(refflow.ones(5))


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_iterates_in_each_call(wrap):
    def model():
        refflow.manual_seed(0)
        return wrap(nn.Linear(4, 9))

    graph, eager = Inference(model()), model()
    for x, _ in batches():
        assert_close(graph(x)["y"][0], eager(x))
    assert "mul" in repr(graph) or "div" in repr(graph)


def test_debug_prints_the_graph(capsys):
    graph = Inference(nn.Softmax(0))
    graph.debug(0)
    for _ in range(5):
        graph(refflow.ones(3))
    assert capsys.readouterr().out.count("softmax") == 1


def test_misuse_is_named():
    model, optimizer, _ = parts()
    graph = Training(*parts())
    graph.config.set_gradient_accumulation_steps(4)
    with pytest.raises(AttributeError, match="weight"):
        graph.weight = refflow.ones(1)
    with pytest.raises(AttributeError, match="add_optimizer"):
        graph.optimizer = optimizer
    with pytest.raises(RuntimeError, match=r"missing.*optimizer"):
        graph.load_state_dict({"model": model.state_dict()})
    with pytest.raises(RuntimeError, match="6 into 4"):
        graph(*batches()[0])


def test_gradients_from_elsewhere_do_not_count():
    """As when a GAN's generator is trained through its discriminator by another graph."""
    clean, soiled = Training(*parts()), Training(*parts())
    for x, y in batches():
        soiled.model(x).sum().backward()
        assert_close(soiled(x, y), clean(x, y))


class Ensemble(nn.Graph):
    def __init__(self):
        super().__init__()
        self.heads = {"all": [nn.Sequential(nn.Linear(4, 2), nn.Dropout()).eval() for _ in "ab"]}

    def build(self, x):
        return sum(head(x) for head in self.heads["all"])


def test_modules_in_lists_and_dicts_belong_to_the_graph():
    graph, twin, x = Ensemble(), Ensemble(), refflow.ones(3, 4)
    assert list(graph.state_dict()) == ["heads.all.0", "heads.all.1"]
    twin.load_state_dict(graph.state_dict())
    expected = twin(x)
    for _ in range(5):
        assert_close(graph(x), expected)
        graph.heads["all"][0].train()


def test_a_first_call_that_fails_fixes_nothing():
    graph = Inference(nn.Linear(4, 2))
    with pytest.raises(RuntimeError):
        graph(refflow.ones(3))
    assert graph(refflow.ones(4))["y"][0].shape == (2,)


def test_a_change_to_the_config_is_seen():
    graph = Inference(nn.Linear(4, 2))
    for _ in range(4):
        graph(refflow.ones(4))
    graph.config.enable_amp(dtype=refflow.bfloat16)
    assert graph(refflow.ones(4))["y"][0].dtype is refflow.bfloat16


class Calling(nn.Graph):
    def __init__(self, function, model=None):
        super().__init__()
        self.function, self.model, self.builds = function, model, 0

    def build(self, *args):
        self.builds += 1
        return self.function(*args)


def test_build_runs_once_and_other_python_state_is_read_once():
    factors = [2]
    graph = Calling(lambda x: x * factors[0])
    for x in refflow.randn(4, 3):
        assert_close(graph(x), x * 2)
        factors[0] += 1
    assert graph.builds == 1


CHANGES = {
    "in place": lambda layers: layers[0].weight.detach().mul_(2),
    "new data": lambda layers: setattr(layers[0].weight, "data", refflow.randn(4, 4)),
    "other strides": lambda layers: setattr(layers[0].weight, "data", refflow.randn(4, 4).t()),
    "new parameter": lambda layers: setattr(layers[0], "bias", nn.Parameter(refflow.randn(4))),
    "tied": lambda layers: setattr(layers[1], "weight", layers[0].weight),
    "through NumPy": lambda layers: layers[0].weight.detach().numpy().__imul__(3),
    "new layer": lambda layers: layers.append(nn.Tanh()),
    "tensor attribute": lambda layers: setattr(layers, "shift", refflow.randn(4)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_graph_follows_its_modules(change):
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    layers.shift = refflow.zeros(4)
    graph = Calling(lambda x: layers(x) + layers.shift, layers)
    for x in refflow.randn(4, 20, 4):
        assert_close(graph(x), layers(x) + layers.shift, rtol=1e-4, atol=1e-4)
        assert_close(graph(x), layers(x) + layers.shift, rtol=1e-4, atol=1e-4)
        CHANGES[change](layers)


def test_draws_buffers_constants_and_aliases_behave_as_in_eager_code():
    def outcomes(wrap):
        refflow.manual_seed(0)
        norm, seen = nn.BatchNorm1d(3), refflow.zeros(3)

        def function(x, y):
            total = refflow.tensor([1.0, 2.0, 3.0])
            total += norm(F.dropout(x)).sum(0)
            seen.add_(total)
            x += 1
            return total, y * 2, x[1:]

        call, found = wrap(function, norm), []
        for number in range(6):
            x = refflow.randn(4, 3)
            found.append([each.detach() for each in call(x, x if number > 3 else x + 1)] + [x])
        return found, seen, norm.state_dict()

    assert_close(outcomes(Calling), outcomes(lambda function, _: refflow.no_grad()(function)))


def test_a_lazy_module_is_initialised_only_once():
    layer, x = nn.LazyLinear(2), refflow.ones(3, 4)
    graph = Inference(layer)
    first = graph(x)
    for _ in range(3):
        assert_close(graph(x), first)
    assert "in0" in repr(graph)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = refflow.zeros(2)

    def forward(self, x):
        self.total = self.total + x
        return self.total


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: lambda x: x * x.sum().item(), "reads a tensor's values.*test_static.py"),
        (lambda: lambda x: x + refflow.manual_seed(0).initial_seed(), "seeds"),
        (Remembering, "replaces a tensor"),
    ],
)
def test_what_a_static_graph_cannot_repeat_runs_in_each_call_after_a_warning(make, words):
    function, eager = make(), make()
    graph = Calling(function, function if isinstance(function, nn.Module) else None)
    with pytest.warns(refflow.graph.EagerWarning, match=words):
        for x in refflow.arange(12.0).view(6, 2):
            assert_close(graph(x), eager(x))


def test_tracing_keeps_no_gradient_alive_so_none_is_copied():
    graph = Training(*parts())
    gc.disable()
    try:
        graph(refflow.randn(5, 4), refflow.randn(5, 2))
    finally:
        gc.enable()
    assert "[8,4] = matmul(" in repr(graph) and "[8,4] = copy(" not in repr(graph)
