import pytest
from fast.differential import KernelsOnly, assert_exact, assert_same, on_fast, on_reference

import refflow
from refflow.core.dispatch.backend import using
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("isa")


def assert_same_stream(draw):
    """Twice over, so that one starts part of the way through the twister's words."""

    def drawn():
        with refflow.random.fork_rng():
            refflow.manual_seed(7)
            first, state = draw(), refflow.get_rng_state()
            second = draw()
            refflow.set_rng_state(state)
            return first, second, draw(), refflow.get_rng_state()

    assert_exact(drawn)


@pytest.mark.parametrize("count", [16, 37, 5003])
@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_floats_are_those_of_the_reference(count, name):
    x = refflow.ones(count, dtype=getattr(refflow, name))
    assert_same_stream(lambda: refflow.rand_like(x))
    assert_same_stream(lambda: x.clone().uniform_(-0.3, 1.7))
    assert_same_stream(lambda: refflow.native_dropout(x, 0.5, True))
    assert_same_stream(lambda: F.dropout(x, 0.75))
    assert_same_stream(lambda: refflow.bernoulli(x / 4))
    if name != "float64":  # which shows the last bit of a logarithm, and NumPy's is not always C's
        assert_same_stream(lambda: x.clone().exponential_())
        assert_same_stream(lambda: x.clone().normal_(0.3, 1.7))


def test_many_normals_round_as_those_of_the_reference():
    assert_same_stream(lambda: refflow.randn(200_000))


def test_a_tensor_with_gaps_is_filled_in_its_memory_order():
    assert_same_stream(lambda: refflow.zeros(30, 40).t()[::2].uniform_())


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-5, 1000), (3, 2**40), (-(2**63), 2**63 - 1)])
def test_integers_are_those_of_the_reference(low, high):
    assert_same_stream(lambda: refflow.randint(low, high, (1500,)))


@pytest.mark.parametrize("n", [1, 2, 1500])
@pytest.mark.parametrize("dtype", [refflow.int64, refflow.float32])
def test_permutations_are_those_of_the_reference(n, dtype):
    assert_same_stream(lambda: refflow.randperm(n, dtype=dtype))


@pytest.mark.parametrize("method", ["uniform_", "normal_"])
def test_a_dense_tensor_is_filled_without_a_copy(method):
    x, strict = refflow.empty(30, 40), KernelsOnly()
    with using(strict):
        getattr(x, method)()
    assert [each.name for each in strict.ran] == [method[:-1]]
    assert x._version == 1


@pytest.mark.parametrize("count", [1, 2, 7, 15])
def test_a_few_normals_keep_their_spare_one(count):
    def drawn():
        with refflow.random.fork_rng():
            refflow.manual_seed(3)
            return refflow.randn(count), refflow.zeros(9, 5).t().normal_(1, 2), refflow.rand(2)

    assert_exact(drawn)


@pytest.mark.parametrize("count", [16, 21, 70_001])
def test_float64_normals_are_those_of_the_reference(count):
    def drawn():
        with refflow.random.fork_rng():
            refflow.manual_seed(3)
            return refflow.empty(count, dtype=refflow.float64).normal_(1, 2), refflow.rand(2)

    assert_same(on_fast(drawn), on_reference(drawn))
