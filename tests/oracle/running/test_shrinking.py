import contextlib
import io

import numpy as np

import refflow
from refflow.oracle.bounds.judge import Mismatch, Verdict
from refflow.oracle.case import call
from refflow.oracle.cases.inputs import Draw, given
from refflow.oracle.outcome import Outcome
from refflow.oracle.reports.report import by_cause
from refflow.oracle.running import shrinking
from refflow.oracle.running.trial import Trial


def draw(*shape, layout=None):
    return Draw(np.random.default_rng(0), layout=layout)(*shape)


def shrunk(case, fails, runs=200):
    """The inputs that are left, and how many reruns that took."""
    tried = []

    def failure(case):
        return Trial(case, Outcome(), Outcome(), Mismatch(Verdict.WRONG_VALUE, "", "", place=()))

    def rerun(case):
        tried.append(case)
        return failure(case) if fails(*case.args) else None

    return shrinking.shrink(failure(case), rerun, runs).case.args, len(tried)


def test_a_length_shrinks_to_where_the_fault_begins_and_its_recipe_follows():
    (x,), _ = shrunk(call(draw(300, 7, layout="transposed")), lambda x: len(x.values) > 64)
    assert x.values.shape == (65, 1) and x.view is None
    assert np.array_equal(eval(x.recipe).astype("float32"), x.base)


def test_dims_that_must_agree_are_cut_together():
    def fails(a, b):
        return a.values.shape[1] == b.values.shape[0] > 2

    (a, b), _ = shrunk(call(draw(5, 40), draw(40, 6)), fails)
    assert (a.values.shape, b.values.shape) == ((1, 3), (3, 1))


def test_strides_stay_if_the_fault_needs_them():
    (x,), _ = shrunk(
        call(draw(6, 9, layout="transposed")), lambda x: not x.values.flags.c_contiguous
    )
    assert x.values.shape == (2, 2)


def test_values_lose_their_digits_but_do_not_become_ties():
    (x,), _ = shrunk(call(given([1.2345, 1.4321])), lambda x: x.values.size == 2)
    assert np.array_equal(x.values, np.float32([1.2, 1.4]))


def test_the_reruns_are_limited():
    assert shrunk(call(draw(500, 30)), lambda x: False, runs=5)[1] == 5


def test_a_shrunk_repro_prints_what_it_claims(planted):
    def drops_the_tail(x, dim):
        return x[..., :40].sum(dim)

    case = call(draw(3, 129), 1).but(op="sum", form="sum")
    (finding,) = planted("sum", drops_the_tail, cases=[case]).findings
    assert finding.call == "sum(float32[1, 41], 1)"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(finding.repro, {})
    assert np.float32(printed.getvalue()) == np.float32(finding.actual)


def test_two_causes_are_two_findings_and_ops_share_a_cause(planted):
    def spoilt(function):
        return lambda x: function(x).nan_to_num(0) * (2 if x.dtype == refflow.int32 else 1)

    inputs = [given([np.nan, 1]), given([1, 2], "int32")]
    findings = [
        finding
        for op in ("sin", "cos")
        for finding in planted(
            op, spoilt(getattr(refflow, op)), cases=[call(x).but(op=op) for x in inputs]
        ).findings
    ]
    assert {group[0].cause: [each.op for each in group] for group in by_cause(findings)} == {
        "a NaN is lost": ["sin", "cos"],
        "on integers and bools": ["sin", "cos"],
    }
