import pytest
from twins import as_in_torch


@pytest.mark.parametrize("scramble", [False, True])
@as_in_torch
def test_sobol_points_are_those_of_torch(lib, scramble):
    engine = lib.quasirandom.SobolEngine(40, scramble, seed=3)
    points = [engine.draw_base2(3), engine.draw(5), engine.fast_forward(1000).draw(30)]
    return points, engine.reset().draw(4, dtype=lib.float64)[1:], repr(engine)
