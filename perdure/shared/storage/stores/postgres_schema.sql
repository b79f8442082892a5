-- The PostgreSQL store's tables. This is a stored format: a change to it needs a new
-- SCHEMA_VERSION in postgres.py, and a migration.
--
-- Namespaces, keys and field names are UTF-8 in bytea, because text cannot contain NUL.

CREATE TABLE perdure.schema_version (version integer PRIMARY KEY);

-- A B-tree row holds at most 2,704 bytes, so a long value is indexed by its prefix and its hash.
CREATE FUNCTION perdure.truncate_value(value bytea) RETURNS bytea
LANGUAGE sql IMMUTABLE RETURN substr(value, 1, 512);

CREATE FUNCTION perdure.hash_if_long(value bytea) RETURNS bytea
LANGUAGE sql IMMUTABLE RETURN CASE WHEN length(value) > 512 THEN sha256(value) ELSE '' END;

CREATE FUNCTION perdure.abbreviate(value bytea) RETURNS bytea
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN length(value) > 512 THEN substr(value, 1, 512) || sha256(value) ELSE value END;

-- Free space in a page lets an update skip the index, and reclaims old versions without a vacuum.
CREATE TABLE perdure.fences (
    namespace bytea, shard integer, fence bytea NOT NULL,
    PRIMARY KEY (namespace, shard)
) WITH (fillfactor = 10);

CREATE TABLE perdure.logs (
    namespace bytea NOT NULL, shard integer NOT NULL, key bytea NOT NULL,
    stop bigint NOT NULL, entries bytea NOT NULL
);
CREATE UNIQUE INDEX ON perdure.logs (namespace, shard, perdure.abbreviate(key), stop);

CREATE TABLE perdure.fields (
    namespace bytea NOT NULL, shard integer NOT NULL, key bytea NOT NULL,
    name bytea NOT NULL, value bytea NOT NULL
) WITH (fillfactor = 80);
CREATE UNIQUE INDEX ON perdure.fields (
    namespace, shard, perdure.abbreviate(key), perdure.abbreviate(name)
);

-- Some indexes are queues, whose scans pass every deleted entry until the next vacuum.
CREATE TABLE perdure.indexes (
    namespace bytea NOT NULL, shard integer NOT NULL, key bytea NOT NULL, entry bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE UNIQUE INDEX ON perdure.indexes (
    namespace, shard, perdure.abbreviate(key),
    perdure.truncate_value(entry), perdure.hash_if_long(entry)
);

-- Without a primary key or this setting, a publication FOR ALL TABLES would make deletes fail.
ALTER TABLE perdure.logs REPLICA IDENTITY FULL;
ALTER TABLE perdure.fields REPLICA IDENTITY FULL;
ALTER TABLE perdure.indexes REPLICA IDENTITY FULL;
