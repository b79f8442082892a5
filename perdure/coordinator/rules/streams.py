"""Writes to a run's streams. They add no event."""

from collections import Counter
from collections.abc import Iterable

from perdure.coordinator.state import stream_transitions
from perdure.coordinator.state.mutable_state import MutableState
from perdure.shared.protocol import limits
from perdure.shared.protocol.decisions import WriteStream
from perdure.shared.protocol.streams import StreamChunk


def write_stream(state: MutableState, decision: WriteStream, completed_event_id: int) -> None:
    stream_transitions.append_chunk(state, decision.chunk)


def find_exceeded_limit(state: MutableState, chunks: Iterable[StreamChunk]) -> str | None:
    """Returns an error message if appending `chunks` would exceed a limit."""
    streams, added_bytes = state.run.streams or {}, Counter[str]()
    for chunk in chunks:
        added_bytes[chunk.name] += chunk.size_bytes
    stream_count = len(streams)
    for name, size_bytes in added_bytes.items():
        if (stream := streams.get(name)) is not None:
            size_bytes += stream.size_bytes
        elif (stream_count := stream_count + 1) > limits.MAX_STREAMS:
            return limits.format_stream_count_error(name)
        if size_bytes > limits.MAX_STREAM_BYTES:
            return limits.format_stream_size_error(name)
    return None
