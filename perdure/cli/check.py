"""`perdure check`, which replays runs against new code."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from pathlib import Path

import click

from perdure.cli.base import command, json_option, load_settings
from perdure.cli.hash_seed import restart_with_hash_seed
from perdure.cli.output import escape_text, format_count, print_json, print_notice
from perdure.cli.parameters import read_json_text
from perdure.decider.replay.history_loader import HistoryNotFoundError
from perdure.decider.replay.replay_check import ReplayResult, check_history, check_run
from perdure.shared.backends import open_store
from perdure.shared.builds.announcement import create_announcement
from perdure.shared.builds.catalog import preview_build
from perdure.shared.definitions.app import App
from perdure.shared.payloads.codec import read_json
from perdure.shared.payloads.payload_processor import PayloadProcessor
from perdure.shared.protocol.value_types import OPEN_STATUSES, FailureInfo
from perdure.shared.storage.store_reader import StoreReader
from perdure.starter.visibility.export import event_from_json
from perdure.starter.visibility.listing import RunFilter, scan_runs


@command("check")
@click.argument("sources", metavar="APP... [FILE.json...]", nargs=-1, required=True)
@click.option(
    "--history",
    "history_paths",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="A file from `perdure history --json`, or a directory of them. Repeatable.",
)
@click.option("--skip-unknown", is_flag=True, help="Skip workflows that APP does not define.")
@json_option
async def check_replay(
    sources: tuple[str, ...], history_paths: tuple[Path, ...], skip_unknown: bool, as_json: bool
) -> None:
    """Replay the open runs, or exported histories, against APP. Changes nothing."""
    files = [Path(source) for source in sources if source.lower().endswith(".json")]
    files += [file for path in history_paths for file in _find_json_files(path)]
    modules = [source for source in sources if not source.lower().endswith(".json")]
    if not modules:
        raise click.UsageError("missing APP: expected a module or a Python file, got only .json")
    if not files:
        await restart_with_hash_seed(load_settings(), create=False)
    app, processor = App(*modules), PayloadProcessor.from_settings(load_settings())
    checked_count, failures, drop_counts = 0, [], Counter[str]()
    async for result in (
        _replay_files(app, processor, files) if files else _replay_open_runs(app, processor)
    ):
        if result.status == "skipped" or (result.status == "unknown" and skip_unknown):
            continue
        checked_count += 1
        if result.failure is not None and result.status == "lossy":
            drop_counts[result.failure.message] += 1
        elif result.failure is not None:
            failures.append(result)
            if not as_json:
                _print_failure(result, result.failure)
    if as_json:
        print_json(failures)
    for message, count in drop_counts.items():
        print_notice(escape_text(f"{format_count(count, 'run')} would drop a value: {message}"))
    print_notice(f"{format_count(checked_count, 'run')} checked; {len(failures):,} would break")
    if failures:
        raise click.exceptions.Exit(1)


def _find_json_files(path: Path) -> list[Path]:
    files = sorted(path.rglob("*.json", case_sensitive=False)) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"--history directory {path} has no .json files")
    return files


async def _replay_open_runs(app: App, processor: PayloadProcessor) -> AsyncIterator[ReplayResult]:
    store = await open_store(settings := load_settings())
    try:
        reader, announcement = StoreReader(store), create_announcement(app, settings.build_id)
        known = await preview_build(store, announcement)
        async for run in scan_runs(reader, RunFilter(tuple(sorted(OPEN_STATUSES)))):
            with suppress(HistoryNotFoundError):
                yield await check_run(app, reader, processor, run, known, announcement.key)
    finally:
        await store.close()


async def _replay_files(
    app: App, processor: PayloadProcessor, files: Sequence[Path]
) -> AsyncIterator[ReplayResult]:
    for file in files:
        # A history is not an argument, so a payload's limits and number syntax do not apply.
        exported_events = read_json(read_json_text(str(file), str(file)), str(file))
        try:
            if not isinstance(exported_events, list):
                raise ValueError("expected the array that `perdure history --json` prints")
            events = [event_from_json(event) for event in exported_events]
            yield await check_history(app, processor, events)
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None


def _print_failure(result: ReplayResult, failure: FailureInfo) -> None:
    verb = "wait for another build" if result.status == "waiting" else "break"
    click.secho(escape_text(f"{result.workflow_id} ({result.type}) would {verb}"), bold=True)
    detail = failure.traceback.rstrip() or f"{failure.type}: {failure.message}"
    click.echo("".join(f"  {escape_text(line)}\n" for line in detail.split("\n")))
