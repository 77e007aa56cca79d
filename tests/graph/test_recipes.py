"""Training and decoding as people write them. Each recipe is a `make` for `assert_replays`."""

import copy

import pytest
from replays import assert_agrees, assert_replays

import refflow
from refflow import nn, optim
from refflow.nn import functional as F

ROUNDING = {"rtol": 1e-4, "atol": 1e-5}


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 3))


def stepping(model, optimizer=None, before=lambda: None, after=lambda: None):
    optimizer = optimizer or optim.Adam(model.parameters(), 0.01)

    def step(x):
        before()
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        after()
        return loss

    return step


def on_batches(step, *modules):
    return lambda number: (step(refflow.randn(5, 3)), [x.state_dict() for x in modules])


def moving_average(wrap):
    model = mlp()
    mean, other = copy.deepcopy(model), copy.deepcopy(model)

    @refflow.no_grad()
    def update():
        for p, q, r in zip(model.parameters(), mean.parameters(), other.parameters(), strict=True):
            q.lerp_(p, 0.1)
            r.data = 0.9 * r.data + 0.1 * p.data

    step, evaluate = wrap(stepping(model, after=update)), refflow.no_grad()(wrap(other))
    return on_batches(lambda x: (step(x), evaluate(x)), mean)


def accumulation(wrap):
    model = mlp()
    optimizer = optim.AdamW(model.parameters())

    @wrap
    def step(x, is_last):
        (model(x).square().mean() / 3).backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()

    return lambda number: (step(refflow.randn(5, 3), number % 3 == 2), model.state_dict())


def gan(wrap):
    maker, judge = mlp(nn.BatchNorm1d(4)), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 1))
    first, second = optim.Adam(judge.parameters()), optim.RMSprop(maker.parameters())

    @wrap
    def step(real):
        fake = maker(refflow.randn(5, 3))
        first.zero_grad()
        (slope,) = refflow.autograd.grad(
            judge(real.requires_grad_()).sum(), real, create_graph=True
        )
        (judge(fake.detach()).mean() - judge(real).mean() + slope.square().sum()).backward()
        first.step()
        judge.requires_grad_(False)
        second.zero_grad()
        F.softplus(-judge(fake)).mean().backward()
        second.step()
        judge.requires_grad_(True)
        return real, real.grad

    return on_batches(step, maker, judge)


def frozen_and_tied(wrap):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[2].weight = model[1].weight
    call = on_batches(wrap(stepping(model)), model)
    return lambda number: (model[0].requires_grad_(number > 6) and None, call(number))


def autocast(wrap):
    model = mlp(nn.LayerNorm(4))
    step = wrap(stepping(model))
    return refflow.autocast("cpu", refflow.bfloat16)(on_batches(step, model))


def modes_in_turn(wrap):
    model = wrap(mlp())
    modes = refflow.inference_mode, refflow.no_grad, refflow.enable_grad

    def call(number):
        with modes[number % 3]():
            return model(refflow.randn(2, 3))

    return call


def reloading(wrap):
    model = mlp()
    optimizer, saved = optim.Adam(model.parameters()), []
    call = on_batches(wrap(stepping(model, optimizer)), model)

    def reloaded(number):
        if number == 2:
            saved.append(copy.deepcopy(optimizer.state_dict()))
        if number in (6, 12):
            optimizer.load_state_dict(saved[0])
        return call(number), optimizer.state_dict()["state"]

    return reloaded


def lazy_layers(wrap):
    model = wrap(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()))
    return on_batches(model)


def initialised_from_data(wrap):
    class Centre(nn.Module):
        mean = None

        def forward(self, x):
            if self.mean is None:
                self.mean = x.mean().item()
            return x - self.mean

    centre = Centre()
    centre.mean = None
    return on_batches(wrap(centre))


def through_time(wrap):
    cell = nn.LSTMCell(3, 2)
    step, optimizer = wrap(cell), optim.SGD(cell.parameters(), 0.1)

    def call(number):
        state = None
        for x in refflow.randn(3, 5, 3):
            state = step(x, state)
        optimizer.zero_grad()
        state[0].sum().backward()
        optimizer.step()
        return cell.state_dict()

    return call


def static_cache(wrap):
    project, keys = nn.Linear(3, 3), refflow.zeros(1, 20, 3)

    @wrap
    @refflow.no_grad()
    def decode(x, position):
        keys.index_copy_(1, position, project(x))
        return F.scaled_dot_product_attention(x, keys, keys, (refflow.arange(20) <= position)[None])

    return lambda number: decode(refflow.randn(1, 1, 3), refflow.tensor([number]))


def own_generator(wrap):
    generator = refflow.Generator()
    noisy = wrap(lambda x: F.dropout(x) + refflow.randn(3, generator=generator))

    def call(number):
        if number % 5 == 0:
            generator.manual_seed(number), refflow.manual_seed(number)
        return noisy(refflow.ones(3)), generator.get_state()

    return call


def nested(wrap):
    model = mlp()
    return on_batches(wrap(stepping(refflow.compile(model))), model)


def attack(wrap):
    model = mlp()

    @wrap
    def perturbed(x):
        x = x.detach().clone().requires_grad_()
        model(x).sum().backward()
        return x + 0.1 * x.grad.sign()

    return lambda number: perturbed(refflow.randn(5, 3)).detach()


def physics(wrap):
    model = mlp()

    @wrap
    def residual(x):
        x.requires_grad = True
        return refflow.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    def call(number):
        residual(x := refflow.randn(5, 3)).backward()
        return x.grad, model[0].weight.grad

    return call


def variational(wrap):
    model, Normal = nn.Linear(3, 4), refflow.distributions.Normal

    def bound(x):
        mean, spread = model(x).chunk(2, -1)
        guess = Normal(mean, spread.exp())
        return guess.rsample() + refflow.distributions.kl_divergence(guess, Normal(0.0, 1.0))

    return on_batches(wrap(stepping(bound, optim.Adam(model.parameters()))), model)


RECIPES = [moving_average, accumulation, gan, frozen_and_tied, autocast, modes_in_turn, reloading]
RECIPES += [lazy_layers, through_time, static_cache, own_generator, nested]
RECIPES += [attack, physics, variational]


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_is_replayed_with_eagers_results(recipe):
    assert_replays(recipe, 15, **ROUNDING)


def test_a_layer_may_initialise_itself_from_its_data():
    assert_agrees(initialised_from_data)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
@pytest.mark.parametrize("dtype", [refflow.float16, refflow.bfloat16, refflow.complex64])
def test_any_parameter_can_be_trained(shape, dtype):
    def make(wrap):
        w = nn.Parameter(refflow.randn(shape, dtype=dtype))
        optimizer = optim.SGD([w], 0.1, momentum=0.5)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (y := w * x + w.conj()).abs().sum().backward()
            optimizer.step()
            return y.detach()

        return lambda number: (step(refflow.randn(shape, dtype=dtype)), w)

    assert_replays(make)


def test_a_rate_that_the_step_sets_is_the_one_that_it_uses():
    def make(wrap):
        model = mlp()
        optimizer = optim.SGD(model.parameters(), 0.1)
        inner = stepping(model, optimizer)

        @wrap
        def step(x, rate):
            optimizer.param_groups[0]["lr"] = rate
            return inner(x)

        return lambda number: step(refflow.randn(5, 3), [0.1, 0.5][number % 2])

    assert_agrees(make, 12)


def test_a_scheduler_sees_what_the_step_has_counted():
    def make(wrap):
        model, done = mlp(), 0
        optimizer = optim.SGD(model.parameters(), 0.1)
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1 / (1 + done))

        def count():
            nonlocal done
            done += 1
            scheduler.step()

        return on_batches(wrap(stepping(model, optimizer, after=count)), model)

    assert_agrees(make, 8)


def test_a_growing_cache_gives_eagers_results():
    def make(wrap):
        decode, cache = wrap(lambda x, cache: cache.append(x * 2) or refflow.cat(cache)), []
        return lambda number: (number % 4 or cache.clear(), decode(refflow.randn(1), cache))

    assert_agrees(make, 20)


def test_a_write_through_a_view_reaches_the_history_of_its_base():
    def make(wrap):
        w, scale = refflow.randn(2, requires_grad=True), wrap(lambda part, w: part.mul_(w) * 1)

        def call(number):
            whole = refflow.randn(4, requires_grad=True) * 1
            scale(whole[:2], w)
            return refflow.autograd.grad(whole.sum(), w)

        return call

    assert_agrees(make)


def test_a_returned_view_is_a_view():
    def make(wrap):
        first = wrap(lambda x: x[:1])

        def call(number):
            x, w = refflow.ones(2), refflow.randn(1, requires_grad=True)
            first(x).mul_(w)
            return refflow.autograd.grad(x.sum(), w)

        return call

    assert_agrees(make)


def test_results_that_share_memory_share_their_history():
    def make(wrap):
        both = wrap(lambda x: (y := x * 2, y[:1]))

        def call(number):
            x = refflow.randn(2, requires_grad=True)
            whole, part = both(x)
            part.mul_(3)
            return refflow.autograd.grad(whole.sum() + part.sum(), x)

        return call

    assert_replays(make)


def test_backward_through_a_history_from_outside_is_not_frozen():
    def make(wrap):
        w = refflow.ones(2, requires_grad=True)
        backward = wrap(lambda loss: (w.grad, loss.backward())[1])

        def call(number):
            w.grad = None
            backward(w.sum() if number < 5 else -w.sum())
            return w.grad

        return call

    assert_agrees(make, 7)


def test_a_backward_pass_that_keeps_notes_keeps_them():
    def make(wrap):
        notes = []

        class Noting(refflow.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 1)
            backward = staticmethod(lambda ctx, grad: notes.append(grad * 2) or grad)

        function = wrap(lambda x: Noting.apply(x))

        def call(number):
            function(refflow.ones(2, requires_grad=True)).backward(refflow.randn(2))
            return notes

        return call

    assert_agrees(make)


def test_a_view_cannot_be_detached_in_a_replay_either():
    compiled = refflow.compile(lambda x: x.detach_(), fullgraph=True)
    for _ in range(4):
        compiled(refflow.ones(2))
    with pytest.raises(RuntimeError, match="view"):
        compiled(refflow.ones(3)[1:])


@pytest.mark.parametrize("bad", [range(4), range(5, 7)], ids=["at first", "once optimised"])
def test_an_error_that_the_code_catches_is_caught(bad):
    def lookup(table, index):
        try:
            return table.index_select(0, index)
        except IndexError:
            return table[:1] * 0

    def make(wrap):
        wrapped = wrap(lookup)
        return lambda number: wrapped(refflow.randn(3), refflow.tensor([9 * (number in bad)]))

    assert_replays(make, 9)


def test_training_goes_on_after_a_bad_batch():
    def make(wrap):
        model = mlp(nn.Dropout(), nn.BatchNorm1d(4))
        optimizer = optim.Adam(model.parameters())

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        def call(number):
            x, y = refflow.randn(5, 3), refflow.randint(3, (5,))
            if number in (1, 7):
                with pytest.raises(IndexError):
                    step(x, y + 3)
            return step(x, y), model.state_dict()

        return call

    assert_replays(make, 10)
