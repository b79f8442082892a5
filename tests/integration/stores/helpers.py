import re
import subprocess
from unittest import mock

from perdure.shared.backoff import retry_with_backoff
from perdure.shared.protocol import keys
from perdure.shared.protocol.events import WorkflowExecutionCompleted, encode_event
from perdure.shared.protocol.state import EvictedBacklog, Header, Run, encode_state
from perdure.shared.protocol.value_types import RunSpec
from perdure.shared.storage.stores import redis_master
from perdure.shared.store import Commit, StoreError
from tests.support.processes import CHECKOUT

DURABILITY_PAGE = (CHECKOUT / "docs/durability.md").read_text()
QUICKSTART_PAGE = (CHECKOUT / "docs/quickstart.md").read_text()


def shorten_replica_timeout():
    """Returns a context manager, for commits that are expected to fail."""
    return mock.patch.object(redis_master, "REPLICA_TIMEOUT_MS", 200)


async def retry_on_store_error(operation):
    return await retry_with_backoff(
        operation, StoreError, initial_delay_s=0.05, max_delay_s=0.05, timeout_s=60
    )


async def append_to_shards(store, entry, shard_count=8):
    fences = await store.fences(shard_count)
    logs = await read_shard_logs(store, shard_count)
    commits = [
        Commit(shard, fences[shard], entry, appends=[("log", len(logs[shard]), [entry])])
        for shard in range(shard_count)
        if fences[shard] != entry
    ]
    assert all(await store.commit(commits))


async def read_shard_logs(store, shard_count=8):
    return await store.logs([(shard, "log", 0, 100) for shard in range(shard_count)])


async def write_run(store, workflow_id):
    """Returns its events as the documented redis-cli command should print them."""
    run_id = "0123456789abcdef"
    run = Run(workflow_id, run_id, RunSpec(name="order"), 1, "origin", "prefix")
    field_count = len(EvictedBacklog.__struct_fields__)
    backlog = EvictedBacklog(*[b"bytes that Lua cannot decode"] * field_count)
    common = {"time_ms": 1_800_000_000_123, "decision_task_completed_event_id": 1, "result": '"é"'}
    event_fields = [{"id": event_id, **common} for event_id in (1, 2)]
    events = [encode_event(WorkflowExecutionCompleted(**fields)) for fields in event_fields]
    header = encode_state(Header(run, evicted_backlogs=(backlog,)))
    commit = Commit(
        keys.compute_shard_index(workflow_id, 16),
        b"",
        b"1",
        appends=[(keys.build_history_key(workflow_id, run_id), 0, events)],
        puts=[(keys.build_state_key(workflow_id), "header", header)],
    )
    assert await store.commit([commit]) == [True]
    return [{"type": "WorkflowExecutionCompleted", **fields} for fields in event_fields]


def run_documented_command(options, namespace):
    [command] = re.findall(r"^redis-cli --raw EVAL .*", QUICKSTART_PAGE, re.MULTILINE)
    command = command.replace("--raw", options).replace(" 0 default ", f" 0 {namespace} ")
    return subprocess.check_output(command, shell=True, text=True)
