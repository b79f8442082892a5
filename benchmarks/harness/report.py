"""Writes results as Markdown to stdout and as JSON to a file, and progress to stderr."""

import functools
import json
import math
import os
import platform
import statistics
import tempfile
import time
import traceback
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import click
import psutil
import uvloop

type Cell = str | int | float | None
type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def format_cell(cell: Cell) -> str:
    """Formats a float with at least three significant digits, and an integer exactly."""
    if cell is None or isinstance(cell, str):
        return cell or ""
    if isinstance(cell, int) or cell == 0:
        return f"{cell:,.0f}"
    return f"{cell:,.{max(0, 2 - math.floor(math.log10(abs(cell))))}f}"


def print_progress(text: str) -> None:
    click.echo(text, err=True)


@dataclass
class Table:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[Cell, ...]] = field(default_factory=list)

    def add_row(self, *cells: Cell) -> None:
        self.rows.append(cells)

    def to_markdown(self) -> str:
        lines = [self.columns, *([format_cell(cell) for cell in row] for row in self.rows)]
        widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
        numeric_flags = [
            any(isinstance(cell, int | float) for cell in column)
            for column in zip(*self.rows, strict=True)
        ]
        layout = list(zip(widths, numeric_flags, strict=True))
        separators = ["-" * (width - 1) + (":" if numeric else "-") for width, numeric in layout]
        lines.insert(1, separators)
        padded_lines = (
            " | ".join(
                text.rjust(width) if numeric else text.ljust(width)
                for text, (width, numeric) in zip(line, layout, strict=True)
            )
            for line in lines
        )
        return f"### {self.title}\n\n" + "".join(f"| {line} |\n" for line in padded_lines)


@dataclass
class Report:
    machine: str
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def add_table(self, title: str, *columns: str) -> Table:
        self.tables.append(Table(title, columns))
        return self.tables[-1]

    @contextmanager
    def capture_failure(self, label: str) -> Iterator[None]:
        """Records an exception from the block, so that the suite fails after its other cases."""
        print_progress(f"{label} ...")
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            first_line = traceback.format_exception_only(cause)[0].splitlines()[0]
            self.failures.append(f"FAILED {label}: {first_line}")

    def to_markdown(self) -> str:
        tables = [table.to_markdown() for table in self.tables if table.rows]
        notes = "".join(f"- {note}\n" for note in [self.machine, *self.notes, *self.failures])
        return "\n".join([*tables, notes])


def describe_machine() -> str:
    """Includes the fsync latency in TMPDIR, where the servers store their data."""
    latencies_s = []
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(50):
            start_time_s = time.perf_counter()
            file.write(bytes(512))
            os.fsync(file.fileno())
            latencies_s.append(time.perf_counter() - start_time_s)
    return (
        f"{os.process_cpu_count()} cores ({platform.machine()}, "
        f"{psutil.cpu_percent(0.3):.0f}% busy before the run), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}; "
        f"an fsync takes {format_cell(1000 * statistics.median(latencies_s))} ms."
    )


def define_suite(function: Callable[..., Awaitable[None]]) -> click.Command:
    """Converts `async def function(report, **options)` to a command with a `--json` option."""

    @click.command()
    @click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path))
    @functools.wraps(function)
    def run_command(json_path: Path | None, **options: Any) -> None:
        report = Report(describe_machine())

        async def main() -> None:
            await function(report, **options)

        try:
            uvloop.run(main())
        finally:
            click.echo(report.to_markdown())
        if json_path:
            json_path.parent.mkdir(parents=True, exist_ok=True)
            json_path.write_text(json.dumps(asdict(report), indent=1) + "\n")
        if report.failures:
            raise SystemExit(1)

    return run_command


def add_selection_option(flag: str, names: Collection[str]) -> Decorator:
    """Adds an option that selects from `names` by name or prefix. The default is all of them."""
    choices = ", ".join(names)

    def parse_selection(_context: object, _option: object, text: str) -> list[str]:
        selected: set[str] = set()
        for prefix in text.split(","):
            matches = [name for name in names if name.startswith(prefix)]
            if not matches:
                raise click.BadParameter(f"got {prefix!r}, expected a prefix of one of {choices}")
            selected.update([prefix] if prefix in names else matches)
        return [name for name in names if name in selected]

    help_text = f"Comma-separated names or prefixes: {choices}."
    return click.option(flag, default="", callback=parse_selection, help=help_text)


def add_duration_option(default_s: float) -> Decorator:
    return click.option(
        "--seconds",
        "duration_s",
        type=click.FloatRange(0, min_open=True),
        default=default_s,
        show_default=True,
        help="The duration of each measurement.",
    )
