import os
import re
import shutil
import subprocess
import xml.etree.ElementTree as ET

import pytest

import refflow
from refflow.oracle.reports import junit, page

AWKWARD = '</code><script>alert(1)</script> ]]> & "quoted" \x00\x1b[31m\ud800\uffff'
ESCAPED = '</code><script>alert(1)</script> ]]> & "quoted" \\x00\\x1b[31m\\ud800\\uffff'


@pytest.fixture
def report(planted):
    def cos(x):
        if x.dtype == refflow.int8:
            raise ValueError(AWKWARD)
        return refflow.cos(x) * (1.001 if x.dtype == refflow.float32 else 1)

    def keep(case):
        return case.rule in ("plain", "dtypes")

    report = planted("cos", cos, keep=keep)
    report.extend(planted("sin", refflow.sin, keep=keep))
    return report


def test_junit_has_a_test_for_each_op_and_holds_any_text(report):
    suite = ET.fromstring(junit.render(report).encode())[0]
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert ESCAPED in suite.find("testcase[@name='cos']/failure").text
    assert not len(suite.find("testcase[@name='sin']"))


def test_junit_does_not_fail_for_known_faults(report):
    for finding in report.findings:
        finding.known = True
    suite = ET.fromstring(junit.render(report).encode())[0]
    assert suite.get("failures") == "0" and "known: cos" in suite.findtext("testcase/system-out")


def test_the_page_stands_alone_and_escapes_the_targets_text(report):
    text = page.render(report)
    assert text.count("<script") == 1 and "&lt;script&gt;alert(1)" in text
    assert all(each.isprintable() or each == "\n" for each in text)
    assert not re.search(r"https?:|src=|href=|url\(", text)
    assert 'title="int8: 1 unexpected error"' in text and 'class="blamed" d="M' in text


def test_a_plot_shows_the_error_in_ulps_against_the_input(report):
    (plot,) = [each.plot for each in report.findings if each.plot]
    assert plot.dtype == "float32" and set(plot.blamed) <= set(plot.points)
    assert all(1e-3 * 2**23 * 0.99 < error < 1e-3 * 2**24 * 1.01 for _, error in plot.points)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_filters_work_in_a_browser(report, tmp_path):
    clicks = """<script>
    const seen = [];
    const name = ({ dataset }) => dataset.verdict ?? dataset.op;
    const look = () => seen.push([...findings, ...rows].filter((e) => !e.hidden).map(name));
    const cell = document.querySelector('[data-op="cos"] [data-dtype="int8"]');
    for (const each of [cell, cell, chips[0], chips[0], clean]) { each.click(); look(); }
    document.title = seen.join("; ");
    </script>"""
    (tmp_path / "page.html").write_text(page.render(report) + clicks, encoding="utf-8")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = [f"--disable-{each}" for each in quiet] + ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", "--headless", "--no-first-run", f"--user-data-dir={tmp_path}", *flags]
    shown = subprocess.run(
        [*command, "--dump-dom", (tmp_path / "page.html").as_uri()], capture_output=True, text=True
    )
    value, error = (each.verdict for each in report.findings)
    both = f"{value},{error},cos"
    expected = [f"{error},cos", both, f"{value},cos", both, f"{both},sin"]
    assert re.search("<title>(.*)</title>", shown.stdout)[1].split("; ") == expected
