"""Shows the progress of a check on standard error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


@contextmanager
def progress_bar(at_first: str) -> Iterator[Callable[[str, int, int], None]]:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    label = TextColumn("{task.description}", markup=False)
    with Progress(*columns, label, console=console, transient=True) as bar:
        task = bar.add_task(at_first, total=None)

        def progress(op: str, done: int, total: int) -> None:
            bar.update(task, description=op, completed=done, total=total)
            if not console.is_terminal and done and done % 50 == 0:  # A log file cannot show a bar.
                console.print(f"{done} of {total} ops", highlight=False)

        yield progress
