import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from refflow.cli import app
from refflow.oracle.porting import tables


def mapped(*arguments):
    return CliRunner().invoke(app, ["map", *arguments])


def test_each_api_has_its_class(toy):
    classes = {each.name: each.likeness for each in tables.entries(toy)}
    expected = {
        "log": "same",
        "__version__": "same",
        "tanh": "more parameters in PyTorch",  # out=
        "distributions.Beta": "more parameters in PyTorch",
        "var": "other defaults",
        "argsort": "other usage",
        "cos": "other usage",
        "sub": "other usage",
        "rsqrt": "composed of several calls",
        "erf": "missing",  # the table has it, but this version does not
        "channel_shuffle": "missing",
        "amp.autocast": "missing",
        "cuda.is_bf16_supported": "missing",
        "flash_attn.__version__": "missing",
    }
    assert {name: classes[name] for name in expected} == expected


def test_every_parameter_of_both_sides_has_a_row_that_says_what_to_do(toy):
    text = mapped(toy, "--only", "index_select,var,__version__").stdout
    for row in [
        "| PyTorch | toy_adapter | Note |",
        "| `input` | `x` | Rename to `x`. |",
        "| `index` | `index` | Its position differs: pass it by keyword. |",
        "| `out=None` | - | Rewrite: copy the result into it. |",
        "| - | `mode='raise'` | Keep the default. |",
        "| `correction=None` | `ddof=0` | Rename to `ddof`. The default differs: pass `ddof=1`. |",
        "| `keepdim=False` | - | Drop it if it is `False`, and otherwise rewrite. |",
        "`'0.7'`",
    ]:
        assert row in text


def test_a_module_without_an_adapter_is_paired_by_name_and_position(toy):
    Path("like.py").write_text(
        "from refflow import from_numpy\n"
        "def tanh(x, *, out=None): ...\n"
        "def cos(input, fast=False, *, out=None): ...\n"
        "def tril(input, diagonal=1, *, out=None): ...\n"
    )
    found = tables.entries("like", ["tanh", "cos", "tril", "sin"])
    assert {each.name: each.likeness for each in found} == {
        "cos": "more parameters in the target",
        "sin": "missing",
        "tanh": "only names differ",
        "tril": "other defaults",
    }


def test_a_folder_gets_a_page_for_each_link_of_its_index(toy):
    assert mapped(toy, "--only", "gammainc,distributions.B*", "-o", "out/tables").exit_code == 0
    links = re.findall(r"\]\((.*?)\)", Path("out/tables/index.md").read_text())
    assert {"torch.igamma.md", "torch.distributions.Beta.md"} <= set(links)
    assert {each.name for each in Path("out/tables").iterdir()} == {"index.md", *links}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--only", "tahn"], "did you mean"),
        (["--only", "tanh", "-o", "toy.py/tables"], "cannot make the folder"),
        (["--only", "tanh", "-o", "absent/tables.md"], "cannot write"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(toy, options, cause):
    run = mapped(toy, *options)
    assert run.exit_code == 2
    assert cause in run.stderr
