"""Progress on standard error, and results as plain text."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from turnout._base.terminal import raw_stderr


class Report:
    def __init__(self, bars: Progress) -> None:
        self._bars = bars

    def stage(self, title: str, steps: int) -> Callable[[], None]:
        """Starts a progress bar, and returns what advances it."""
        for task in self._bars.task_ids:
            self._bars.remove_task(task)
        if self._bars.disable:
            self._bars.console.out(f"{title}...", highlight=False)
        task = self._bars.add_task(title, total=steps)
        return lambda: self._bars.advance(task)

    def line(self, text: str) -> None:
        self._bars.stop()
        print(text, flush=True)
        self._bars.start()


@contextmanager
def reporting() -> Iterator[Report]:
    console = Console(file=raw_stderr())
    # If rich took over the streams, it would pass on the control codes that others write to them.
    with Progress(
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    ) as bars:
        yield Report(bars)
