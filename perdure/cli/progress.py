"""Reports a run's pending operations while a command waits for the run."""

import asyncio
import itertools
import sys
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import perdure
from perdure.cli.output import escape_text, print_notice
from perdure.shared.backoff import compute_backoff
from perdure.shared.errors import PerdureError

# The initial and maximum polling intervals. They grow, since describing a large run is expensive.
TERMINAL_INTERVALS_S = (0.2, 1.0)
LOG_INTERVALS_S = (3.0, 30.0)
MAX_OPERATIONS = 8


async def wait_with_progress[T](handle: perdure.Handle[Any], call: Awaitable[T]) -> T:
    report_progress = _show_spinner if sys.stderr.isatty() else _log_changes
    progress_task = asyncio.create_task(report_progress(handle))
    try:
        return await call
    finally:
        progress_task.cancel()
        await asyncio.wait([progress_task])


@contextmanager
def warn_if_no_decider() -> Iterator[None]:
    """Prints a hint if the block is slow. Use it for calls that a live decider answers quickly."""
    hint = "waiting for a decider; `perdure workers` lists the live ones"
    timer = asyncio.get_running_loop().call_later(LOG_INTERVALS_S[0], print_notice, hint)
    try:
        yield
    finally:
        timer.cancel()


async def _poll_pending_operations(
    handle: perdure.Handle[Any], intervals_s: tuple[float, float]
) -> AsyncIterator[list[str]]:
    for poll_index in itertools.count():
        await asyncio.sleep(compute_backoff(poll_index, *intervals_s, factor=1.5))
        with suppress(PerdureError):  # The call that is being awaited reports any error.
            yield (await handle.describe()).waiting_for[:MAX_OPERATIONS]


async def _log_changes(handle: perdure.Handle[Any]) -> None:
    previous_operations: list[str] = []
    async for operations in _poll_pending_operations(handle, LOG_INTERVALS_S):
        if operations and operations != previous_operations:
            print_notice(f"{handle.id} is waiting: {'; '.join(operations)}")
        previous_operations = operations


async def _show_spinner(handle: perdure.Handle[Any]) -> None:
    await asyncio.sleep(TERMINAL_INTERVALS_S[0])  # A short run ends before rich is imported.
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots", Text(escape_text(handle.id)))
    with Live(spinner, console=Console(stderr=True), transient=True):
        async for operations in _poll_pending_operations(handle, TERMINAL_INTERVALS_S):
            spinner.update(text=Text("\n  ".join(map(escape_text, [handle.id, *operations]))))
