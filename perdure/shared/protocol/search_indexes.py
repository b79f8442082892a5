"""The keys and entries of the indexes that search reads. They are part of the stored format.

A run key is the start of a run entry: the start time and the run id. A sort key is from
`attributes.encode_sort_key`. No index here has a run that continued as new.
"""

from binascii import hexlify, unhexlify

from perdure.shared.protocol import keys
from perdure.shared.protocol.attributes import encode_sort_key
from perdure.shared.protocol.state import Run

RUN_KEY_BYTES = len(keys.encode_time_prefix(0)) + keys.RUN_ID_LENGTH
PACKED_KEY_BYTES = (RUN_KEY_BYTES + 1) // 2
SEPARATOR = b"\xff"  # no UTF-8 text contains it
# An entry is the workflow id, the separator and the run key. Every run has one, so the key, whose
# characters are all hexadecimal digits, is packed into half its size.
ID_INDEX = "runs:id"
RETRYING_INDEX = "runs:retrying"  # run entry, separator, key of an open activity that has failed


def build_attribute_index_key(name: str) -> str:
    """An entry is a run entry, the separator and the sort key of the run's value."""
    return f"runs:attribute:{name}"


def build_value_index_key(name: str) -> str:
    """An entry is the sort key of a run's value, NUL and the run entry."""
    return f"runs:value:{name}"


def build_value_term(name: str, sort_key: bytes) -> str:
    """The archive's Bloom filters have this term for each attribute."""
    return f"{build_value_index_key(name)}:{sort_key.decode()}"


def list_index_entries(run: Run) -> list[tuple[str, bytes]]:
    """Returns the run's keys and entries in all indexes but the retrying one and a domain's."""
    entry = keys.encode_run_entry(run.started_ms, run.run_id, run.workflow_id)
    entries = [(index_key, entry) for index_key in run.list_index_keys()]
    if run.continued_as is None:
        packed_key = unhexlify(b"0" + entry[:RUN_KEY_BYTES])
        entries.append((ID_INDEX, entry[RUN_KEY_BYTES:] + SEPARATOR + packed_key))
        for name, value in run.workflow.attributes:
            sort_key = encode_sort_key(value)
            entries.append((build_attribute_index_key(name), entry + SEPARATOR + sort_key))
            entries.append((build_value_index_key(name), sort_key + b"\0" + entry))
    return entries


def build_retrying_entry(run: Run, task_key: int) -> tuple[str, bytes]:
    entry = keys.encode_run_entry(run.started_ms, run.run_id, run.workflow_id)
    return RETRYING_INDEX, b"%b%b%d" % (entry, SEPARATOR, task_key)


# Each of these converts a page of entries to run entries.


def convert_id_entries(entries: list[bytes]) -> list[bytes]:
    return [
        hexlify(entry[-PACKED_KEY_BYTES:])[1:] + entry[: -PACKED_KEY_BYTES - 1] for entry in entries
    ]


def convert_value_entries(entries: list[bytes]) -> list[bytes]:
    return [entry.partition(b"\0")[2] for entry in entries]


def convert_retrying_entries(entries: list[bytes]) -> list[bytes]:
    return [entry.partition(SEPARATOR)[0] for entry in entries]
