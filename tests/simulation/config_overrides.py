"""Reduces batch and page sizes, so that small workloads reach the code paths of large ones."""

import contextlib
from unittest import mock

from perdure.shared.protocol import requests

OVERRIDE_PROBABILITY = 0.15

OVERRIDES = (
    ("activity_worker.reporting.stream_reporter", {"MAX_BATCH_ITEMS": 1}),
    ("coordinator.publisher", {"MAX_PUBLISHED_STREAM_BYTES": 50}),
    ("shared.protocol.streams", {"MAX_BLOCK_ENTRIES": 2}),
    ("shared.protocol.streams", {"MAX_BLOCK_BYTES": 60}),
    ("starter.streams.reader", {"MAX_BUFFERED_BYTES": 600, "MAX_PAGE_ITEMS": 1}),
    ("starter.storage.run_repository", {"MAX_LOG_PAGE_ENTRIES": 2}),
    ("coordinator.batch_processor", {"MIN_BATCH_INPUTS": 2, "MAX_BATCH_INPUTS": 2}),
    ("coordinator.batch_processor", {"MAX_BATCH_BYTES": 100}),
    ("coordinator.committer", {"MAX_BATCH_BYTES": 100}),
    ("coordinator.committer", {"MAX_READY_WORKFLOWS": 1}),
    ("coordinator.committer", {"MAX_DEFERRAL_S": 0.001}),
    ("coordinator.committer", {"MAX_DEFERRAL_S": 0.5}),
    ("coordinator.matching.dispatcher", {"MAX_BATCH_BYTES": 100}),
    ("coordinator.state.mutable_state", {"MAX_RECENT_EVENT_BYTES": 500}),
    ("coordinator.state.mutable_state", {"MAX_RECENT_EVENT_BYTES": 0}),
    ("coordinator.state.outbox", {"MAX_BATCH_ENTRIES": 1}),
    ("coordinator.rules.updates", {"MAX_BATCH_BYTES": 0}),
    ("coordinator.index_scanner", {"MIN_PAGE_ENTRIES": 2}),
    ("coordinator.index_scanner", {"MIN_BACKLOG_TO_THROTTLE": 1}),
    ("coordinator.index_scanner", {"TARGET_LOADED_TASKS": 1}),
    ("coordinator.service", {"PRUNE_INTERVAL_TICKS": 1}),
    ("coordinator.state.staging", {"MAX_INLINE_ITEMS": 1, "MAX_STORED_INPUT_LENGTH": 0}),
    ("coordinator.write_ahead", {"MAX_CHANGE_BYTES": 400, "BYTES_PER_COMMIT": 200}),
    ("shared.storage.store_reader", {"FIRST_PAGE_EVENTS": 2}),
    ("starter.rpc.rpc_client", {"MAX_BATCH_REQUESTS": 2}),
    ("shared.messaging.channel", {"DELTA_SIZES": range(64, 1_000_000)}),
)


@contextlib.contextmanager
def apply_random_overrides(random):
    with contextlib.ExitStack() as patches:
        # Every record must expire before a simulation ends.
        patches.enter_context(mock.patch.object(requests, "MESSAGE_ID_LIFETIME_TICKS", 2))
        for module, constants in OVERRIDES:
            if random.random() < OVERRIDE_PROBABILITY:
                patches.enter_context(mock.patch.multiple(f"perdure.{module}", **constants))
        yield
