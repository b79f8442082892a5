"""Every store key and index entry format. All of these strings are part of the stored format.

User text comes last in a key, or before a run id of fixed length, so it needs no escaping.
The indexes for search are in `search_indexes`.
"""

import json
from typing import Literal
from zlib import crc32

import msgspec

from perdure.shared.protocol.builds import Ranking, get_ranking, rank_route
from perdure.shared.protocol.value_types import Route

RUN_ID_LENGTH = 16
# Limiters share the workflows' key space, so no workflow id may start with this.
LIMIT_PREFIX = "\0"
# Runs have their own limiters, or a run could hold the only permit that its activity needs.
RUN_LIMIT_PREFIX = "\0\0run:"


def compute_shard_index(workflow_id: str, shard_count: int) -> int:
    return crc32(workflow_id.encode()) % shard_count


# Logs

STREAM_PREFIX = "stream:"


def build_history_key(workflow_id: str, run_id: str) -> str:
    return f"history:{workflow_id}:{run_id}"


def build_stream_key(workflow_id: str, run_id: str, name: str) -> str:
    return f"{STREAM_PREFIX}{len(name)}:{name}:{workflow_id}:{run_id}"


def build_stream_tail_key(stream_key: str, packed_count: int) -> str:
    """Each tail has its own key, so a reader with an outdated run record finds no other entries."""
    return f"tail:{packed_count}:{stream_key}"


def build_stream_discards_key(workflow_id: str, run_id: str, name: str) -> str:
    return f"discards:{build_stream_key(workflow_id, run_id, name)}"


def build_feed_segment_key(number: int) -> str:
    return f"feed:{number}"


# Tables

HEADER_FIELD = "header"
FEED_KEY = "feed"  # in the header field: the `FeedRange` of the shard's event feed
PACKED_NAMES_KEY = "names"  # in a field of this name: `packed_history.NAMES`, for a Lua script
AHEAD_LOGS_KEY = "ahead"  # history key → its committed length, while later events are in the log
EVICTED_TASK_COUNTS_KEY = "parked"  # route → its queued task count in evicted workflows


def build_state_key(workflow_id: str) -> str:
    """The table has the header, and one field per pending item that is not inline in the header."""
    return f"state:{workflow_id}"


def build_past_runs_key(workflow_id: str) -> str:
    """The table maps a run id to its `Run`, for every run except the latest."""
    return f"past:{workflow_id}"


def build_deduplication_key(workflow_id: str) -> str:
    """The table maps the id of each applied or rejected request to its `Reply`."""
    return f"receipts:{workflow_id}"


def build_message_record_id(message_id: str) -> str:
    """A field of that table. The id is quoted, because a NUL would end it in an expiry entry."""
    return f"message:{json.dumps(message_id)}"


# Indexes

DUE_INDEX = "due"  # due entries: workflows by their earliest deadline
BUSY_INDEX = "busy"  # ids of the workflows that a shard's new owner must load immediately
EXPIRY_INDEX = "expiring"  # expiry entries: deduplication records by the tick of their write
# This index and the next three hold run entries, and omit runs that continued as new.
ALL_RUNS_INDEX = "runs"


def build_status_index_key(status: str) -> str:
    return f"runs:status:{status}"


def build_type_index_key(name: str) -> str:
    return f"runs:type:{name}"


def build_tag_index_key(tag: str) -> str:
    return f"runs:tag:{tag}"


type DomainIndex = Literal["open", "closed", "closing"]


def build_domain_index_key(domain: str, index: DomainIndex) -> str:
    """The index has an SWF domain's runs, continued ones too. "closing" is by close time."""
    return f"runs:{index}:{domain}"


def encode_route(route: Route) -> str:
    fields = [route.kind, route.queue, route.name, route.version, route.domain]
    ranking = get_ranking(route)
    return json.dumps([*fields, msgspec.to_builtins(ranking)] if ranking else fields)


def decode_route(encoded_route: str) -> Route:
    fields = json.loads(encoded_route)
    ranking = msgspec.convert(fields.pop(), Ranking) if len(fields) > 5 else None
    return rank_route(Route(*fields), ranking)


def build_evicted_backlog_key(route: Route) -> str:
    """The index has the evicted workflows with tasks on `route`: by priority, then oldest first."""
    return f"parked:{encode_route(route)}"


def encode_time_prefix(time_ms: int) -> bytes:
    return b"%015d" % time_ms


def encode_due_entry(due_ms: int, workflow_id: str) -> bytes:
    return b"%015d%b" % (due_ms, workflow_id.encode())


def decode_due_entry(entry: bytes) -> tuple[int, str]:
    return int(entry[:15]), entry[15:].decode()


def build_expiry_prefix(tick: int, record_id: str) -> str:
    """An expiry entry is this prefix and then the workflow id."""
    return f"{tick:015}{record_id}\0"


def decode_expiry_entry(entry: bytes) -> tuple[int, str, str]:
    """Returns the tick, record id and workflow id."""
    tick, ids = decode_due_entry(entry)
    record_id, _, workflow_id = ids.partition("\0")
    return tick, record_id, workflow_id


def encode_run_entry(started_ms: int, run_id: str, workflow_id: str) -> bytes:
    return encode_due_entry(started_ms, run_id + workflow_id)


def decode_run_entry(entry: bytes) -> tuple[int, str, str]:
    """Returns the start time, run id and workflow id."""
    started_ms, ids = decode_due_entry(entry)
    return started_ms, ids[:RUN_ID_LENGTH], ids[RUN_ID_LENGTH:]


def encode_backlog_entry(priority: int, queued_ms: int, workflow_id: str) -> bytes:
    return b"%010d" % (2**31 - priority) + encode_due_entry(queued_ms, workflow_id)


def decode_backlog_entry(entry: bytes) -> tuple[int, int, str]:
    """Returns the priority, queue time and workflow id."""
    return 2**31 - int(entry[:10]), *decode_due_entry(entry[10:])


# Catalog

LAYOUT_KEY = "layout"  # the format version and the shard count
WORKFLOW_TYPES_KEY = "workflow-types"  # type name → the definition that a decider published
RETENTION_KEY = "retention"  # the start time of the latest retention sweep
ARCHIVE_HORIZON_FIELD = "archive-horizon"  # in that table: no archived run started after this time
HASH_SEED_KEY = "hash-seed"  # the PYTHONHASHSEED of the commands that run workflow code
MEMORY_SAMPLES_KEY = "memory"  # in a field of this name: the recent usage of each Redis master
BUILDS_KEY = "builds"  # a build's number, in the order of first announcement → its entry
MANIFEST_FIELD = "manifest"


def build_manifest_key(manifest_digest: str) -> str:
    return f"manifest:{manifest_digest}"


def build_client_signatures_key(kind: str, name: str) -> str:
    """The table maps a digest to a signature with which a client has encoded arguments."""
    return f"client-signatures:{kind}:{name}"
