"""The oracle: judges an implementation of PyTorch's ops, within bounds that it derives.

    >>> from refflow import oracle
    >>> report = oracle.check("numpy", ["sign"], in_process=True)
    >>> [finding.call for finding in report.conventions if "NaN" in finding.reason]
    ['sign(float32([nan]))']

docs/oracle.md is the guide.
"""

from refflow.oracle.bounds.judge import Verdict
from refflow.oracle.bounds.rounding import Profile
from refflow.oracle.case import Case
from refflow.oracle.cases import cases_of
from refflow.oracle.kernels import KernelMismatchError, KernelReport, check_kernel
from refflow.oracle.matching import Expected, InconclusiveError, assert_matches, prepare
from refflow.oracle.models.comparing import Comparison, compare
from refflow.oracle.outcome import CannotCheckError
from refflow.oracle.parameters import OpCase, op_cases
from refflow.oracle.references import backward_of
from refflow.oracle.reports.baseline import Baseline
from refflow.oracle.reports.report import Finding, Report
from refflow.oracle.running.runner import check
from refflow.oracle.shadowing import KernelError, shadow
from refflow.oracle.targets.adapter import Adapter, Convention, Tape, Vjp
from refflow.oracle.targets.spelling import alike, formula, function

__all__ = [
    "Adapter",
    "Baseline",
    "CannotCheckError",
    "Case",
    "Comparison",
    "Convention",
    "Expected",
    "Finding",
    "InconclusiveError",
    "KernelError",
    "KernelMismatchError",
    "KernelReport",
    "OpCase",
    "Profile",
    "Report",
    "Tape",
    "Verdict",
    "Vjp",
    "alike",
    "assert_matches",
    "backward_of",
    "cases_of",
    "check",
    "check_kernel",
    "compare",
    "formula",
    "function",
    "op_cases",
    "prepare",
    "shadow",
]
