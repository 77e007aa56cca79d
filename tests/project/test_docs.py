import os
import subprocess
import sys
from pathlib import Path

import pytest
from project.run_page import BLOCK

import refflow
from refflow.core.dispatch.op import OPS

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
WITH_SNIPPETS = [str(x.relative_to(ROOT)) for x in PAGES if BLOCK.search(x.read_text("utf-8"))]


@pytest.mark.parametrize("page", WITH_SNIPPETS)
def test_the_snippets_of_a_page_run(page, tmp_path):
    snippets = "".join(block[3] for block in BLOCK.finditer((ROOT / page).read_text("utf-8")))
    if '"cuda"' in snippets and not refflow.cuda.is_available():
        pytest.skip("needs a GPU (tests/with-standin-gpu provides a stand-in driver)")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    ran = subprocess.run(
        [sys.executable, Path(__file__).with_name("run_page.py"), ROOT / page],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout[-3000:] + ran.stderr[-3000:]
    for made in tmp_path.glob("*.svg"):  # a page may show the picture that it makes
        if (shown := (ROOT / page).with_name(made.name)).exists():
            assert shown.read_text("utf-8") == made.read_text("utf-8")


def test_every_op_has_a_docstring():
    assert [name for name, op in OPS.items() if not op.body.__doc__] == []
