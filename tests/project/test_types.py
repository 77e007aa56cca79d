from pathlib import Path

from mypy import api

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = """
import refflow
import refflow.nn.functional as F

x = refflow.zeros(2, 3, dtype=refflow.float64)
y: refflow.Tensor = F.relu(x.erfinv_().sum(0, keepdim=True) @ x.T + 1)
refflow.add(y, 1, out=y)
refflow.linalg.inv(y).sort().indices
x.no_such_method()
x.sum(dim="first")
refflow.exp(3)
"""


def test_mypy_sees_derived_functions_and_methods(monkeypatch):
    monkeypatch.chdir(ROOT)
    report, _, _ = api.run(["--config-file=", "--follow-imports=silent", "-c", PROGRAM])
    lines = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert lines == {9, 10, 11}, report
