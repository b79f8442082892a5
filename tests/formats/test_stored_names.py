"""Pins every name that is stored or sent between roles, so that no rename can change the data.

A failure here means that released stores or running processes would become unreadable. Keep the
old string with `tag=` or `field(name=)`. A new field or record is added to `records.txt`.
"""

import json
from pathlib import Path
from typing import get_args

import msgspec
import pytest

import perdure
from perdure.activity_worker.execution.process_pool import ProcessDied
from perdure.coordinator.cluster.shard import Fence
from perdure.coordinator.rules import reusable_results
from perdure.decider.replay import pending_decisions
from perdure.schedules.runner import ScheduleWorkflow
from perdure.shared import errors
from perdure.shared.definitions import resolve_workflow
from perdure.shared.graphs.payloads import encode_task_input
from perdure.shared.graphs.tasks import Task
from perdure.shared.messaging.channel import Envelope, Fragment
from perdure.shared.payloads import blobs, codec, failures, payload_processor
from perdure.shared.protocol import forks, keys
from perdure.shared.protocol.event_feed import FeedEntry, FeedRange
from perdure.shared.protocol.messages import BROADCAST_TOPIC, COORDINATORS_TOPIC
from perdure.shared.protocol.requests import ErrorCode
from perdure.shared.protocol.state import Header
from perdure.shared.protocol.streams import StreamDiscard
from perdure.shared.protocol.value_types import ActivitySpec, Route, RunSpec, Status
from perdure.shared.schedules import records as schedule_records
from perdure.shared.storage.compressed_events import CompressedEvent
from perdure.shared.storage.store_reader import StoreMetadata
from perdure.starter.visibility.workflow_types import WorkflowTypeInfo

# Every other record is reachable from the fields of these.
ROOT_RECORDS = (
    Envelope,
    Fragment,
    Header,
    Fence,
    FeedEntry,
    FeedRange,
    StoreMetadata,
    CompressedEvent,
    StreamDiscard,
    WorkflowTypeInfo,
    schedule_records.State,
)


def collect_records(hint, records):
    """Adds to `records` each struct class that a value of the type `hint` can contain."""
    hint = getattr(hint, "__value__", hint)
    if not (isinstance(hint, type) and issubclass(hint, msgspec.Struct)):
        for argument in get_args(hint):
            collect_records(argument, records)
    elif hint not in records:
        records.add(hint)
        for field in msgspec.structs.fields(hint):
            collect_records(field.type, records)


def format_record(cls):
    config = cls.__struct_config__
    label = f"<{cls.__name__}>" if config.tag is None else config.tag
    names = " ".join(cls.__struct_encode_fields__)
    return f"{label} [{names}]" if config.array_like else f"{label} {{{names}}}"


def test_tags_and_fields_of_records_are_pinned():
    records = set()
    for root in ROOT_RECORDS:
        collect_records(root, records)
    lines = Path(__file__).with_name("records.txt").read_text().splitlines()
    assert sorted(map(format_record, records)) == [line for line in lines if line[0] != "#"]


def test_enum_values_are_pinned():
    assert " ".join(Status) == (
        "running stuck paused completed failed cancelled terminated timed_out continued"
    )
    assert " ".join(ErrorCode) == (
        "not_found already_started closed open stuck rejected stale_ticket invalid over_limit "
        "store_full"
    )


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (keys.build_history_key("w", "r"), "history:w:r"),
        (keys.build_state_key("w"), "state:w"),
        (keys.build_past_runs_key("w"), "past:w"),
        (keys.build_deduplication_key("w"), "receipts:w"),
        (keys.build_status_index_key("failed"), "runs:status:failed"),
        (keys.build_type_index_key("t"), "runs:type:t"),
        (keys.build_tag_index_key("t"), "runs:tag:t"),
        (keys.build_domain_index_key("d", "open"), "runs:open:d"),
        (
            keys.build_evicted_backlog_key(Route("activity", "q", "a")),
            'parked:["activity", "q", "a", "", null]',
        ),
        (keys.encode_due_entry(5, "w"), b"000000000000005w"),
        (keys.encode_run_entry(5, "r", "w"), b"000000000000005rw"),
        (keys.encode_backlog_entry(1, 5, "w"), b"2147483647000000000000005w"),
        (keys.compute_shard_index("order-1", 16), 15),
        (keys.HEADER_FIELD, "header"),
        (keys.EVICTED_TASK_COUNTS_KEY, "parked"),
        (keys.FEED_KEY, "feed"),
        (keys.build_feed_segment_key(5), "feed:5"),
        (keys.DUE_INDEX, "due"),
        (keys.BUSY_INDEX, "busy"),
        (keys.ALL_RUNS_INDEX, "runs"),
        (keys.LAYOUT_KEY, "layout"),
        (keys.WORKFLOW_TYPES_KEY, "workflow-types"),
        (keys.RETENTION_KEY, "retention"),
        (keys.LIMIT_PREFIX, "\0"),
        (COORDINATORS_TOPIC, "coordinators"),
        (BROADCAST_TOPIC, "everyone"),
        (pending_decisions.PATCH_MARKER_PREFIX, "perdure:patch:"),
        (pending_decisions.REJECTED_SIGNAL_MARKER_PREFIX, "perdure:rejected-signal:"),
        (pending_decisions.INPUT_MARKER_PREFIX, "perdure:input:"),
        (forks.COMPENSATING_MARKER, "perdure:compensating"),
        (payload_processor.CODEC_PREFIX, "~codec:"),
        (payload_processor.ESCAPE_PREFIX, "~text:"),
        (blobs.BLOB_PREFIX, "~blob:"),
        (payload_processor.GRAPH_WORKFLOW_NAME, "perdure.graph"),
        (schedule_records.WORKFLOW_TYPE, "perdure.schedule"),
        (schedule_records.ID_PREFIX, "perdure:schedule:"),
        (schedule_records.TAG_PREFIX, "schedule:"),
        (reusable_results.build_child_id_key("child"), "id:child"),
        (reusable_results.hash_call(ActivitySpec("a"), "[]")[:16], "91e8baa94abbd486"),
        (reusable_results.hash_call(RunSpec("a"), "[]")[:16], "33b051ba698eb65a"),
    ],
)
def test_keys_markers_and_prefixes_are_pinned(actual, expected):
    assert actual == expected


def test_handler_names_of_the_schedule_workflow_are_pinned():
    definition = resolve_workflow(ScheduleWorkflow)
    assert sorted(definition.queries) == ["snapshot"]
    assert sorted(definition.updates) == ["backfill", "replace", "set_paused", "trigger"]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (errors.Failure(), "perdure.shared.errors.Failure"),
        (errors.CompensationFailed(), "perdure.shared.errors.CompensationFailed"),
        (errors.TaskFailed("t", "m"), "perdure.shared.errors.TaskFailed"),
        (errors.ActivityError("a", "t", "m"), "perdure.shared.errors.ActivityError"),
        (errors.ChildError("w", "m"), "perdure.shared.errors.ChildError"),
        (errors.PayloadError(), "perdure.shared.errors.PayloadError"),
        (errors.PerdureError(), "perdure.shared.errors.PerdureError"),
        (ProcessDied(), "perdure.activity_worker.processes.ProcessDied"),
    ],
)
def test_class_names_in_failures_are_pinned(error, expected):
    assert failures.encode_failure(error).lineage[0] == expected


@pytest.mark.parametrize("value", [perdure.GraphTask("a"), perdure.TaskResult()])
def test_class_names_in_payloads_are_pinned(value):
    payload = codec.encode(value)
    assert json.loads(payload)["$py"] == "object"
    assert json.loads(payload)["class"] == f"perdure.shared.graph_values:{type(value).__name__}"
    assert codec.decode(payload) == value


def test_the_class_name_in_a_graph_task_input_is_pinned():
    [argument] = json.loads(encode_task_input(Task("a", None, {}, []), {}))
    assert argument["class"] == "perdure.shared.graph_values:GraphTask"
