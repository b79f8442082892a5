"""Prints a seed's trace in a readable form."""

import re

import msgspec

from perdure.shared.messaging.channel import Envelope
from perdure.shared.protocol.events import decode_event
from perdure.shared.storage.compressed_events import decode_event_header, is_compressed
from perdure.shared.storage.packed_history import is_packed


def build_trace_printer(pattern):
    """The printer shows every fault and log, and the messages and events that match `pattern`."""
    matches = re.compile(pattern).search

    def print_entry(time_s, entry_type, *fields):
        if entry_type == "send":
            lines = filter(matches, _format_messages(*fields))
        elif entry_type == "commit":
            lines = filter(matches, _format_events(*fields))
        else:
            lines = [" ".join(map(str, (entry_type.upper(), *fields)))]
        for line in lines:
            print(f"{time_s:9.4f} {line}")

    return print_entry


def _format_messages(sender, address, frame):
    try:
        envelope = msgspec.msgpack.decode(frame, type=Envelope)
    except msgspec.DecodeError:
        return [f"{sender} -> {address}: {frame!r}"]
    # An address ends with a random id, which is shortened to four characters.
    sender_id = envelope.sender.partition("-")[2]
    address = re.sub(r"(-\w{4})\w+", r"\1", address)
    return [f"{sender}/{sender_id[:4]} -> {address}: {message}" for message in envelope.messages]


def _format_events(writer, commits, applied):
    for commit, is_applied in zip(commits, applied, strict=True):
        verb = "wrote" if is_applied else "was fenced from"
        for key, _, entries in commit.appends:
            for entry in (
                entries if key.startswith("history:") and not is_packed(entries[0]) else ()
            ):
                event = decode_event_header(entry) if is_compressed(entry) else decode_event(entry)
                yield f"{writer} {verb} {key}: {event}"
