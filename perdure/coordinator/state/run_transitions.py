"""Changes to a run, and to the visibility indexes from which runs are listed."""

from collections.abc import Iterable

from msgspec.structs import replace

from perdure.coordinator.state.mutable_state import MutableState
from perdure.coordinator.state.semantics import get_semantics
from perdure.shared.protocol import keys
from perdure.shared.protocol.attributes import StoredAttributes
from perdure.shared.protocol.events import AnyEvent, decode_event
from perdure.shared.protocol.requests import Reply
from perdure.shared.protocol.search_indexes import build_retrying_entry, list_index_entries
from perdure.shared.protocol.state import OpenActivity, Run, RunPermit, encode_state
from perdure.shared.protocol.value_types import Outcome, RunSpec, Status
from perdure.shared.storage.packed_history import MAX_PACKED_HISTORY_BYTES

MAX_REJECTED_SIGNALS = 10


def edit_run(state: MutableState) -> Run:
    """Returns the run and marks it as changed. Rules never call it."""
    state.changes.is_run_changed = True
    return state.run


def begin_run(state: MutableState, run: Run) -> None:
    """Makes `run` the current run. The previous run, which must be closed, becomes a past run."""
    if state.exists:
        state.flush_events()
        previous, table_key = state.run, keys.build_past_runs_key(state.workflow_id)
        state.changes.fields[table_key, previous.run_id] = encode_state(previous)
        state.header.past_run_count += 1
        if previous.start_request_id != run.start_request_id:
            _save_start_reply(state, previous, expires=previous.parent is None)
    run.swf = get_semantics(run.workflow).create_swf_state()
    state.set_run(run)
    _set_indexed(state, edit_run(state), True)


def set_status(state: MutableState, status: Status) -> None:
    run, index_entries = edit_run(state), state.changes.index_entries
    entry = keys.encode_run_entry(run.started_ms, run.run_id, state.workflow_id)
    index_entries[keys.build_status_index_key(run.status), entry] = False
    index_entries[keys.build_status_index_key(status), entry] = True
    run.status = status


def close_run(state: MutableState, outcome: Outcome, continued_as: str | None = None) -> None:
    run = state.run
    # A run that continues as new leaves every index except its status index and its domain's.
    set_indexed = _set_indexed if continued_as else _set_indexed_in_domain
    set_indexed(state, run, False)
    run.closed_ms, run.continued_as = run.last_event_ms, continued_as
    set_status(state, outcome.status)
    _set_indexed_in_domain(state, run, True)
    state.is_open, state.outcome = False, outcome
    state.changes.closed_runs += (run,)
    if run.history_bytes <= MAX_PACKED_HISTORY_BYTES:
        state.context.runs_to_pack.append((state.context.now_ms, run.workflow_id, run.run_id))


def set_tags(state: MutableState, tags: tuple[str, ...]) -> None:
    _replace_spec(state, replace(state.run.workflow, tags=tags))


def set_attributes(state: MutableState, attributes: StoredAttributes) -> None:
    _replace_spec(state, replace(state.run.workflow, attributes=attributes))


def _replace_spec(state: MutableState, spec: RunSpec) -> None:
    """Writes only the index entries that change."""
    run = edit_run(state)
    changes = dict.fromkeys(list_index_entries(run), False)
    run.workflow = spec
    for index_entry in list_index_entries(run):
        if changes.pop(index_entry, True):
            changes[index_entry] = True
    state.changes.index_entries |= changes


def record_decider(
    state: MutableState,
    address: str,
    rejected: tuple[tuple[int, str], ...],
    awaited_handlers: tuple[str, ...],
) -> None:
    """Records the latest decision's decider, rejected signals and awaited handlers."""
    run = edit_run(state)
    run.sticky_decider, run.awaited_handlers = address, awaited_handlers
    if rejected:
        run.rejected_signals = (run.rejected_signals + rejected)[-MAX_REJECTED_SIGNALS:]


def record_build(state: MutableState, build: str) -> str | None:
    """Returns `build` if another build made the previous decision, and otherwise None."""
    if state.run.build == build:
        return None
    edit_run(state).build = build
    return build


def record_signal(state: MutableState, size_bytes: int) -> None:
    run = edit_run(state)
    run.pending_signal_count += 1
    run.pending_signal_bytes += size_bytes
    if (task := state.decision_task) is not None and task.started_event_id:
        state.mark_changed(task)
        task.unseen_signal_count += 1
        task.unseen_signal_bytes += size_bytes


def record_cancel_request(state: MutableState) -> None:
    edit_run(state).cancel_requested = True
    if (task := state.decision_task) is not None and task.started_event_id:
        state.mark_changed(task)
        task.has_unseen_cancel = True


def grant_permit(state: MutableState, permit: RunPermit) -> None:
    state.mark_changed(permit)
    permit.granted = True


def has_uncommitted_events(state: MutableState) -> bool:
    return bool(state.changes.events)


def get_uncommitted_event(state: MutableState, index: int) -> AnyEvent:
    return decode_event(state.changes.events[index])


def get_uncommitted_past_run(state: MutableState, run_id: str) -> bytes | None:
    """Returns the past run's record if this batch added it, None if it deleted it, or else b""."""
    return state.changes.fields.get((keys.build_past_runs_key(state.workflow_id), run_id), b"")


def delete_run(state: MutableState, run: Run, request_ids: Iterable[str]) -> None:
    """The deduplication records of `request_ids`, or all if no run remains, start to expire."""
    changes, workflow_id = state.changes, state.workflow_id
    _set_indexed(state, run, False)
    history_key = keys.build_history_key(workflow_id, run.run_id)
    changes.dropped_histories += ((history_key, run.last_event_id), *run.list_stream_logs())
    if run is state.run:
        _save_start_reply(state, run, expires=True)
        state.set_run(None)
    else:
        changes.fields[keys.build_past_runs_key(workflow_id), run.run_id] = None
        state.header.past_run_count -= 1
    record_ids = [run.start_request_id, *request_ids]
    if not state.exists and not state.header.past_run_count:
        record_ids = list(changes.saved_replies)
    for record_id in record_ids:
        record = state.get_saved_reply(record_id)
        if record and (record.saved_tick is None or record.saved_tick > state.clock.tick):
            if record.saved_tick is not None:  # it was retained for a message id
                state.remove_expiry_entry(record.saved_tick, record_id)
            state.save_reply(record, record_id)


def index_run(state: MutableState, run: Run) -> None:
    """Adds the entries that an earlier release did not write."""
    _set_indexed(state, run, True)
    for item in state.items.values():
        if type(item) is OpenActivity and item.latest_failure:
            state.changes.index_entries[build_retrying_entry(state.run, item.key)] = True


def _save_start_reply(state: MutableState, run: Run, expires: bool) -> None:
    """While `run` is the latest, its `start_request_id` deduplicates its start."""
    outbox_id = run.parent.workflow_id if run.parent else None
    state.save_reply(Reply(run.start_request_id, run.run_id, outbox_id=outbox_id), expires=expires)


def _set_indexed(state: MutableState, run: Run, is_indexed: bool) -> None:
    for index_entry in list_index_entries(run):
        state.changes.index_entries[index_entry] = is_indexed
    _set_indexed_in_domain(state, run, is_indexed)


def _set_indexed_in_domain(state: MutableState, run: Run, is_indexed: bool) -> None:
    for index_key, time_ms in get_semantics(run.workflow).list_domain_indexes(run):
        entry = keys.encode_run_entry(time_ms, run.run_id, state.workflow_id)
        state.changes.index_entries[index_key, entry] = is_indexed
