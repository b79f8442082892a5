"""Checks the durability settings and the memory usage of each Redis master."""

from collections.abc import Iterator
from typing import Any

from redis.exceptions import NoPermissionError, ResponseError

from perdure.shared.storage.durability import DurabilityRisk, reject_fatal_risks
from perdure.shared.storage.stores.redis_master import ELASTICACHE_OS, has_transaction_log
from perdure.shared.storage.stores.redis_node import PipelineExecutor, parse_info, parse_map
from perdure.shared.storage.stores.redis_replicas import parse_replica_addresses
from perdure.shared.storage.stores.redis_topology import RedisTopology
from perdure.shared.storage.stores.redis_url import RedisUrl
from perdure.shared.store import StoreError

MAX_MEMORY_USAGE = 0.9  # the fraction of `maxmemory` at which new runs are rejected
EVICTION_POLICY = "maxmemory-policy"
SAFE_SETTINGS = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
    EVICTION_POLICY: "noeviction",
}
# Most releases replay a script's writes from the append-only file as the default user, even if it
# is disabled, and skip those that its ACL denies: https://github.com/redis/redis/issues/14541
SAFE_DEFAULT_USER = "`user default off ~* +@all`"
SETTINGS_QUERIES = [
    ("INFO",),
    ("CONFIG", "GET", *SAFE_SETTINGS),
    ("ACL", "DRYRUN", "default", "SET", "perdure:any", ""),
]
CONFIRMATION = "add `durability=sync` to the URL's options"


async def check_memory_usage(topology: RedisTopology) -> str | None:
    """Returns a description of the first master that is nearly full, or None."""
    for node, [reply] in await topology.execute_on_masters([("INFO", "memory")]):
        memory = parse_info(reply)
        if max_bytes := int(memory.get("maxmemory", 0)):
            used = int(memory["used_memory"]) - int(memory.get("mem_not_counted_for_evict", 0))
            if used >= MAX_MEMORY_USAGE * max_bytes:
                return f"{node.name} has used {used / max_bytes:.0%} of its maxmemory"
    return None


async def find_durability_risks(topology: RedisTopology) -> list[DurabilityRisk]:
    return [
        risk
        for node, replies in await topology.execute_on_masters(SETTINGS_QUERIES)
        for risk in _evaluate_settings(node.name, topology.url, *replies)
    ]


async def require_durable(topology: RedisTopology, accept_data_loss: bool) -> None:
    """Checks the current masters, and makes writes check each one that replaces them."""

    async def check_new_master(node_name: str, execute: PipelineExecutor) -> None:
        for risk in _evaluate_settings(node_name, topology.url, *await execute(SETTINGS_QUERIES)):
            if risk.is_fatal:
                raise StoreError(str(risk))

    reject_fatal_risks(await find_durability_risks(topology), accept_data_loss)
    topology.check_settings = None if accept_data_loss else check_new_master


def _evaluate_settings(
    node_name: str, url: RedisUrl, info_reply: Any, config_reply: Any, dry_run_reply: Any
) -> Iterator[DurabilityRisk]:
    """Takes the replies to `SETTINGS_QUERIES`."""
    info = parse_info(info_reply)
    prefix = f"{node_name} can lose acknowledged work"
    uses_log = has_transaction_log(info, url)
    if info.get("os") == ELASTICACHE_OS and not uses_log:
        yield DurabilityRisk(
            f"{prefix}: ElastiCache keeps it only in cluster mode with `--durability sync`",
            f"enable both for the replication group, and {CONFIRMATION}",
        )
        return
    actual = _parse_settings(info, config_reply)
    names = [EVICTION_POLICY] if uses_log else list(SAFE_SETTINGS)
    if unsafe := [name for name in names if name in actual and not _is_safe(name, actual[name])]:
        reason = ", ".join(f"{name} is {actual[name]}" for name in unsafe)
        fix = f"set {_format_remedy(unsafe)} in its configuration"
        yield DurabilityRisk(f"{prefix}: {reason}", fix)
    if (hidden := [name for name in names if name not in actual]) and not url.confirms_durability:
        remedy = _format_remedy(hidden)
        yield DurabilityRisk(
            f"{node_name} may lose acknowledged work: it does not reveal {', '.join(hidden)}",
            f"allow CONFIG GET; or confirm that it has {remedy}, and {CONFIRMATION}",
        )
    if uses_log:
        return
    if not info and url.wait_replicas is None:
        reason = "it rejects INFO, so its replicas are unknown"
        yield DurabilityRisk(f"{prefix}: {reason}", "allow INFO, or set wait_replicas in the URL")
    replica_count = len(parse_replica_addresses(info))
    if url.wait_replicas is not None and url.wait_replicas < replica_count:
        reason = f"wait_replicas is {url.wait_replicas}, and its replica count is {replica_count}"
        yield DurabilityRisk(f"{prefix}: {reason}", "remove wait_replicas from the URL", False)
    if not isinstance(dry_run_reply, ResponseError) and dry_run_reply != b"OK":
        reason = "its default user lacks write permission, so a restart can skip every commit"
        yield DurabilityRisk(f"{prefix}: {reason}", f"set {SAFE_DEFAULT_USER} in its configuration")
    elif isinstance(dry_run_reply, NoPermissionError) and not url.confirms_durability:
        yield DurabilityRisk(
            f"{node_name} may lose acknowledged work: it does not reveal its default user's ACL",
            f"allow ACL DRYRUN; or confirm that the default user can write, as with "
            f"{SAFE_DEFAULT_USER}, and {CONFIRMATION}",
        )


def _is_safe(name: str, value: str) -> bool:
    """A `volatile-*` policy evicts only keys that have a TTL, and Perdure sets none."""
    return value == SAFE_SETTINGS[name] or (
        name == EVICTION_POLICY and value.startswith("volatile-")
    )


def _parse_settings(info: dict[str, str], config: Any) -> dict[str, str]:
    """Hosted Redis often blocks CONFIG, but INFO still shows two of the settings."""
    actual = {}
    if "aof_enabled" in info:
        actual["appendonly"] = "yes" if info["aof_enabled"] == "1" else "no"
    if "maxmemory_policy" in info:
        actual[EVICTION_POLICY] = info["maxmemory_policy"]
    if not isinstance(config, ResponseError):
        actual |= {name: value.decode() for name, value in parse_map(config).items()}
    return actual


def _format_remedy(names: list[str]) -> str:
    return " and ".join(f"`{name} {SAFE_SETTINGS[name]}`" for name in names)
