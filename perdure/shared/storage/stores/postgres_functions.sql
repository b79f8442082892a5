-- The PostgreSQL store's functions. A change needs a new SCHEMA_VERSION in postgres.py, so that the
-- next write runs this file again. A process of an earlier release may still be calling them.
--
-- Each batch is one function call, so it costs one round trip and needs no session state.

-- Each group of arrays has the columns of one field of `Commit`. Returns the shards whose fence
-- matched. `shards` must be ascending, so that concurrent calls lock fences in the same order.
CREATE OR REPLACE FUNCTION perdure.apply_commits(
    ns bytea,
    shards integer[], expected_fences bytea[], new_fences bytea[],
    drop_shards integer[], drop_keys bytea[], retained_lengths bigint[],
    append_shards integer[], append_keys bytea[], append_stops bigint[], append_rows bytea[],
    remove_shards integer[], remove_keys bytea[], remove_names bytea[],
    put_shards integer[], put_keys bytea[], put_names bytea[], put_values bytea[],
    unindex_shards integer[], unindex_keys bytea[], unindex_entries bytea[],
    index_shards integer[], index_keys bytea[], index_entries bytea[]
) RETURNS integer[] LANGUAGE plpgsql AS $$
DECLARE
    matched integer[] := '{}';
    item record;
BEGIN
    FOR item IN SELECT * FROM unnest(shards, expected_fences, new_fences) i (shard, expected, fence)
    LOOP
        UPDATE perdure.fences SET fence = item.fence
        WHERE namespace = ns AND shard = item.shard AND fence = item.expected;
        IF NOT FOUND AND item.expected = '' THEN
            INSERT INTO perdure.fences VALUES (ns, item.shard, item.fence) ON CONFLICT DO NOTHING;
        END IF;
        IF FOUND THEN
            matched := matched || item.shard;
        END IF;
    END LOOP;

    FOR item IN SELECT * FROM unnest(drop_shards, drop_keys, retained_lengths) i (shard, key, length)
        WHERE shard = ANY (matched)
    LOOP
        DELETE FROM perdure.logs WHERE namespace = ns AND shard = item.shard
            AND perdure.abbreviate(key) = perdure.abbreviate(item.key) AND stop > item.length;
    END LOOP;
    IF append_shards <> '{}' THEN
        INSERT INTO perdure.logs
        SELECT ns, * FROM unnest(append_shards, append_keys, append_stops, append_rows) i (shard)
        WHERE shard = ANY (matched);
    END IF;

    FOR item IN SELECT * FROM unnest(remove_shards, remove_keys, remove_names) i (shard, key, name)
        WHERE shard = ANY (matched)
    LOOP
        DELETE FROM perdure.fields WHERE namespace = ns AND shard = item.shard
            AND perdure.abbreviate(key) = perdure.abbreviate(item.key)
            AND perdure.abbreviate(name) = perdure.abbreviate(item.name);
    END LOOP;
    IF put_shards <> '{}' THEN
        INSERT INTO perdure.fields
        SELECT ns, * FROM unnest(put_shards, put_keys, put_names, put_values) i (shard)
        WHERE shard = ANY (matched)
        ON CONFLICT (namespace, shard, perdure.abbreviate(key), perdure.abbreviate(name))
        DO UPDATE SET value = excluded.value;
    END IF;

    FOR item IN
        SELECT * FROM unnest(unindex_shards, unindex_keys, unindex_entries) i (shard, key, entry)
        WHERE shard = ANY (matched)
    LOOP
        DELETE FROM perdure.indexes WHERE namespace = ns AND shard = item.shard
            AND perdure.abbreviate(key) = perdure.abbreviate(item.key)
            AND perdure.truncate_value(entry) = perdure.truncate_value(item.entry)
            AND perdure.hash_if_long(entry) = perdure.hash_if_long(item.entry);
    END LOOP;
    IF index_shards <> '{}' THEN
        INSERT INTO perdure.indexes
        SELECT ns, * FROM unnest(index_shards, index_keys, index_entries) i (shard)
        WHERE shard = ANY (matched)
        ON CONFLICT DO NOTHING;
    END IF;
    RETURN matched;
END $$;

CREATE OR REPLACE FUNCTION perdure.swap_field(
    ns bytea, field_shard integer, field_key bytea, field_name bytea, expected bytea, new_value bytea
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    stored record;
BEGIN
    SELECT ctid, value INTO stored FROM perdure.fields WHERE namespace = ns AND shard = field_shard
        AND perdure.abbreviate(key) = perdure.abbreviate(field_key)
        AND perdure.abbreviate(name) = perdure.abbreviate(field_name)
    FOR UPDATE;
    IF stored.value IS DISTINCT FROM expected THEN
        RETURN false;
    ELSIF new_value IS NULL THEN
        DELETE FROM perdure.fields WHERE ctid = stored.ctid;
    ELSIF expected IS NOT NULL THEN
        UPDATE perdure.fields SET value = new_value WHERE ctid = stored.ctid;
    ELSE
        INSERT INTO perdure.fields VALUES (ns, field_shard, field_key, field_name, new_value)
        ON CONFLICT DO NOTHING;
        RETURN FOUND;
    END IF;
    RETURN true;
END $$;

-- Each read returns rows that start with the 1-based position of their request in the batch.
-- OFFSET 0 keeps a subquery from becoming a join, so that each request is one index search.

CREATE OR REPLACE FUNCTION perdure.read_tables(ns bytea, shards integer[], keys bytea[])
RETURNS TABLE (request bigint, field_name bytea, field_value bytea) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT i.ordinality, result.*
    FROM unnest(shards, keys) WITH ORDINALITY i (shard, key), LATERAL (
        SELECT name, value FROM perdure.fields WHERE namespace = ns AND shard = i.shard
            AND perdure.abbreviate(key) = perdure.abbreviate(i.key)
        OFFSET 0
    ) result;
END $$;

CREATE OR REPLACE FUNCTION perdure.read_fields(ns bytea, shards integer[], keys bytea[], names bytea[])
RETURNS TABLE (request bigint, field_value bytea) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT i.ordinality, result.*
    FROM unnest(shards, keys, names) WITH ORDINALITY i (shard, key, name), LATERAL (
        SELECT value FROM perdure.fields WHERE namespace = ns AND shard = i.shard
            AND perdure.abbreviate(key) = perdure.abbreviate(i.key)
            AND perdure.abbreviate(name) = perdure.abbreviate(i.name)
        OFFSET 0
    ) result;
END $$;

-- Reads the rows that end inside the range, and the first that ends at or after its end.
CREATE OR REPLACE FUNCTION perdure.read_logs(
    ns bytea, shards integer[], keys bytea[], starts bigint[], stops bigint[]
) RETURNS TABLE (request bigint, row_stop bigint, row_entries bytea) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT i.ordinality, result.*
    FROM unnest(shards, keys, starts, stops) WITH ORDINALITY i (shard, key, start, stop), LATERAL (
        SELECT stop, entries FROM perdure.logs WHERE namespace = ns AND shard = i.shard
            AND perdure.abbreviate(key) = perdure.abbreviate(i.key)
            AND stop > i.start AND stop <= coalesce((
                SELECT stop FROM perdure.logs WHERE namespace = ns AND shard = i.shard
                    AND perdure.abbreviate(key) = perdure.abbreviate(i.key) AND stop >= i.stop
                ORDER BY stop LIMIT 1
            ), i.stop)
        ORDER BY stop OFFSET 0
    ) result;
END $$;

CREATE OR REPLACE FUNCTION perdure.scan_indexes(
    ns bytea, shards integer[], keys bytea[], limits bigint[],
    lower_bounds bytea[], upper_bounds bytea[], descending_flags boolean[]
) RETURNS TABLE (request bigint, index_entry bytea) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT i.ordinality, result.*
    FROM unnest(shards, keys, limits, lower_bounds, upper_bounds, descending_flags)
        WITH ORDINALITY i (shard, key, max_count, above, below, is_descending),
    LATERAL (
        WITH in_range AS NOT MATERIALIZED (
            SELECT entry FROM perdure.indexes WHERE namespace = ns AND shard = i.shard
                AND perdure.abbreviate(key) = perdure.abbreviate(i.key)
                AND perdure.truncate_value(entry)
                    BETWEEN coalesce(perdure.truncate_value(i.above), '')
                    AND coalesce(perdure.truncate_value(i.below), decode(repeat('ff', 512), 'hex'))
                AND coalesce(entry > i.above, true) AND coalesce(entry < i.below, true)
        )
        (SELECT entry FROM in_range WHERE NOT i.is_descending
            ORDER BY perdure.truncate_value(entry), entry LIMIT i.max_count)
        UNION ALL
        (SELECT entry FROM in_range WHERE i.is_descending
            ORDER BY perdure.truncate_value(entry) DESC, entry DESC LIMIT i.max_count)
    ) result;
END $$;

-- Returns the keys of `table_name` that follow (last_shard, last_key), with one search per key.
CREATE OR REPLACE FUNCTION perdure.list_keys(
    ns bytea, table_name text, last_shard integer, last_key bytea, max_count integer
) RETURNS TABLE (key_shard integer, key_name bytea) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY EXECUTE format($query$
        WITH RECURSIVE page (shard, key) AS (
            SELECT $2, $3
            UNION ALL
            SELECT following.* FROM page, LATERAL (
                (SELECT shard, key FROM perdure.%1$I WHERE namespace = $1 AND shard = page.shard
                    AND perdure.abbreviate(key) > perdure.abbreviate(page.key)
                    ORDER BY perdure.abbreviate(key) LIMIT 1)
                UNION ALL
                (SELECT shard, key FROM perdure.%1$I WHERE namespace = $1 AND shard > page.shard
                    ORDER BY shard, perdure.abbreviate(key) LIMIT 1)
                LIMIT 1
            ) following
        )
        SELECT * FROM page OFFSET 1 LIMIT $4
    $query$, table_name) USING ns, last_shard, last_key, max_count;
END $$;

-- A connection caches each plan, possibly while the tables are empty, so the plan must not depend
-- on statistics. Without lock_timeout, each retry of a blocked commit would occupy a connection.
DO $$
DECLARE
    signature regprocedure;
BEGIN
    FOR signature IN SELECT pg_proc.oid FROM pg_proc JOIN pg_language ON prolang = pg_language.oid
        WHERE pronamespace = 'perdure'::regnamespace AND lanname = 'plpgsql'
    LOOP
        EXECUTE format(
            'ALTER FUNCTION %s SET plan_cache_mode = force_generic_plan SET jit = off '
            'SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off '
            'SET lock_timeout = 4000',
            signature
        );
    END LOOP;
END $$;
