"""Libraries that want NumPy's arrays take tensors. DLPack is tested in `core` and in `peers`."""

import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import LinearRegression

import refflow


def test_matplotlib_draws_tensors():
    x, axes = refflow.arange(6.0).view(3, 2), Figure().subplots()
    (line,) = axes.plot(x[:, 0], x[:, 1])
    for drawn in line.get_xydata(), axes.imshow(x).get_array(), axes.scatter(*x.T).get_offsets():
        assert drawn.tolist() == x.tolist()


def test_scikit_learn_fits_tensors_as_it_fits_arrays():
    x, y = np.random.default_rng(0).random((2, 9, 2))
    expected = LinearRegression().fit(x, y).predict(x)
    x, y = refflow.tensor(x), refflow.tensor(y)
    np.testing.assert_array_equal(LinearRegression().fit(x, y).predict(x), expected)
