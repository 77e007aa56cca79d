"""Checks a target on a PaddleAPITest list. The file is streamed, and judged in batches."""

from __future__ import annotations

import codecs
import functools
import hashlib
import io
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from refflow.oracle import targets
from refflow.oracle.case import Case
from refflow.oracle.cases import select
from refflow.oracle.outcome import CannotCheckError
from refflow.oracle.porting import listed
from refflow.oracle.porting.merging import merge
from refflow.oracle.porting.syntax import BadLineError, Call, parse
from refflow.oracle.porting.translation import Route, Translator
from refflow.oracle.reports.report import Report
from refflow.oracle.running import runner
from refflow.oracle.running.worker import Local, Worker
from refflow.oracle.targets.adapter import Definition
from refflow.oracle.targets.signature import Signature
from refflow.oracle.targets.target import UnsupportedError

LONGEST_LINE = 2**16  # In characters.
# The limits on the characters in one line, and on the bad lines in a row. A file that exceeds
# either is not a case list, and is refused as a whole.
LONGEST_SKIPPED, MOST_UNPARSED = 2**26, 10_000
_BATCH_ELEMENTS, _BATCH_CASES = 2**25, 20_000


class BadLine(NamedTuple):
    number: int
    reason: str


def check_list(
    target: str,
    path: Path,
    only: Sequence[str] = ("*",),
    *,
    seed: int = 0,
    python: str | None = None,
    budget: float | None = None,
    complain: Callable[[BadLine], None] | None = None,
    **options: Any,
) -> Report:
    """Runs `oracle.check` with `options` on the calls in a list.

    Each case's `rule` names its line, as in "line 7". `complain` is called for each line that
    cannot be run. The report also lists those lines in `bad_lines`.
    """
    if (adapter := targets.adapter_of(target)) is None:
        raise CannotCheckError(f"a case list needs a target with an adapter, and {target} has none")
    ops = set(select(only))
    report = Report(target, seed, device=options.get("device"), is_generated=False)
    with _opened(path) as file, closing(_host(target, python, options)) as worker:

        @functools.cache
        def describe(api: str) -> Signature | None:
            found: Signature | None = worker.ask("describe", api)()
            return found

        reader = _Reader(Translator(adapter, describe), ops, report, complain)
        deadline = time.monotonic() + (budget or math.inf)
        try:
            for batch in _batches(reader.cases(file)):
                if (left := deadline - time.monotonic()) <= 0:
                    report.skipped.update(case.op for case in batch)
                    report.unreached.append(f"the lines after {batch[-1].rule}")
                    break
                settings = {"seed": seed, "python": python, "budget": budget and left, **options}
                try:
                    merge(report, runner.check(target, cases=batch, **settings))
                except runner.NothingJudgedError as error:
                    merge(report, error.report)
                if report.interrupted:
                    break
        except KeyboardInterrupt:
            report.interrupted = True
    if not report.judged and not report.interrupted and not report.errors:
        reasons = (f"{api}: {why}" for api, each in report.unsupported.items() for why in each)
        example = f" ({reason})" if (reason := next(reasons, "")) else ""
        raise CannotCheckError(f"{path} has no call of a chosen op that can be judged{example}")
    return report


def _host(target: str, python: str | None, options: dict[str, Any]) -> Worker | Local:
    """Starts the target, which is only asked for signatures."""
    return (
        Local(target)
        if options.get("in_process")
        else Worker(target, runner.TIMEOUT, python=python)
    )


@dataclass
class _Reader:
    translator: Translator
    ops: set[str]
    report: Report
    complain: Callable[[BadLine], None] | None
    # The calls seen so far. Only digests are kept, since a list may have millions of calls.
    seen: set[bytes] = field(default_factory=set)
    unparsed: int = 0  # The number of bad lines since the last call.

    def cases(self, file: io.TextIOWrapper) -> Iterator[Case]:
        for number, line in enumerate(_lines(file), 1):
            try:
                yield from (case.but(rule=f"line {number}") for case in self._of_line(line))
            except BadLineError as error:
                self.report.bad_lines[number] = str(error)
                self.report.listed += 1
                if self.complain:
                    self.complain(BadLine(number, str(error)))
                if self.unparsed >= MOST_UNPARSED:
                    raise _no_list(file, f"{MOST_UNPARSED:,} lines in a row are no calls") from None

    def _of_line(self, line: str) -> list[Case]:
        if len(line) > LONGEST_LINE:
            self.unparsed += 1
            raise BadLineError(f"it is longer than {LONGEST_LINE:,} characters")
        # Joining files with `cat` leaves byte order marks inside.
        line = line.replace("\N{ZERO WIDTH NO-BREAK SPACE}", "")
        if not line.strip() or line.lstrip().startswith("#"):
            return []
        self.unparsed += 1
        call = parse(line)
        self.unparsed = 0
        digest = hashlib.blake2b(repr(call).encode(), digest_size=12).digest()
        if digest in self.seen:
            return []
        self.seen.add(digest)
        routes, defined = self.translator.routes(call.api), self.translator.definition(call.api)
        ops = {route.op for route in routes} | ({defined[1].op} if defined else set())
        if ops and not ops & self.ops:
            return []
        try:
            cases = self._of_call(call, [each for each in routes if each.op in self.ops], defined)
        except UnsupportedError as lack:
            self.report.unsupported.setdefault(call.api, Counter())[str(lack)] += 1
            cases = []
        self.report.listed += 1
        return cases

    def _of_call(
        self, call: Call, routes: list[Route], defined: tuple[str, Definition] | None
    ) -> list[Case]:
        """Returns a call's cases, from the adapter's definition or else the first op that fits."""
        if not routes and not defined:
            raise UnsupportedError("the adapter has no mapping for it")
        listed.require_runnable(call)
        lacks = []
        if defined and defined[1].op in self.ops:
            try:
                essential = self.translator.without_inert(call, defined[0])
                return listed.defined_cases(essential, *defined, self.report.seed)
            except UnsupportedError as lack:
                lacks.append(lack)
        for route in routes:
            try:
                arguments = self.translator.arguments(call, route)
                return listed.cases(route, arguments, self.report.seed)
            except UnsupportedError as lack:
                lacks.append(lack)
        raise lacks[0]


def _opened(path: Path) -> io.TextIOWrapper:
    """Opens a list in UTF-8, or in PowerShell's UTF-16. Invalid bytes spoil only their line."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise CannotCheckError(f"cannot read {path}: {error.strerror}") from None
    is_wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", errors="replace")


def _no_list(file: io.TextIOWrapper, why: str) -> CannotCheckError:
    return CannotCheckError(f"{file.name} is not a case list: {why}")


def _lines(file: io.TextIOWrapper) -> Iterator[str]:
    """Yields the lines. One that is too long is cut just beyond the limit."""
    while line := file.readline(LONGEST_LINE + 1):
        rest, length = line, len(line)
        while rest and not rest.endswith("\n"):
            rest = file.readline(LONGEST_LINE)
            if (length := length + len(rest)) > LONGEST_SKIPPED:
                raise _no_list(file, f"a line has more than {LONGEST_SKIPPED:,} characters")
        yield line.removesuffix("\n")


def _batches(cases: Iterator[Case]) -> Iterator[list[Case]]:
    batch: list[Case] = []
    elements = 0
    for case in cases:
        batch.append(case)
        elements += case.size
        if elements >= _BATCH_ELEMENTS or len(batch) >= _BATCH_CASES:
            yield batch
            batch, elements = [], 0
    if batch:
        yield batch
