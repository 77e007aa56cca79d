"""Pretrained models, the examples and JAX, in an environment that has no torch."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from PIL import Image
from skimage.data import coffee
from unmodified import assert_cases_agree

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def python():
    if not (named := os.environ.get("REFFLOW_TORCHLESS_PYTHON")):
        pytest.skip("`make test-peers` sets up the environment")
    assert "No module named 'torch'" in run(named, "-c", "import torch", check=False).stderr
    return named


def run(*command, check=True):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done


def example(python, name, *arguments):
    return run(python, "-m", "refflow", "run", f"examples/{name}.py", *arguments).stdout


def test_pretrained_models_give_pytorchs_outputs_gradients_and_text(python, subtests, tmp_path):
    assert_cases_agree(subtests, tmp_path, "pretrained", python)


def test_further_families_give_pytorchs_outputs_and_gradients(python, subtests, tmp_path):
    assert_cases_agree(subtests, tmp_path, "families", python, HF_HUB_OFFLINE="1")


def test_gpt2_continues_the_prompt(python):
    text = example(python, "gpt2_generate", "1, 2, 3, 4,", "--temperature", "0", "--tokens", "5")
    assert text.strip() == "1, 2, 3, 4, 5, 6, 7"


def test_detr_draws_a_box_around_the_cup(python, tmp_path):
    text = example(python, "detr_detect", "--output", tmp_path / "boxes.png")
    left, top, right, bottom = map(int, re.findall(r"\d+", re.search(r"cup .* at (.*)", text)[1]))
    drawn, middle = Image.open(tmp_path / "boxes.png"), ((left + right) // 2, (top + bottom) // 2)
    original = Image.fromarray(coffee())
    assert drawn.getpixel((left, bottom)) != original.getpixel((left, bottom))
    assert drawn.getpixel(middle) == original.getpixel(middle)


def test_bert_learns_to_judge_words_that_it_was_not_trained_on(python, tmp_path):
    text = example(python, "bert_finetune", "--output", tmp_path)
    before, *_, after = map(int, re.findall(r"accuracy (\d+)%", text))
    assert before < 90 < after and (tmp_path / "model.safetensors").exists()


EXCHANGE = """
import jax.numpy as jnp, refflow

for name in "bool uint8 int8 int16 int32 float16 bfloat16 float32 complex64".split():
    ours = refflow.arange(12).view(3, 4).to(getattr(refflow, name))
    for x in ours, ours.t():
        theirs = jnp.from_dlpack(x, copy=False)
        assert theirs.unsafe_buffer_pointer() == x.data_ptr(), name
        assert (theirs.dtype.name, theirs.tolist()) == (name, x.tolist())
    theirs = jnp.arange(12).reshape(3, 4).astype(name)
    taken = refflow.from_dlpack(theirs)
    assert taken.data_ptr() == theirs.unsafe_buffer_pointer(), name
    assert taken.dtype is ours.dtype and taken.equal(ours)
    print(name)
"""


def test_jax_shares_memory_both_ways(python):
    assert "bfloat16" in run(python, "-c", EXCHANGE).stdout
