"""Progress bars for long work. They are silent unless a caller, such as the command line, asks to see them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_console: ContextVar[Console | None] = ContextVar("console", default=None)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show progress bars and notices on standard error while the block runs."""
    token = _console.set(Console(stderr=True, markup=False, highlight=False, emoji=False))
    try:
        yield
    finally:
        _console.reset(token)


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar by so many units. Without a total, the bar only shows that time passes."""
    console = _console.get()
    if console is None or not console.is_terminal:
        yield lambda units: None
        return
    counts = [MofNCompleteColumn()] if total else []
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), *counts, TimeElapsedColumn()]
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:
        task = bars.add_task(description, total=total)
        yield lambda units: bars.advance(task, units)


def notify(message: str) -> None:
    """Tell the person who is watching something that they should know while they wait."""
    if console := _console.get():
        console.print(message, soft_wrap=True)
