"""accelerate, peft and the rest. They need no download, but are too slow for `make test`."""

from unmodified import assert_cases_agree


def test_trainers_optimizers_and_generation_give_pytorchs_results(subtests, tmp_path):
    assert_cases_agree(subtests, tmp_path, "tooling", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
