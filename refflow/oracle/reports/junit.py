"""Renders a report as JUnit XML, with one test for each op."""

from __future__ import annotations

import xml.etree.ElementTree as ET

from refflow.oracle.reports.escaping import visible
from refflow.oracle.reports.report import Report


def render(report: Report) -> str:
    """Returns the XML. An op fails if it has a fault that the baseline does not list."""
    suites = ET.Element("testsuites", name="refflow check")
    suite = ET.SubElement(suites, "testsuite", name=visible(report.target))
    for op in dict.fromkeys(
        [*report.judged, *report.unsupported, *report.errors, *report.unreached]
    ):
        _fill(
            ET.SubElement(suite, "testcase", classname=visible(report.target), name=op), op, report
        )
    tags = {"tests": "", "failures": "/failure", "errors": "/error", "skipped": "/skipped"}
    for element in (suites, suite):
        for name, tag in tags.items():
            element.set(name, str(len(suite.findall(f"testcase{tag}"))))
    ET.indent(suites)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ET.tostring(suites, "unicode")}\n'


def _fill(test: ET.Element, op: str, report: Report) -> None:
    def child(tag: str, text: str = "", **attributes: str) -> None:
        shown = {name: visible(value) for name, value in attributes.items()}
        ET.SubElement(test, tag, shown).text = visible(text)

    found = [each for each in report.findings + report.suspects if each.op == op]
    news = [each for each in found if each.verdict.is_fault and not each.known]
    if news:
        message = f"{news[0].call}: {news[0].contrast}"
        child("failure", "\n".join(map(str, news)), type=news[0].verdict, message=message)
    elif op in report.errors:
        child("error", report.errors[op], message="the oracle itself failed")
    elif not report.judged[op]:
        child("skipped", message=next(iter(report.unsupported.get(op, ())), "not reached"))
    if others := [each for each in found if each not in news]:
        child("system-out", "\n".join(f"{'known: ' * each.known}{each}" for each in others))
