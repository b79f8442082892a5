"""Functions with which workflow code reads and changes the state of its own run."""

import logging
import sys
from datetime import UTC, datetime, timedelta
from hashlib import blake2b
from random import Random
from typing import Any, NoReturn
from uuid import UUID

from msgspec.structs import replace

from perdure.decider.replay.execution import get_current_execution
from perdure.decider.replay.pending_decisions import PATCH_MARKER_PREFIX, PendingDecision
from perdure.decider.replay.run_info import Info, build_info
from perdure.shared.payloads.stream_items import encode_stream_item
from perdure.shared.protocol.attributes import AttributeValue, update_attributes
from perdure.shared.protocol.decisions import (
    ContinueAsNewWorkflowExecution,
    SetAttributes,
    SetTags,
    WriteStream,
)
from perdure.shared.protocol.events import WorkflowTagsSet
from perdure.shared.protocol.limits import check_name, check_tags
from perdure.shared.protocol.streams import StreamChunk
from perdure.shared.schedules.records import TAG_PREFIX as SCHEDULE_TAG_PREFIX

logger = logging.getLogger("perdure.workflow")

_EPOCH = datetime.fromtimestamp(0, UTC)


def info() -> Info:
    """Returns a snapshot of the current run."""
    return build_info(get_current_execution())


def now() -> datetime:
    """Returns the time of the latest events, in UTC. It is constant until the workflow waits."""
    return _EPOCH + timedelta(milliseconds=get_current_execution().now_ms)


def random() -> Random:
    """Returns the run's random generator, which yields the same numbers in every replay."""
    execution = get_current_execution()
    if execution.read_only:  # a query must not advance the run's generator
        return Random(f"{execution.run_id}/{execution.buffer.history_length}")
    if execution.random is None:
        execution.random = Random(execution.run_id)
    return execution.random


def uuid() -> UUID:
    """Returns a new UUID, which is the same in every replay."""
    execution = get_current_execution()
    history_length = execution.buffer.history_length
    index = -history_length if execution.read_only else next(execution.uuid_indexes)
    seed = f"{execution.workflow_id}/{execution.run_id}/{index}".encode()
    return UUID(bytes=blake2b(seed, digest_size=16).digest(), version=4)


def patched(name: str) -> bool:
    """Returns False only in a run that passed this point before the call was added."""
    execution = get_current_execution()
    is_patched = execution.patches.get(check_name("a patch's name", name, 200))
    if is_patched is None:
        buffer, marker = execution.buffer, PATCH_MARKER_PREFIX + name
        is_patched = buffer.recorded_events is None or marker in buffer.markers
        if not execution.read_only:
            execution.patches[name] = is_patched
            buffer.record_marker(marker)
    return is_patched


def set_tags(*tags: str) -> None:
    """Replaces the run's tags, except the one by which a schedule's runs are listed."""
    execution, tags = get_current_execution(), check_tags(tags)
    started = execution.started_event
    schedule_tag = SCHEDULE_TAG_PREFIX + started.workflow_id.rpartition("@")[0]
    if schedule_tag in started.workflow.tags and schedule_tag not in tags:
        recorded = execution.buffer.recorded_events or ()  # Release 0.1.0 dropped the tag.
        if all(schedule_tag in event.tags for event in recorded if type(event) is WorkflowTagsSet):
            tags = check_tags((schedule_tag, *tags))
    execution.buffer.add(PendingDecision(SetTags(tags)))
    execution.tags = tags


def write_stream(name: str, value: object) -> None:
    """Appends `value` to the stream `name`, in the commit of the current decisions.

    It adds no event, and replay writes nothing, so a call can be added or removed in any deploy.
    """
    execution = get_current_execution()
    if execution.read_only:
        execution.reject_mutation("write to a stream")
    payload, size_bytes = encode_stream_item(name, value)
    buffer = execution.buffer
    buffer.check_size(payload, f"an item of stream {name!r}")
    if buffer.recorded_events is None and not execution.evicted:
        buffer.decisions.append(WriteStream(StreamChunk(name, payload, 1, size_bytes)))


def add_tags(*tags: str) -> None:
    """Adds `tags` to the run's tags."""
    set_tags(*get_current_execution().tags, *tags)


def remove_tags(*tags: str) -> None:
    """Removes `tags` from the run's tags. One that the run does not have is ignored."""
    removed_tags = {check_name("tag", tag) for tag in tags}
    set_tags(*(tag for tag in get_current_execution().tags if tag not in removed_tags))


def set_attributes(**values: AttributeValue | None) -> None:
    """Sets attributes to search the run by, and keeps its others. None removes one."""
    execution = get_current_execution()
    attributes = update_attributes(execution.attributes, values)
    execution.buffer.add(PendingDecision(SetAttributes(attributes)))
    execution.attributes = attributes


def continue_as_new(*args: Any, queue: str | None = None) -> NoReturn:
    """Ends this run and starts another with the same workflow id and an empty history."""
    execution = get_current_execution()
    payload = execution.main.encode_continuation_input(args)
    # The next run continues `run`, so it does not take the context of a message's sender.
    assert execution.main.task is not None
    context = execution.main.task.get_context().copy().run(execution.capture_changed_context)
    spec = execution.started_event.workflow
    spec = replace(spec, tags=execution.tags, delay_ms=0, context=context)
    if queue is not None:
        spec = replace(spec, queue=check_name("a queue's name", queue))
    execution.continue_as_new(ContinueAsNewWorkflowExecution(spec, payload), args, sys._getframe(1))
