"""Feeds a replay from the store one page at a time, without blocking the decider's event loop."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable

from perdure.decider.replay.replayer import Replay
from perdure.shared.backoff import retry_with_backoff
from perdure.shared.errors import Unavailable
from perdure.shared.protocol.events import AnyEvent
from perdure.shared.storage.store_reader import StoreReader
from perdure.shared.store import StoreError

logger = logging.getLogger("perdure")

MAX_EVENTS_PER_ITERATION = 1_000
INITIAL_RETRY_DELAY_S = 0.05
MAX_RETRY_DELAY_S = 2.0


class HistoryNotFoundError(Exception):
    """The store lacks events of the task, because the run was deleted or the store rolled back."""


def retry_storage[*Ts, T](operation: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> Awaitable[T]:
    """Retries `operation` for as long as the store or blob storage is unavailable."""
    retry_indexes = itertools.count()

    def log_first_error(error: Exception) -> None:
        if next(retry_indexes) == 0:
            logger.warning("a decider is waiting for storage: %s", error)

    return retry_with_backoff(
        lambda: operation(*args),
        (StoreError, Unavailable),
        initial_delay_s=INITIAL_RETRY_DELAY_S,
        max_delay_s=MAX_RETRY_DELAY_S,
        on_retry=log_first_error,
    )


async def run_workflow_code[*Ts, R](replay: Replay, function: Callable[[*Ts], R], *args: *Ts) -> R:
    """Uses a thread for a large run, since one batch may outlast the member heartbeat timeout."""
    if not replay.runs_in_thread:
        return function(*args)
    future = asyncio.get_running_loop().run_in_executor(None, function, *args)
    try:
        return await asyncio.shield(future)
    finally:
        await asyncio.wait([future])  # even if cancelled, because the caller then closes `replay`


async def feed_in_chunks(replay: Replay, events: list[AnyEvent]) -> None:
    """The caller must first pass `events` to `Replay.read_late_inputs`."""
    for chunk in itertools.batched(events, MAX_EVENTS_PER_ITERATION, strict=False):
        await asyncio.sleep(0)
        await run_workflow_code(replay, replay.feed_events, chunk)


async def load_history(
    replay: Replay,
    reader: StoreReader,
    run_key: tuple[str, str],
    last_event_id: int,
    blob_reader_id: str | None = None,
) -> None:
    """Feeds `replay` up to `last_event_id`. After an error, another call resumes where it stopped.

    The blobs that the events refer to are retained for the workflow `blob_reader_id`.
    """
    must_read = replay.last_event_id < last_event_id
    while must_read:
        must_read = False
        first_id, is_large = replay.last_event_id + 1, bool(replay.runs_in_thread)
        pages = reader.iter_history_pages(*run_key, first_id, last_event_id, is_large)
        async for page in pages:
            events = await replay.payload_processor.decode_payloads(page, blob_reader_id)
            # After a restart, the remaining pages are read only for their markers.
            if not (must_read := replay.read_late_inputs(events) or must_read):
                await feed_in_chunks(replay, events)
    if replay.last_event_id < last_event_id:
        raise HistoryNotFoundError(
            f"the history of {run_key[0]} ends at event {replay.last_event_id}, not {last_event_id}"
        )
