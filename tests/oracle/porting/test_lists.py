import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from refflow.cli import app
from refflow.oracle import CannotCheckError
from refflow.oracle.porting import lists

LINES = [
    'toy.tanh(Tensor([3, 0, 5],"float64"), name="t", )',
    'toy.Tensor.cos(x=Tensor([7],"float32"), )',
    'toy.log(Tensor([40],"float32"), )',
    'toy.Tensor.__rsub__(Tensor([4],"float32"), 2.5, )',
    'toy.sum(Tensor([3, 4],"float32"), 1, "float64", True, )',
    'toy.var(Tensor([3, 9],"float64"), 1, )',
    'toy.pick(Tensor([5, 2],"float32"), Tensor([30],"int64"), axis=-1, )',
    'toy.cholesky(Tensor([2, 5, 5],"float64"), )',
    'toy.argsort(Tensor([3, 40],"int64"), unstable=False, )',
    "toy.ones(tuple(2,3,), Dtype(int64), )",
]


def checked(toy, content, **options):
    Path("list.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return lists.check_list(toy, Path("list.txt"), in_process=True, **options)


def test_each_call_is_mapped_back_and_only_the_wrong_one_is_blamed(toy):
    report = checked(toy, "\n".join(LINES))
    assert not report.unsupported
    assert report.judged.total() == len(report.judged) == len(LINES)
    assert [(each.op, each.rules) for each in report.findings] == [("cos", ["line 2"])]
    assert "toy.cos(" in report.findings[0].repro


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_marks_line_ends_blank_lines_and_repeats_change_nothing(toy, encoding):
    plain = checked(toy, LINES[1])
    text = f"{LINES[1]}\r\n\r\n  \r\n# again\r\n{LINES[1].replace(', )', ')')}\r\n"
    assert checked(toy, text.encode(encoding)).as_json() == plain.as_json()


def test_bad_and_oversized_lines_are_reported_by_number_and_the_rest_run(toy):
    lines = [
        'toy.tanh(open("evaluated", "w"), )',
        'toy.tanh(Tensor([65536, 65536],"float32"), )',
        "toy.ones(list[100000,100000,], )",
        "toy.ones(list[" + "1," * lists.LONGEST_LINE + "], )",
        "toy.tanh()",
        LINES[0],
    ]
    heard = []
    report = checked(toy, "\n".join(lines).encode() + b"\n\xff\x00\n", complain=heard.append)
    assert list(report.bad_lines) == [each.number for each in heard] == [1, 2, 3, 4, 5, 7]
    assert "inputs span 4,294,967,296 elements" in report.bad_lines[2]
    assert "results span 10,000,000,000 elements" in report.bad_lines[3]
    assert report.judged == {"tanh": 1}
    assert not Path("evaluated").exists()


def test_what_has_no_twin_is_unsupported_and_no_fault(toy):
    lines = [
        'toy.fused(Tensor([3],"float32"), )',
        'toy.pick(Tensor([5],"float32"), Tensor([3],"int64"), mode="wrap", )',
        'toy.sum(Tensor([3],"float32"), Tensor([],"int64"), )',
        'toy.tanh(Tensor([3],"float8_e4m3fn"), )',
        'toy.erf(Tensor([3],"float32"), )',
    ]
    report = checked(toy, "\n".join([*lines, LINES[0]]))
    assert list(report.unsupported) == [line.partition("(")[0] for line in lines]
    assert not report.findings
    assert not report.bad_lines
    assert report.share_run == "1 of the list's 6 calls ran (16%)"


DEFINED = """
from dataclasses import replace
from refflow.oracle.targets.paddle.definitions import DEFINITIONS

definitions = {name: DEFINITIONS[path] for name, path in
               {"scale": "scale", "stanh": "stanh", "gather": "gather"}.items()}
adapter = replace(adapter, ops={**adapter.ops, "mul": formula("{input} * {other}")},
                  definitions=definitions)
"""


def test_a_call_with_a_definition_runs_as_it_is_written(toy):
    Path(toy).write_text(Path(toy).read_text() + DEFINED)
    lines = [
        'toy.scale(Tensor([4],"float32"), 3.0, 0.5, False, None, None, )',
        'toy.gather(Tensor([3, 2],"float32"), Tensor([40, 1],"int64"), name="g", )',
        'toy.stanh(x=Tensor([4],"float32"), scale_a=2.0, )',
        'toy.scale(Tensor([4],"float32"), act="relu", )',
    ]
    report = checked(toy, "\n".join(lines))
    (finding,) = report.findings
    assert finding.rules == ["line 3"] and "toy.stanh(x=x, scale_a=2.0)" in finding.repro
    assert list(report.unsupported) == ["toy.scale"] and len(report.rules) == 3


def test_batches_add_up_to_one_report(toy, monkeypatch):
    text = "\n".join([LINES[1], 'toy.tanh(Tensor([3],"int8"), )', LINES[1].replace("7", "9")])
    whole = checked(toy, text)
    monkeypatch.setattr(lists, "_BATCH_CASES", 1)
    report = checked(toy, text)
    assert (report.judged, report.unsupported) == (whole.judged, whole.unsupported)
    assert [(each.cases, each.rules) for each in report.findings] == [(2, ["line 1", "line 3"])]


def test_a_list_with_nothing_to_judge_is_not_a_pass(toy):
    with pytest.raises(CannotCheckError, match="no call of a chosen op"):
        checked(toy, LINES[0], only=["cos"])
    with pytest.raises(CannotCheckError, match=r"cannot read absent\.txt"):
        lists.check_list(toy, Path("absent.txt"), in_process=True)


def test_the_command_names_bad_lines_and_exits_with_1_for_a_fault(toy):
    Path("list.txt").write_text(f"nonsense\n{LINES[1]}\n")
    run = CliRunner().invoke(app, ["check", toy, "--cases", "list.txt", "--json", "out.json"])
    assert run.exit_code == 1
    assert "list.txt, line 1: column 9: expected '('" in run.stderr
    assert list(json.loads(Path("out.json").read_text())["bad_lines"]) == ["1"]
