"""Checks that PostgreSQL keeps what it acknowledges."""

from perdure.shared.storage.durability import DurabilityRisk
from perdure.shared.storage.stores.postgres_pool import PostgresPool

# Any role can read these. pg_stat_replication also lists clients that are not standbys, such as
# backups, but shows their state only to a member of pg_read_all_stats.
SETTINGS_QUERY = """
SELECT current_setting('fsync') AS fsync,
    current_setting('full_page_writes') AS full_page_writes,
    current_setting('synchronous_commit') AS synchronous_commit,
    current_setting('synchronous_standby_names') <> '' AS has_synchronous_standby,
    EXISTS (SELECT FROM pg_stat_replication) AS has_replica,
    ARRAY(
        SELECT relname::text FROM pg_class
        WHERE relnamespace = to_regnamespace('perdure') AND relkind = 'r' AND relpersistence = 'u'
        ORDER BY relname
    ) AS unlogged_tables
"""


async def find_durability_risks(pool: PostgresPool) -> list[DurabilityRisk]:
    [actual] = await pool.fetch(SETTINGS_QUERY)
    unsafe_values = {"fsync": ["off"], "full_page_writes": ["off"], "synchronous_commit": ["off"]}
    if actual["has_synchronous_standby"]:
        unsafe_values["synchronous_commit"].append("local")  # which does not wait for the standby
    prefix, risks = f"{pool.name} can lose acknowledged work", []
    if unsafe := [name for name, values in unsafe_values.items() if actual[name] in values]:
        reason = ", ".join(f"{name} is {actual[name]}" for name in unsafe)
        fix = "set " + " and ".join(f"`{name} = on`" for name in unsafe)
        risks.append(DurabilityRisk(f"{prefix}: {reason}", fix))
    for table in actual["unlogged_tables"]:
        fix = f"run `ALTER TABLE perdure.{table} SET LOGGED`"
        risks.append(DurabilityRisk(f"{prefix}: perdure.{table} is unlogged", fix))
    if actual["has_replica"] and not (
        actual["has_synchronous_standby"] or pool.confirms_durability
    ):
        reason = "it has only asynchronous replicas"
        # It may be a read replica of a hosted server whose failovers use replicated storage.
        fix = (
            "list each replica that may be promoted in synchronous_standby_names; or confirm that "
            "none will be, and add durability=sync to the URL"
        )
        risks.append(DurabilityRisk(f"{prefix} in a failover: {reason}", fix))
    return risks
