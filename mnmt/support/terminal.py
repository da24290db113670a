"""Messages and progress bars. They go to standard error, and take users' text as text."""

import datetime
import re
import time
from typing import Any

from rich import progress
from rich.console import Console
from rich.text import Text

_SECONDS_BETWEEN_LINES = 30
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but a tab and a line feed


def printable(text: str) -> str:
    """With each control character spelt out. In a path or a sentence, it could drive the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _Console(Console):
    def print(self, *objects: Any, **options: Any) -> None:
        super().print(*(printable(each) if isinstance(each, str) else each for each in objects), **options)


console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Description(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(printable(task.description))


class _Lines(progress.Progress):
    """Where there is no terminal to draw a bar on, it prints a line now and then."""

    def __init__(self) -> None:
        super().__init__(console=console, disable=True)
        self._printed = time.monotonic()

    def advance(self, task_id: progress.TaskID, advance: float = 1) -> None:
        self.update(task_id, advance=advance)

    def update(self, task_id: progress.TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        if time.monotonic() - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            task = next(task for task in self.tasks if task.id == task_id)
            of = f" of {task.total:,.0f}" if task.total else ""
            left = f", {datetime.timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
            console.print(f"{task.description}: {task.completed:,.0f}{of}{left}")


def progress_bar(show: bool = True) -> progress.Progress:
    """A bar that goes when its work is done. Into a pipe or a file, a long step prints a line every half minute."""
    if show and not console.is_terminal:
        return _Lines()
    return progress.Progress(
        _Description(),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not show,
    )
