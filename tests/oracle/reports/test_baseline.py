import pytest

import refflow
from refflow.oracle import Baseline, CannotCheckError


def wrong_in(*dtypes):
    return lambda x: refflow.neg(x) * 2 if x.dtype in dtypes else refflow.neg(x)


@pytest.fixture
def check(planted):
    """All of the cases of `neg`, as a baseline needs them to call a fault fixed."""

    def run(*dtypes, **options):
        report = planted("neg", wrong_in(*dtypes), **options)
        if "quick" not in options:
            report.skipped.clear()  # the fixture leaves out the other spellings
        return report

    return run


@pytest.fixture
def known(check):
    return Baseline().updated(check(refflow.float16))


def test_a_listed_fault_is_no_news_with_any_seed(check, known):
    report = check(refflow.float16, baseline=known, seed=1)
    assert report.findings and not report.news and not known.fixed(report)


def test_the_same_verdict_in_another_dtype_is_news_with_a_repro_of_its_own(check, known):
    news = check(refflow.float16, refflow.float64, baseline=known).news
    assert news and all(each.dtypes == ["float64"] and "float64" in each.repro for each in news)


def test_a_fault_is_fixed_only_if_all_cases_ran(check, known):
    assert known.fixed(check()) == [("neg", "wrong value")]
    assert not known.updated(check()).entries
    assert known.updated(check(quick=True)) == known


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_reads_the_same_with_a_bom_crlf_and_blank_lines(known, tmp_path, encoding):
    path = tmp_path / "baseline.json"
    known.write(path)
    path.write_bytes(("\n" + path.read_text()).replace("\n", "\r\n\r\n").encode(encoding))
    assert known.entries and Baseline.read(path) == known


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not JSON"),
        ('{"version": 1, "findings": []}', '"format" is not'),
        ('{"format": "refflow-baseline", "version": 2, "known": []}', "version 2"),
        ('{"format": "refflow-baseline", "version": 1}', "no list"),
        ('{"format": "refflow-baseline", "version": 1, "known": [{"op": "sum"}]}', "entry 1"),
    ],
)
def test_a_bad_baseline_says_what_is_wrong(tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(CannotCheckError, match=cause):
        Baseline.read(tmp_path / "bad.json")
