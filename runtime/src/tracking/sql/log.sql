    -- Following the log.

    -- DROP SCHEMA locks the schema and then its tables, in any order. `maintain` and `changes` call
    -- this first, so that they cannot deadlock with it. The lookup takes a shared lock on the
    -- schema for the rest of the transaction.
    CREATE OR REPLACE FUNCTION aftercommit.lock_schema() RETURNS void
    LANGUAGE plpgsql STABLE AS $$
    BEGIN
        PERFORM pg_catalog.pg_get_object_address('schema', '{aftercommit}', '{}');
    END $$;

    -- Begins a history if there is none, keeps the triggers logging, and deletes what is over a
    -- minute old. Returns the log's size in bytes.
    CREATE OR REPLACE FUNCTION aftercommit.maintain() RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    DECLARE
        old_enough pg_snapshot;
        seconds bigint := date_part('epoch', now());
    BEGIN
        PERFORM aftercommit.lock_schema();
        IF NOT EXISTS (SELECT FROM aftercommit.history
            WHERE server = aftercommit.server() AND pg_snapshot_xmax(pruned) <= pg_snapshot_xmax(pg_current_snapshot()))
        THEN
            PERFORM pg_advisory_xact_lock(1634104434, 2);
            DELETE FROM aftercommit.history
            WHERE server <> aftercommit.server() OR pg_snapshot_xmax(pruned) > pg_snapshot_xmax(pg_current_snapshot());
            IF NOT EXISTS (SELECT FROM aftercommit.history) THEN
                DELETE FROM aftercommit.marks;
                DELETE FROM aftercommit.log;
                INSERT INTO aftercommit.history VALUES (gen_random_uuid(), aftercommit.server(), pg_current_snapshot());
            END IF;
        END IF;
        IF coalesce(pg_sequence_last_value('aftercommit.followed_until'), 0) NOT BETWEEN seconds + 240 AND seconds + 360 THEN
            PERFORM setval('aftercommit.followed_until', seconds + 300);
        END IF;
        IF pg_try_advisory_xact_lock(1634104434, 2) THEN
            WITH due AS (
                DELETE FROM aftercommit.marks WHERE made NOT BETWEEN now() - interval '1 minute' AND now() + interval '1 minute'
                RETURNING made, seen
            )
            SELECT seen INTO old_enough FROM due ORDER BY made DESC LIMIT 1;
            IF old_enough IS NOT NULL THEN
                DELETE FROM aftercommit.log
                WHERE xid < pg_snapshot_xmax(old_enough) AND pg_visible_in_snapshot(xid, old_enough);
                UPDATE aftercommit.history SET pruned = old_enough
                WHERE pg_snapshot_xmax(pruned) <= pg_snapshot_xmax(old_enough);
            END IF;
            IF EXISTS (SELECT FROM aftercommit.log)
                AND NOT EXISTS (SELECT FROM aftercommit.marks WHERE made > now() - interval '4 seconds')
            THEN
                INSERT INTO aftercommit.marks VALUES (now(), pg_current_snapshot());
            END IF;
        END IF;
        RETURN pg_total_relation_size('aftercommit.log');
    END $$;

    -- Changes with whatever can alter a result and is not a write to a table. A row's xmin also
    -- shows a change that has been undone. That of pg_class is left out, since TRUNCATE moves it.
    -- Of indexes only a unique one counts, by which a plan can leave a table out.
    CREATE OR REPLACE FUNCTION aftercommit.schema_hash() RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = on AS $$
        WITH lasting AS (
            SELECT oid, reltype, relname, relnamespace, relowner, relrowsecurity, relacl FROM pg_class
            WHERE oid >= 16384 AND relpersistence <> 't' AND relkind IN ('r', 'p', 'v', 'm', 'f', 'c')
        )
        SELECT sum(hashtextextended(fact, 0))::text FROM (
            SELECT lasting::text FROM lasting
            UNION ALL SELECT concat('a', attrelid, ' ', attnum, ' ', xmin) FROM pg_attribute
                WHERE attrelid >= 16384 AND attnum > 0 AND attrelid IN (SELECT oid FROM lasting)
            UNION ALL SELECT concat('t', oid, ' ', xmin) FROM pg_trigger WHERE tgrelid IN (SELECT oid FROM lasting)
            UNION ALL SELECT concat('r', oid, ' ', xmin) FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM lasting)
            UNION ALL SELECT concat('i', indexrelid, indisvalid) FROM pg_index
                WHERE indisunique AND indrelid IN (SELECT oid FROM lasting)
            UNION ALL SELECT concat('c', oid, ' ', xmin) FROM pg_constraint WHERE conrelid IN (SELECT oid FROM lasting)
            UNION ALL SELECT concat('h', inhrelid, ' ', xmin) FROM pg_inherits WHERE inhrelid IN (SELECT oid FROM lasting)
            UNION ALL SELECT concat('y', oid, ' ', xmin) FROM pg_type
                WHERE oid >= 16384 AND (typtype IN ('d', 'e') OR typrelid IN (SELECT oid FROM lasting))
            UNION ALL SELECT concat('n', oid, ' ', xmin) FROM pg_namespace WHERE nspname !~ '^pg_'
            UNION ALL SELECT concat('p', oid, ' ', xmin) FROM pg_proc
                WHERE oid >= 16384 AND pronamespace::regnamespace::text !~ '^pg_temp'
            UNION ALL SELECT concat('o', oid, ' ', xmin) FROM pg_operator WHERE oid >= 16384
            UNION ALL SELECT concat('k', oid, ' ', xmin) FROM pg_cast WHERE oid >= 16384
            UNION ALL SELECT concat('l', oid, ' ', xmin) FROM pg_collation WHERE oid >= 16384
            UNION ALL SELECT concat('e', oid, ' ', xmin) FROM pg_enum
            UNION ALL SELECT concat('d', oid, ' ', xmin) FROM pg_ts_dict
            UNION ALL SELECT concat('m', mapcfg, ' ', xmin) FROM pg_ts_config_map
        ) facts(fact)
    $$;

    -- What has been committed since a snapshot. Transactions commit out of the order of their ids,
    -- so those that were open then are asked for again. Being STABLE, it has one snapshot throughout.
    CREATE OR REPLACE FUNCTION aftercommit.changes(since pg_snapshot, known_skip bigint, check_schema boolean, schema_seen pg_snapshot)
    RETURNS text LANGUAGE plpgsql STABLE SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
    DECLARE
        present pg_snapshot := pg_current_snapshot();
        were_open xid8[] := ARRAY(SELECT pg_snapshot_xip(since));
        skip bigint;
        is_skipping boolean := false;
        kept record;
        changed bigint[];
        schema_hash text;
    BEGIN
        PERFORM aftercommit.lock_schema();
        skip := coalesce(pg_sequence_last_value('aftercommit.last_skipped'), 0);
        SELECT id, pruned INTO kept FROM aftercommit.history WHERE server = aftercommit.server();
        IF skip IS DISTINCT FROM known_skip THEN
            is_skipping := EXISTS (
                SELECT FROM pg_locks WHERE locktype = 'advisory' AND classid = 1634104434 AND objid = 1 AND objsubid = 2
                    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
            );
        END IF;
        changed := ARRAY(
            SELECT unnest(names) FROM (
                SELECT names FROM aftercommit.log WHERE xid >= pg_snapshot_xmax(since)
                UNION ALL SELECT names FROM aftercommit.log WHERE xid = ANY (were_open)
            ) entries LIMIT 50001
        );
        IF cardinality(changed) > 50000 THEN
            changed := ARRAY(
                SELECT relation FROM aftercommit.log WHERE xid >= pg_snapshot_xmax(since)
                UNION SELECT relation FROM aftercommit.log WHERE xid = ANY (were_open)
            );
        END IF;
        IF check_schema AND present::text IS DISTINCT FROM schema_seen::text THEN
            schema_hash := aftercommit.schema_hash();
        END IF;
        RETURN json_build_object(
            'history', kept.id,
            'server', aftercommit.server(),
            'settings', aftercommit.settings(),
            'snapshot', present::text,
            'has_gap', since IS NULL OR kept.id IS NULL
                OR pg_snapshot_xmax(since) NOT BETWEEN pg_snapshot_xmax(kept.pruned) AND pg_snapshot_xmax(present)
                OR EXISTS (SELECT FROM unnest(were_open) id WHERE pg_visible_in_snapshot(id, kept.pruned)),
            'skip', skip,
            'is_skipping', is_skipping,
            'schema', schema_hash,
            'names', changed
        );
    END $$;

