"""The oracle: judges an implementation of PyTorch's ops, within bounds that it derives.

    >>> from refflow import oracle
    >>> report = oracle.check("numpy", ["sign"], in_process=True)
    >>> [finding.call for finding in report.findings if finding.verdict == "wrong value"]
    ['sign(float32([nan]))']

docs/oracle.md is the guide.
"""

from refflow.oracle.case import Case
from refflow.oracle.cases import cases_of
from refflow.oracle.judge import Verdict
from refflow.oracle.outcome import CannotCheckError
from refflow.oracle.report import Finding, Report
from refflow.oracle.runner import check
from refflow.oracle.targets.adapter import Adapter, Convention, Tape, Vjp
from refflow.oracle.targets.spelling import alike, formula, function

__all__ = [
    "Adapter",
    "CannotCheckError",
    "Case",
    "Convention",
    "Finding",
    "Report",
    "Tape",
    "Verdict",
    "Vjp",
    "alike",
    "cases_of",
    "check",
    "formula",
    "function",
]
