    -- Explaining statements.

    CREATE OR REPLACE FUNCTION aftercommit.describe(relations oid[]) RETURNS json
    LANGUAGE sql STABLE AS $$
        WITH roots AS MATERIALIZED (
            SELECT root, pg_catalog.obj_description(aftercommit.logger(root), 'pg_proc')::json AS layout
            FROM (SELECT DISTINCT coalesce(pg_catalog.pg_partition_root(id)::oid, id) FROM pg_catalog.unnest(relations) id) r(root)
        )
        SELECT coalesce(pg_catalog.json_agg(pg_catalog.json_build_object(
            'schema', n.nspname,
            'name', c.relname,
            'root', root::regclass::text,
            'kind', c.relkind,
            'has_row_security', c.relrowsecurity,
            'definition', CASE WHEN c.relkind = 'v' THEN pg_catalog.pg_get_viewdef(c.oid) END,
            'layout', layout,
            'indexes', (
                SELECT coalesce(pg_catalog.json_object_agg(i.relname, pg_catalog.pg_get_indexdef(i.oid)), '{}')
                FROM pg_catalog.pg_index JOIN pg_catalog.pg_class i ON i.oid = indexrelid WHERE indrelid = c.oid
            ),
            'columns', ARRAY(
                SELECT pg_catalog.json_build_object(
                    'name', a.attname,
                    'type_name', aftercommit.type_name(a.atttypid),
                    'base_type', pg_catalog.format_type(aftercommit.base_type(a.atttypid), -1),
                    'collation', (
                        SELECT pg_catalog.json_build_object(
                            'name', aftercommit.collation_name(oid),
                            'is_deterministic', collisdeterministic
                        ) FROM pg_catalog.pg_collation WHERE oid = a.attcollation
                    ),
                    'is_unique', EXISTS (
                        SELECT FROM pg_catalog.pg_index
                        WHERE indrelid = c.oid AND indisunique AND indnkeyatts = 1 AND indkey[0] = a.attnum
                    ),
                    'is_indexed', EXISTS (SELECT FROM pg_catalog.pg_index WHERE indrelid = c.oid AND indkey[0] = a.attnum),
                    'is_virtual', a.attgenerated = 'v',
                    'is_readable', pg_catalog.has_column_privilege(c.oid, a.attnum, 'SELECT')
                        AND pg_catalog.has_schema_privilege(n.oid, 'USAGE')
                ) FROM pg_catalog.pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
            )
        )), '[]')
        FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
            JOIN roots ON root = coalesce(pg_catalog.pg_partition_root(c.oid)::oid, c.oid)
        WHERE c.oid = ANY (relations)
    $$;

    -- A statement's generic plan, and what the catalog says of all that it names. It has the
    -- caller's rights and search path, runs nothing, and leaves nothing in the session.
    CREATE OR REPLACE FUNCTION aftercommit.explain(statement text, parameters regtype[], unused integer) RETURNS text
    LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET jit = off SET max_parallel_workers_per_gather = 0
    SET enable_hashjoin = off SET enable_mergejoin = off SET enable_seqscan = off SET enable_bitmapscan = off
    SET enable_partition_pruning = off SET constraint_exclusion = off SET enable_partitionwise_join = off AS $$
    DECLARE
        types regtype[] := pg_catalog.array_fill('integer'::regtype, ARRAY[unused]) || parameters;
        plan json;
        locked oid[];
        words text;
    BEGIN
        SET LOCAL transaction_read_only = on;
        IF EXISTS (SELECT FROM pg_catalog.pg_prepared_statements WHERE name = 'aftercommit_explained') THEN
            EXECUTE 'DEALLOCATE aftercommit_explained';
        END IF;
        EXECUTE pg_catalog.format('PREPARE aftercommit_explained (%s) AS %s', pg_catalog.array_to_string(types, ', '), statement);
        BEGIN
            EXECUTE pg_catalog.format('EXPLAIN (VERBOSE, COSTS OFF, FORMAT JSON) EXECUTE aftercommit_explained (%s)',
                pg_catalog.repeat('NULL, ', pg_catalog.cardinality(types) - 1) || 'NULL') INTO plan;
        EXCEPTION WHEN OTHERS OR query_canceled THEN
            EXECUTE 'DEALLOCATE aftercommit_explained';
            RAISE;
        END;
        EXECUTE 'DEALLOCATE aftercommit_explained';
        -- A plan shows neither views nor the tables that it found no need to scan. Locks do.
        locked := ARRAY(
            SELECT DISTINCT c.oid FROM pg_catalog.pg_locks l JOIN pg_catalog.pg_class c ON c.oid = l.relation
            WHERE l.pid = pg_catalog.pg_backend_pid() AND c.oid >= 16384 AND c.relkind NOT IN ('i', 'I', 't', 'c')
        );
        SELECT pg_catalog.lower(pg_catalog.concat(statement, plan, pg_catalog.string_agg(pg_catalog.pg_get_viewdef(oid), ' ')) COLLATE "C")
        INTO words FROM pg_catalog.pg_class WHERE oid = ANY (locked) AND relkind = 'v';
        RETURN aftercommit.explanation(plan -> 0 -> 'Plan', locked, words, parameters);
    END $$;

    CREATE OR REPLACE FUNCTION aftercommit.explanation(plan json, relations oid[], words text, parameters regtype[]) RETURNS text
    LANGUAGE sql STABLE SET enable_hashjoin = on SET enable_seqscan = on AS $$
        SELECT pg_catalog.json_build_object(
            'server', aftercommit.server(),
            'session', pg_catalog.json_build_array(aftercommit.session(), parameters::text),
            'plan', plan,
            'parameters', ARRAY(SELECT pg_catalog.format_type(type, -1) FROM pg_catalog.unnest(parameters) type),
            'relations', aftercommit.describe(relations),
            -- The functions that are not immutable, and that the statement may call.
            'functions', ARRAY(
                SELECT pg_catalog.json_build_object('name', p.proname, 'is_built_in', p.oid < 16384, 'is_volatile', p.provolatile = 'v')
                FROM pg_catalog.pg_proc p
                WHERE (p.provolatile <> 'i' OR p.prokind = 'a' AND p.oid >= 16384 AND EXISTS (
                    SELECT FROM pg_catalog.pg_aggregate, pg_catalog.pg_proc part
                    WHERE aggfnoid = p.oid AND part.provolatile <> 'i'
                        AND part.oid IN (aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn)
                ))
                    AND (pg_catalog.strpos(words COLLATE "C", pg_catalog.lower(p.proname::text)) > 0 OR p.proname !~ '^[[:alnum:]_]+$')
            ),
            -- The application's operators, and the results of its casts, that call such functions.
            'operators', ARRAY(
                SELECT oprname FROM pg_catalog.pg_operator o JOIN pg_catalog.pg_proc p ON p.oid = o.oprcode
                WHERE o.oid >= 16384 AND p.provolatile <> 'i'
            ),
            'cast_types', ARRAY(
                SELECT name FROM pg_catalog.pg_cast k JOIN pg_catalog.pg_proc p ON p.oid = k.castfunc
                    JOIN pg_catalog.pg_type t ON t.oid = k.casttarget,
                    LATERAL (VALUES (t.typname::text), (pg_catalog.split_part(t.oid::regtype::text, ' ', 1))) names(name)
                WHERE k.oid >= 16384 AND p.provolatile <> 'i'
            ),
            -- Words by which a statement can make unequal bytes compare as equal.
            'collating_words', ARRAY(
                SELECT 'collate' FROM pg_catalog.pg_collation WHERE NOT collisdeterministic
                UNION SELECT typname FROM pg_catalog.pg_type JOIN pg_catalog.pg_collation l ON l.oid = typcollation
                WHERE NOT collisdeterministic
            )
        )::text
    $$;
