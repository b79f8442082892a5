"""The command that prints a workflow's stream."""

from contextlib import aclosing
from typing import Any

import click

from perdure.cli.base import command, connect, json_option
from perdure.cli.output import escape_text
from perdure.cli.parameters import id_argument, run_id_option
from perdure.shared.json_output import to_json
from perdure.shared.payloads.codec import to_plain
from perdure.starter.streams.reader import StreamItem


@command("stream")
@id_argument
@click.argument("stream_name", metavar="NAME")
@run_id_option
@click.option("--after", metavar="CURSOR", help="Resume after the item that has this cursor.")
@json_option
async def print_stream(
    workflow_id: str, stream_name: str, run_id: str | None, after: str | None, as_json: bool
) -> None:
    """Print a stream's past and future items, one per line, until the workflow closes.

    With --json, each line is an object with a cursor.
    """
    format_item = _format_as_json if as_json else _format_as_text
    async with connect() as client:
        handle = client.handle(workflow_id, run_id=run_id)
        async with aclosing(handle._iter_stream_pages(stream_name, after)) as pages:
            async for page in pages:
                if page:
                    click.echo("\n".join(map(format_item, page)))


def _format_as_json(item: StreamItem[Any]) -> str:
    value = item.value if item.is_reset else to_plain(item.value)
    return to_json({"cursor": item.cursor, "value": value, "is_reset": item.is_reset})


def _format_as_text(item: StreamItem[Any]) -> str:
    if item.is_reset:
        return click.style(f"-- reset: discard the last {item.value:,} --", fg="yellow")
    value = to_plain(item.value)
    return escape_text(value) if isinstance(value, str) else to_json(value)
