"""Every in-place op, through every kind of view, has the gradients that it should.

`fuzzing/` makes the programs from the op registry. With REFFLOW_ALL_CASES=1 each pair of a write
and a view is tried several times.
"""

import os

import pytest
from fuzzing import catalog, checks, programs

import refflow

THOROUGH = bool(os.environ.get("REFFLOW_ALL_CASES"))
PROGRAMS_PER_BATCH = 154
BATCHES = {"fast": 120, "reference": 60, "cuda": 12} if THOROUGH else {"fast": 8, "reference": 3}
BATCHES.setdefault("cuda", 1)
STARTS = {"fast": 0, "reference": 1_000_000, "cuda": 2_000_000}


@pytest.mark.parametrize(
    ("backend", "batch"), [(name, batch) for name in BATCHES for batch in range(BATCHES[name])]
)
def test_derivatives_and_hooks_agree_with_torch_and_finite_differences(backend, batch):
    if backend == "cuda" and not refflow.cuda.is_available():
        pytest.skip("needs a GPU or the stand-in driver")
    first = STARTS[backend] + batch * PROGRAMS_PER_BATCH
    confirmed = 0
    with refflow.set_backend(backend, exact_rng=True):
        for seed in range(first, first + PROGRAMS_PER_BATCH):
            program = programs.generate(seed)
            try:
                confirmed += checks.check(program)
            except Exception as error:
                error.add_note(str(program))
                raise
    assert confirmed > PROGRAMS_PER_BATCH, "finite differences confirmed too few derivatives"


def test_the_programs_reach_every_write_and_every_view():
    used = set().union(*(programs.generate(seed).used for seed in range(3 * len(catalog.writes()))))
    assert len(catalog.views()) > 40
    assert {*catalog.writes(), *catalog.views()} - used == set()
