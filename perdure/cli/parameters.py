"""Arguments and options that several commands take, and the parsing of their values."""

import functools
import json
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click

from perdure.shared.config.durations import has_units, parse_duration
from perdure.shared.context_propagation import set_context_values
from perdure.shared.errors import PayloadError
from perdure.shared.payloads.codec import parse_json
from perdure.shared.protocol.limits import MAX_MESSAGE_BYTES
from perdure.shared.protocol.value_types import Status

type Decorator = Callable[[Any], Any]


def read_arguments(texts: Iterable[str]) -> list[Any]:
    return [read_argument(text, f"argument {number}") for number, text in enumerate(texts, 1)]


def read_argument(text: str, label: str) -> Any:
    """Reads JSON from `text`, from `@file` or from standard input (`-`). Other text is a string."""
    if text == "-":
        return read_json_file(None)
    if text.startswith("@"):
        return read_json_file(text[1:])
    try:
        return parse_json(text, label)
    except PayloadError:
        if text.lstrip().startswith(("{", "[", '"')):
            raise
        return text


def read_json_file(path: str | None) -> Any:
    label = "standard input" if path is None else path
    return parse_json(read_json_text(path, label, MAX_MESSAGE_BYTES), label)


def read_json_text(path: str | None, label: str, max_bytes: int | None = None) -> str:
    try:
        with nullcontext(sys.stdin.buffer) if path is None else Path(path).open("rb") as file:
            data = file.read(-1 if max_bytes is None else max_bytes + 1)
        if max_bytes is not None and len(data) > max_bytes:
            raise PayloadError(f"{label} is larger than {max_bytes:,} bytes")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise PayloadError(f"cannot read {label}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise PayloadError(f"{label} is not UTF-8 text (byte {error.start})") from None


def _parse_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a time such as 2030-01-31T09:00") from None


def _parse_time_or_age(text: str) -> datetime:
    if has_units(text):
        now = datetime.now(UTC)
        return now - min(parse_duration(text), timedelta(seconds=now.timestamp()))
    return _parse_time(text)


def _create_type(name: str, parse_value: Callable[[str], Any]) -> Any:
    """`--help` shows `name` as the metavar. By default it would show the function's name."""
    parameter_type = click.types.convert_type(parse_value)
    parameter_type.name = name
    return parameter_type


def _read_pairs(pairs: Iterable[str]) -> dict[str, Any]:
    values = {}
    for name, separator, text in (pair.partition("=") for pair in pairs):
        if not separator:
            raise click.BadParameter(f"expected NAME=VALUE, got {name!r}")
        values[name] = read_argument(text, name)
    return values


def _set_context(_ctx: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> None:
    """The command's event loop inherits the values."""
    try:
        if pairs:
            set_context_values(_read_pairs(pairs))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def combine_options(*options: Decorator) -> Decorator:
    """Returns one decorator that adds `options`, listed in this order in `--help`."""
    return lambda function: functools.reduce(lambda inner, add: add(inner), options[::-1], function)


def omit_unset(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ())}


DURATION = _create_type("duration", parse_duration)
TIME = _create_type("time", _parse_time)
TIME_OR_AGE = _create_type("time", _parse_time_or_age)
LOOPBACK = "127.0.0.1"
PORT = click.IntRange(0, 65_535)
STATUSES = [status.value for status in Status if status is not Status.CONTINUED]

id_argument = click.argument("workflow_id", metavar="ID")
apps_argument = click.argument("sources", metavar="APP...", nargs=-1, required=True)
values_argument = click.argument("texts", metavar="[ARG]...", nargs=-1)
run_id_option = click.option("--run-id", help="An earlier run of this workflow.")
resume_id_option = click.option(
    "--id", "workflow_id", help="The workflow id. Pass the same id again to resume after a crash."
)
concurrency_option = click.option(
    "--concurrency", type=click.IntRange(1), help="The maximum number of concurrent activities."
)
host_option = click.option(
    "--host", default=LOOPBACK, show_default=True, help="The address to listen on."
)
context_option = click.option(
    "--context",
    metavar="NAME=VALUE",
    multiple=True,
    expose_value=False,
    callback=_set_context,
    help="A context variable to send. VALUE is JSON or a string. Repeatable.",
)
attribute_option = click.option(
    "--attribute",
    "attributes",
    metavar="NAME=VALUE",
    multiple=True,
    callback=lambda _ctx, _option, pairs: _read_pairs(pairs) or None,
    help="An attribute to search the run by. VALUE is JSON or a string. Repeatable.",
)
# Scripts may pass --json to any command, including those that always print JSON.
ignored_json_option = click.option("--json", is_flag=True, expose_value=False, hidden=True)
run_options = combine_options(
    click.option("--queue", help="The deciders' task queue."),
    click.option("--timeout", type=DURATION, help="The run's timeout, such as 90s, 15m or 7d."),
    click.option("--priority", type=int, help="Higher values are dispatched first."),
    click.option("--tag", "tags", multiple=True, help="A tag to filter runs by. Repeatable."),
)
filter_options = combine_options(
    click.option("--status", type=click.Choice(STATUSES, case_sensitive=False)),
    click.option("--type", metavar="WORKFLOW", help="Only runs of this workflow type."),
    click.option("--tag", "tags", multiple=True, help="Only runs with this tag. Repeatable."),
    click.option("--since", type=TIME_OR_AGE, help="Started since this time, or age such as 2h."),
    click.option("--until", type=TIME_OR_AGE, help="Started before this time or age."),
    click.option(
        "--where", metavar="EXPRESSION", help="A test of attributes, as in 'amount > 10'."
    ),
    click.option("--id-prefix", help="Only runs whose id starts with this text."),
    click.option("--id-contains", help="Only runs whose id contains this text."),
    click.option("--retrying", is_flag=True, help="Only runs that are retrying an activity."),
)
