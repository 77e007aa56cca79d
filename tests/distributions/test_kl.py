import math

import pytest
import torch
from distribution_families import agree, build, with_gradients

import refflow
from refflow import distributions as d

PAIRS = [(p.__name__, q.__name__) for p, q in torch.distributions.kl._KL_REGISTRY]
PAIRS = [pair for pair in PAIRS if pair[0] not in ("ExponentialFamily", "TransformedDistribution")]


@pytest.mark.parametrize(("p", "q"), [*PAIRS, ("LogNormal",) * 2, ("Chi2", "Gamma")])
def test_every_pair_and_its_gradient_is_that_of_torch(p, q):
    def run(library):
        (first, leaves), (second, more) = build(library, p), build(library, q, 0.8)
        return with_gradients(
            library, library.distributions.kl_divergence(first, second), leaves + more
        )

    agree(run(refflow), run(torch))


@pytest.mark.parametrize(
    "name",
    [
        "Bernoulli",
        "Beta",
        "ContinuousBernoulli",
        "Dirichlet",
        "Exponential",
        "Gamma",
        "Normal",
        "Wishart",
    ],
)
def test_the_log_normalizer_gives_the_closed_forms_and_their_gradients(name):
    def run(entropy, divergence):
        (p, leaves), (q, more) = build(refflow, name), build(refflow, name, 0.8)
        return with_gradients(refflow, refflow.stack([entropy(p), divergence(p, q)]), leaves + more)

    generic = d.kl._KL_REGISTRY[d.ExponentialFamily, d.ExponentialFamily]
    agree(run(d.ExponentialFamily.entropy, generic), run(lambda p: p.entropy(), d.kl_divergence))


def test_only_outcomes_that_q_rules_out_make_it_infinite():
    t = refflow.tensor
    coins = d.kl_divergence(d.Bernoulli(t([0.0, 1, 0.5])), d.Bernoulli(t([0.0, 0, 1])))
    assert coins.tolist() == [0, math.inf, math.inf]
    logits = t([0.0, -math.inf], requires_grad=True)
    masked, steep = d.Categorical(logits=logits), d.Categorical(logits=t([-200.0, 0]))
    assert d.kl_divergence(masked, steep).item() == 200
    assert d.kl_divergence(steep, masked).item() == math.inf
    (d.kl_divergence(masked, steep) + masked.entropy()).backward()
    assert logits.grad.tolist() == [0, 0]


def test_a_registered_rule_wins_for_its_subclasses_and_ambiguity_warns():
    class Mine(d.Normal):
        pass

    mine, normal = Mine(0, 1), d.Normal(0, 1)
    assert d.kl_divergence(mine, normal) == 0
    d.register_kl(Mine, d.Normal)(lambda p, q: "left")
    d.register_kl(d.Normal, Mine)(lambda p, q: "right")
    assert (d.kl_divergence(mine, normal), d.kl_divergence(normal, mine)) == ("left", "right")
    with pytest.warns(RuntimeWarning, match=r"register_kl\(Mine, Mine\)"):
        assert d.kl_divergence(mine, mine) == "left"
    with pytest.raises(NotImplementedError, match="Normal to Cauchy"):
        d.kl_divergence(normal, d.Cauchy(0, 1))
