"""Changes to a run's streams. `shared.protocol.streams` describes how they are stored."""

from collections.abc import Sequence

from perdure.coordinator.state.mutable_state import MutableState
from perdure.coordinator.state.pending_changes import StreamChanges
from perdure.coordinator.state.run_transitions import edit_run
from perdure.shared.protocol.state import OpenActivity, encode_state
from perdure.shared.protocol.streams import (
    AttemptStreams,
    StreamChunk,
    StreamDiscard,
    StreamEntry,
    StreamState,
)


def append_attempt_chunks(
    state: MutableState, task: OpenActivity, chunks: Sequence[StreamChunk]
) -> None:
    state.mark_changed(task)
    task.streams = written = task.streams or AttemptStreams()
    written.sequence_number += 1
    for chunk in chunks:
        append_chunk(state, chunk, written.writer_ids)


def append_chunk(
    state: MutableState, chunk: StreamChunk, writer_ids: dict[str, int] | None = None
) -> None:
    """`writer_ids` are those of the attempt that wrote `chunk`, or None for workflow code."""
    stream, changes = _edit_stream(state, chunk.name)
    writer_id = None
    if writer_ids is not None:
        writer_id = writer_ids.setdefault(chunk.name, stream.entry_count)
    entry = encode_state(StreamEntry(writer_id, chunk.item_count, chunk.items))
    changes.entries.append(entry)
    stream.entry_count += 1
    stream.size_bytes += chunk.size_bytes
    stream.max_entry_bytes = max(stream.max_entry_bytes, len(entry))
    state.context.size_bytes += len(entry)


def discard_attempt_items(
    state: MutableState, task: OpenActivity, *, is_conditional: bool = False
) -> None:
    if task.streams is None:
        return
    for name, writer_id in task.streams.writer_ids.items():
        stream, changes = _edit_stream(state, name)
        changes.discards.append(encode_state(StreamDiscard(writer_id, is_conditional)))
        stream.discard_count += 1
    state.mark_changed(task)
    task.streams = None


def _edit_stream(state: MutableState, name: str) -> tuple[StreamState, StreamChanges]:
    run = edit_run(state)
    if run.streams is None:
        run.streams = {}
    if (stream := run.streams.get(name)) is None:
        stream = run.streams[name] = StreamState()
    if state.changes.streams is None:
        state.changes.streams = {}
    if (changes := state.changes.streams.get((run.run_id, name))) is None:
        changes = StreamChanges(stream.entry_count, stream.discard_count, [], [])
        state.changes.streams[run.run_id, name] = changes
    return stream, changes
