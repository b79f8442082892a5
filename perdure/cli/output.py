"""Printing. Results go to standard output, and everything else to standard error.

User data passes through `escape_text` or `to_json`, so that a terminal cannot interpret it.
"""

import sys
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from datetime import datetime

import click

from perdure.shared.json_output import UNSAFE_CHARACTER, iter_json_array, to_json

type Columns[R] = dict[str, Callable[[R], object]]  # title → function that reads a record's cell

UNBOUNDED_WIDTH = 100_000
STATUS_COLORS = {
    "running": "cyan",
    "completed": "green",
    **dict.fromkeys(["stuck", "failed", "timed_out"], "red"),
    **dict.fromkeys(["paused", "cancelled", "terminated"], "yellow"),
}


def escape_text(text: str, *, multiline: bool = False) -> str:
    if multiline:
        return "\n".join(map(escape_text, text.split("\n")))
    return UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def print_json(value: object) -> None:
    click.echo(to_json(value, 2 if sys.stdout.isatty() else None))


def print_payload(value: object) -> None:
    """Prints a user's value as JSON. It may hold types that JSON lacks, such as a set or a date."""
    from perdure.shared.payloads.codec import encode, to_plain

    print_json(to_plain(encode(value)))


def print_notice(text: str) -> None:
    click.echo(escape_text(text), err=True)


def truncate_text(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_cell(value: object) -> str:
    """Formats a datetime in the local time zone, and None as an empty string."""
    if isinstance(value, datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
    if isinstance(value, list | tuple):
        return ", ".join(map(format_cell, value))
    return "" if value is None else escape_text(str(value))


def print_table[R](records: Iterable[R], columns: Columns[R]) -> None:
    """Never truncates: long cells wrap on a terminal, and a pipe gets one line per record."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    def create_cell(title: str, record: R) -> Text:
        text = format_cell(columns[title](record))
        return Text(text, STATUS_COLORS.get(text, "") if title == "STATUS" else "")

    table = Table(*(Column(title, overflow="fold") for title in columns), box=None, pad_edge=False)
    for record in records:
        table.add_row(*(create_cell(title, record) for title in columns))
    console = Console(width=None if sys.stdout.isatty() else UNBOUNDED_WIDTH)
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


def print_records[R](
    records: Sequence[R], columns: Columns[R], as_json: bool, if_empty: str
) -> None:
    if as_json:
        print_json(records)
    elif records:
        print_table(records, columns)
    else:
        print_notice(if_empty)


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Prints one label and value per line. A list has a line per item; empty values are omitted."""
    for label, value in fields:
        for index, text in enumerate(map(format_cell, value if type(value) is list else [value])):
            if text:
                heading = click.style(f"{'' if index else label:<12}", bold=True)
                color = STATUS_COLORS.get(text) if label == "Status" else None
                click.echo(f"{heading} {click.style(text, fg=color)}")


async def print_json_array(pages: AsyncIterable[Sequence[object]]) -> None:
    """Prints the items of `pages` as one array, without holding more than a page in memory."""
    async for text in iter_json_array(pages):
        click.echo(text, nl=False)
