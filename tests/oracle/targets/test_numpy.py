import pytest

from refflow import oracle


@pytest.mark.parametrize(
    ("op", "verdict", "rule", "printed"),
    [
        ("sum", "wrong value", "long", "2048.0"),
        ("add", "convention", "promotion", "float64"),
        ("sign", "convention", "NaN, infinities and zeros", "nan"),
    ],
)
def test_numpy_departs_from_pytorch_as_its_repro_shows(capsys, op, verdict, rule, printed):
    report = oracle.check("numpy", [op], in_process=True, keep=lambda case: case.rule == rule)
    found = [each for each in report.findings + report.conventions if each.verdict == verdict]
    finding = next(each for each in found if each.actual == printed)
    assert "refflow" not in finding.repro
    exec(finding.repro, {})
    assert capsys.readouterr().out.strip() == printed
