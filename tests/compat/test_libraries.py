"""timm, torchvision and transformers, unmodified, on PyTorch and on refflow."""

from unmodified import assert_cases_agree


def test_tiny_models_give_pytorchs_outputs_and_gradients(subtests, tmp_path):
    # Small tensors gain nothing from threads, and other tests are running beside this one.
    assert_cases_agree(subtests, tmp_path, "tiny", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
