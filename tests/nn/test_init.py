import pytest
from closeness import assert_close
from twins import assert_both_raise


@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        ("xavier_uniform_", (4, 3, 2), [2]),
        ("xavier_normal_", (4, 5), []),
        ("kaiming_uniform_", (4, 3, 2), [0.2, "fan_out"]),
        ("kaiming_normal_", (4, 5), []),
        ("trunc_normal_", (40,), []),
        ("trunc_normal_", (40,), [1, 2, 0, 3]),
        ("trunc_normal_", (40,), [0, 1, 1, 3]),
        ("trunc_normal_", (7,), [0, 1, -0.38, 0.38]),
        ("trunc_normal_", (7,), [0, 1, -0.39, 0.39]),
        ("orthogonal_", (2, 3, 2), [2]),
        ("orthogonal_", (6, 3), []),
        ("orthogonal_", (4, 4), []),
        ("sparse_", (5, 4), [0.5]),
        ("eye_", (2, 3), []),
        ("dirac_", (6, 2, 3, 2), [2]),
        ("dirac_", (2, 4, 3), []),
        ("xavier_uniform_", (0, 3), []),
        ("sparse_", (0, 3), [0.5]),
    ],
)
def test_values_and_the_stream_after_them_are_those_of_torch(name, shape, arguments):
    def fill(lib):
        weight = lib.nn.Parameter(lib.empty(shape, dtype=lib.float64))
        return getattr(lib.nn.init, name)(weight, *arguments), lib.rand(1)

    assert_close(fill)


def test_an_older_name_warns_and_fills():
    def fill(lib):
        with pytest.warns(FutureWarning):
            return lib.nn.init.constant(lib.empty(2), 3)

    assert_close(fill)


@pytest.mark.parametrize("name", ["eye_", "dirac_", "orthogonal_", "xavier_normal_"])
def test_a_vector_is_refused(name):
    assert_both_raise(lambda lib: getattr(lib.nn.init, name)(lib.ones(3)))
