"""`perdure copy`, which copies a namespace between stores."""

import contextlib
import sys
import time
from collections.abc import Iterator

import click

from perdure.cli.base import command, json_option, load_settings
from perdure.cli.output import format_count, print_json, print_notice
from perdure.engine.store_copy import ProgressCallback, copy_namespace

LOG_INTERVAL_S = 2.0


@command("copy")
@click.argument("source")
@click.argument("destination")
@json_option
async def copy_store(source: str, destination: str, as_json: bool) -> None:
    """Copy a namespace from SOURCE to DESTINATION, open runs included, and verify the copy.

    Each is a store's URL, or the path of an embedded file. Stop everything that uses SOURCE first.
    If the copy is interrupted, repeat the command to continue it.
    """
    settings = load_settings()
    with _show_progress() as report_progress:
        result = await copy_namespace(source, destination, settings, report_progress)
    if as_json:
        print_json(result)
        return
    click.echo(
        f"copied and verified namespace {settings.namespace!r}: "
        f"{format_count(result.verified_key_count, 'key')} in "
        f"{format_count(result.shard_count, 'shard')}, {result.written_key_count:,} written now"
    )
    print_notice("Run only DESTINATION from now on: SOURCE would repeat the open runs' activities.")


@contextlib.contextmanager
def _show_progress() -> Iterator[ProgressCallback]:
    """Shows a bar on a terminal, and otherwise logs each phase, and a line every few seconds."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    is_terminal, last_phase, last_logged_s = sys.stderr.isatty(), "", 0.0
    console = Console(stderr=True)
    bar = Progress(BarColumn(), "{task.description}", console=console, transient=True)

    def report_progress(phase: str, key_count: int, total: int | None) -> None:
        nonlocal last_phase, last_logged_s
        text = f"{phase}: {key_count:,}{'' if total is None else f' of {total:,}'} keys"
        if is_terminal:
            for task_id in bar.task_ids:
                bar.remove_task(task_id)
            bar.add_task(text, completed=key_count, total=total)
        elif key_count and (
            phase != last_phase or time.monotonic() - last_logged_s > LOG_INTERVAL_S
        ):
            last_phase, last_logged_s = phase, time.monotonic()
            print_notice(text)

    with bar if is_terminal else contextlib.nullcontext():
        yield report_progress
