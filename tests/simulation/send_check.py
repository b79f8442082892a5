"""Checks that the events on which a coordinator's message depends are committed when it is sent.

The final checkers see a leak only if a fault then loses the commit. This sees every one.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

from perdure.shared.messaging.channel import MessageChannel
from perdure.shared.protocol import keys, messages
from perdure.shared.storage.compressed_events import decode_event_header
from tests.support.checkers.invariants import Invariant


@contextmanager
def patch_in_send_check(store, report_violation):
    apply, send = store.apply, MessageChannel.send
    max_lengths = Counter()  # by log key. A rollback or a deletion does not reduce it.

    def apply_and_record(commit):
        if is_applied := apply(commit):
            for key, length, events in commit.appends:
                if key.startswith("tail:"):  # It continues the log of its stream.
                    _, packed_count, key = key.split(":", 2)
                    length += int(packed_count)
                max_lengths[key] = max(max_lengths[key], length + len(events))
        return is_applied

    def check_and_send(channel, address, message):
        if channel.address.startswith("coordinator") and (event := get_required_event(message)):
            workflow_id, run_id, event_id = event
            if max_lengths[keys.build_history_key(workflow_id, run_id)] < event_id:
                detail = f"{type(message).__name__} precedes event {event_id} of {workflow_id}"
                report_violation(Invariant.COMMIT_FIRST, detail)
        if type(message) is messages.StreamCommitted and message.entries:
            key = keys.build_stream_key(message.workflow_id, message.run_id, message.name)
            if max_lengths[key] < message.first_index + len(message.entries):
                report_violation(Invariant.COMMIT_FIRST, f"a reader is sent uncommitted {key}")
        send(channel, address, message)

    with (
        mock.patch.object(store, "apply", apply_and_record),
        mock.patch.object(MessageChannel, "send", check_and_send),
    ):
        yield


def get_required_event(message):
    """Returns the workflow id, run id and event id, or None."""
    match message:
        case messages.ActivityTask(task_token, run_id):
            return task_token.workflow_id, run_id, task_token.task_key
        case messages.QueryTask(query, _, run_id):
            return query.workflow_id, run_id, message.last_event_id
        case messages.EventsCommitted(workflow_id, run_id, events):
            return workflow_id, run_id, decode_event_header(events[-1]).id
        case messages.DecisionTask(task_token, run_id, events=[first, *_], speculative=False):
            return task_token.workflow_id, run_id, decode_event_header(first).id - 1
        case messages.DecisionTask(task_token, run_id, speculative=speculative):
            return task_token.workflow_id, run_id, message.started_event_id - 2 * speculative
    return None
