import pytest

from refflow import oracle
from refflow.core.op import OPS
from refflow.oracle.targets.numpy import SPELLINGS


@pytest.mark.parametrize(
    ("op", "verdict", "call", "printed"),
    [
        ("sum", "wrong value", "sum(float16[4099, 2] of 1.0, 0)", "2048.0"),
        ("add", "wrong dtype", "add(int64[3], float32[3])", "float64"),
        ("sum", "wrong shape", "sum(float32[2, 3, 4], ())", "(2, 3, 4)"),
        ("sign", "wrong value", "sign(float32([nan]))", "nan"),
    ],
)
def test_numpy_departs_from_pytorch_as_its_repro_shows(capsys, op, verdict, call, printed):
    findings = oracle.check("numpy", [op], in_process=True).findings
    (finding,) = [each for each in findings if (each.verdict, each.call) == (verdict, call)]
    assert "refflow" not in finding.repro
    exec(finding.repro, {})
    assert capsys.readouterr().out.strip() == printed == finding.actual


def test_the_table_names_only_ops_that_exist():
    assert SPELLINGS.keys() <= OPS.keys()
