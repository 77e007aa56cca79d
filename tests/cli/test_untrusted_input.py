"""A target's text stays text in all that the oracle writes, and a huge file is refused unread."""

import ast
import json
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import refflow
from refflow.cli import app
from refflow.oracle import Baseline, CannotCheckError
from refflow.oracle.porting import markdown
from refflow.oracle.reports import baseline
from refflow.serialization import load_safetensors, save_safetensors

SAMPLE = Path(__file__).parents[1] / "oracle" / "golden_v1"

NOISY = r"""
import numpy as np
from_numpy = np.array
TEXT = "\rLEAKED = 1\r\x00\x1b[2J\x0c\u2028\ud800</code><img src=LEAKED>"
class Odd:
    __repr__ = lambda self: "`` <img src=LEAKED> |\n\n# LEAKED"
def exp(input, note="`<img src=LEAKED>", odd=Odd()):
    raise RuntimeError("10% done" + TEXT)
def tan(input):
    return "two lines\nLEAKED = 1" + TEXT
def cos(input):
    return Odd()
sin = "`<img src=LEAKED>"
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_a_targets_text_stays_text_in_every_report():
    Path("noisy.py").write_text(NOISY)
    reports = "--json", "a.json", "--html", "a.html", "--junit", "a.xml"
    done = command("check", "noisy", "--only", "exp,tan,cos", "--quick", *reports)
    findings = json.loads(Path("a.json").read_text())["findings"]
    assert {each["op"] for each in findings} == {"exp", "tan", "cos"}
    for each in findings:
        assert "LEAKED" not in ast.dump(ast.parse(each["repro"]))
    program = next(each["repro"] for each in findings if each["op"] == "exp")
    assert b"10% done" in subprocess.check_output([sys.executable, "-c", program])
    assert "<img" not in Path("a.html").read_text()
    assert ET.parse("a.xml").find(".//img") is None
    assert all(line.isprintable() and line[:6] != "LEAKED" for line in done.output.split("\n"))


def test_a_targets_text_stays_text_in_mapping_tables():
    Path("noisy.py").write_text(NOISY)
    done = command("map", "noisy", "--only", "exp,sin,log")
    page = (
        MarkdownIt("commonmark")
        .enable("table")
        .render(done.stdout + markdown.page([], "<b>*kernels*"))
    )
    assert "&lt;img src=LEAKED&gt;" in page and "&lt;b&gt;*kernels*" in page
    assert not [tag for tag in ("<img", "<b>", "<em>", "<h1>LEAKED") if tag in page]


def test_a_programs_message_cannot_start_a_line_of_the_summary():
    tensors = load_safetensors(SAMPLE / "outputs.safetensors")
    case = next(name for name in tensors if name.endswith("/result")).partition("/")[0]
    message = refflow.tensor(list(b"no\n::error::LEAKED"), dtype=refflow.uint8)
    save_safetensors(tensors | {f"{case}/error": message}, "out.safetensors")
    done = command("golden", "verify", SAMPLE / "golden", "out.safetensors")
    assert done.exit_code == 1 and r"no\n::error::LEAKED" in done.output


def inflate(path):
    with open(path, "ab") as file:
        file.truncate(5 << 30)  # sparse


def assert_refused(done, why):
    assert done.exit_code == 2 and why in done.output, done.output


CHECK = "check", "numpy", "--only", "abs", "--quick"


@pytest.mark.parametrize("options", [(), ("--update-baseline",)])
def test_an_oversized_baseline_is_refused(options):
    inflate("known.json")
    assert_refused(command(*CHECK, "--baseline", "known.json", *options), "larger than 64 MiB")
    assert Path("known.json").stat().st_size == 5 << 30


def test_an_endless_baseline_is_refused():
    assert_refused(command(*CHECK, "--baseline", "/dev/zero"), "larger than 64 MiB")


@pytest.mark.parametrize("depth", [32, 500, 100_000])
def test_a_deeply_nested_baseline_is_refused(depth):
    nested = "[" * depth + "]" * depth
    head = '{"format": "refflow-baseline", "version": 1, "known": [], "more": '
    Path("known.json").write_text(head + nested + "}")
    assert_refused(command(*CHECK, "--baseline", "known.json"), "nested more than 32 deep")


def test_no_baseline_is_written_that_could_not_be_read(monkeypatch):
    monkeypatch.setattr(baseline, "LARGEST", 10)
    with pytest.raises(CannotCheckError, match="cannot write"):
        Baseline().write("known.json")


@pytest.mark.parametrize("pattern", ["manifest.json", "golden/*.safetensors", "outputs.*"])
def test_an_oversized_file_of_a_golden_folder_is_refused(pattern):
    shutil.copytree(SAMPLE, "sample")
    inflate(next(Path("sample").rglob(pattern)))
    done = command("golden", "verify", "sample/golden", "sample/outputs.safetensors")
    assert_refused(done, "it is larger than")


def test_an_oversized_adapter_is_refused():
    inflate("adapter.py")
    assert_refused(command("map", "adapter.py"), "larger than 16 MiB")


def test_a_file_that_is_no_case_list_is_refused():
    inflate("endless.txt")
    assert_refused(command("check", "numpy", "--cases", "endless.txt"), "a line has more than")
    Path("prose.txt").write_text("no call\n" * 20_000)
    assert_refused(command("check", "numpy", "--cases", "prose.txt"), "10,000 lines in a row")
