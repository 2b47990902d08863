    -- Tracking tables.

    -- A table, and all that partitioning or inheritance joins it to.
    CREATE OR REPLACE FUNCTION aftercommit.family(relation oid) RETURNS oid[]
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
        WITH RECURSIVE member(id) AS (
            SELECT relation
            UNION
            SELECT next.id FROM member, LATERAL (
                SELECT inhrelid FROM pg_inherits WHERE inhparent = member.id
                UNION ALL SELECT inhparent FROM pg_inherits WHERE inhrelid = member.id
            ) next(id)
        )
        SELECT array_agg(id) FROM member
    $$;

    -- The function that logs every write to a table's family, or NULL if a write could pass it by.
    CREATE OR REPLACE FUNCTION aftercommit.logger(relation oid) RETURNS oid
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
        WITH needed AS (
            SELECT c.oid, name
            FROM unnest(aftercommit.family(relation)) member JOIN pg_class c ON c.oid = member,
                unnest(ARRAY['aftercommit_row', 'aftercommit_truncate']::name[]) name
            WHERE name <> 'aftercommit_row' OR c.relkind <> 'p'
        )
        SELECT min(t.tgfoid) FROM needed LEFT JOIN pg_trigger t
            ON t.tgrelid = needed.oid AND t.tgname = name AND t.tgenabled = 'A'
        HAVING count(t.oid) = count(*) AND count(DISTINCT t.tgfoid) = 1
    $$;

    -- The type under any domains.
    CREATE OR REPLACE FUNCTION aftercommit.base_type(type oid) RETURNS oid
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
        WITH RECURSIVE chain(id, base) AS (
            SELECT oid, typbasetype FROM pg_type WHERE oid = type
            UNION ALL SELECT t.oid, t.typbasetype FROM chain JOIN pg_type t ON t.oid = chain.base
        )
        SELECT id FROM chain WHERE base = 0
    $$;

    CREATE OR REPLACE FUNCTION aftercommit.type_name(id oid) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS 'SELECT id::regtype::text';

    CREATE OR REPLACE FUNCTION aftercommit.collation_name(id oid) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
        SELECT format('%s.%I', collnamespace::regnamespace, collname) FROM pg_collation WHERE oid = id
    $$;

    CREATE OR REPLACE FUNCTION aftercommit.is_hashable(type oid) RETURNS boolean
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
    DECLARE
        base oid := aftercommit.base_type(type);
    BEGIN
        IF NOT EXISTS (SELECT FROM pg_type WHERE oid = base AND typtype IN ('b', 'e') AND typcategory <> 'A') THEN
            RETURN false;
        END IF;
        EXECUTE format('SELECT hash_array_extended(ARRAY[NULL::%s], 0)', base::regtype);
        RETURN true;
    EXCEPTION WHEN undefined_function OR undefined_object THEN
        RETURN false;
    END $$;

    -- What a trigger for a table's family would log today: the family's number, the columns that all
    -- members have, and those of them whose values are hashed, each with its collation.
    CREATE OR REPLACE FUNCTION aftercommit.layout(relation oid) RETURNS jsonb
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
        WITH members AS MATERIALIZED (SELECT unnest(aftercommit.family(relation)) AS id),
        shared AS (
            SELECT a.attname::text AS name, min(a.atttypid) AS type, min(a.attcollation) AS collated, bool_or(
                EXISTS (SELECT FROM pg_index WHERE indrelid = a.attrelid AND indkey[0] = a.attnum)
                OR EXISTS (SELECT FROM pg_constraint WHERE conrelid = a.attrelid AND contype = 'f' AND a.attnum = ANY (conkey))
            ) AS is_key
            FROM pg_attribute a
            WHERE a.attrelid = ANY (ARRAY(TABLE members)) AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated <> 'v'
            GROUP BY a.attname HAVING count(*) = (SELECT count(*) FROM members)
        ), layout(parts) AS (
            SELECT jsonb_build_object(
                'columns', coalesce(jsonb_agg(name ORDER BY name), '[]'),
                'types', jsonb_agg(aftercommit.type_name(type) ORDER BY name),
                'followed', coalesce(jsonb_object_agg(name, aftercommit.collation_name(collated))
                    FILTER (WHERE CASE WHEN is_key THEN aftercommit.is_hashable(type) END), '{}'))
            FROM shared
        )
        -- The number is of names and not of oids, which a dump does not keep.
        SELECT parts || jsonb_build_object('table', hashtextextended(concat(root, parts), 1) & ((1::bigint << 62) - 1))
        FROM layout, (
            SELECT min(id::regclass::text) FROM members WHERE NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = id)
        ) tree(root)
    $$;

    -- Counts a transaction's rows as dots in a setting, and returns false once there are 1,001.
    -- It has the writer's rights.
    CREATE OR REPLACE FUNCTION aftercommit.count_row(counter text) RETURNS boolean
    LANGUAGE plpgsql AS $$
    BEGIN
        IF pg_catalog.has_function_privilege('pg_catalog.set_config'::pg_catalog.regproc::pg_catalog.oid, 'EXECUTE') THEN
            RETURN CASE WHEN pg_catalog.int4gt(pg_catalog.octet_length(pg_catalog.current_setting(counter, true)), 1000) THEN false
                ELSE pg_catalog.set_config(counter, pg_catalog.concat(pg_catalog.current_setting(counter, true), '.'), true) IS NOT NULL
            END;
        END IF;
        RETURN true;
    END $$;
    GRANT EXECUTE ON FUNCTION aftercommit.count_row TO PUBLIC;

    -- For a write whose rows are not logged: whether the whole table need not be either.
    CREATE OR REPLACE FUNCTION aftercommit.may_skip(counter text, counted integer) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
    BEGIN
        -- One more dot says that the transaction has logged the whole table already.
        IF counted > 1001 THEN
            RETURN true;
        END IF;
        -- With no instance to prune the log, only the fact that a write was left out is kept.
        -- The lock shows an instance that starts whether such a write has yet to commit.
        IF date_part('epoch', clock_timestamp()) > coalesce(pg_sequence_last_value('aftercommit.followed_until'), 0) THEN
            IF pg_try_advisory_xact_lock_shared(1634104434, 1) THEN
                PERFORM setval('aftercommit.last_skipped', (date_part('epoch', clock_timestamp()) * 1e6)::bigint);
                RETURN true;
            END IF;
        END IF;
        IF counted = 1001 THEN
            PERFORM set_config(counter, repeat('.', 1002), true);
        END IF;
        RETURN false;
    END $$;

    -- A test of whether an update has changed a column's bytes. For the common types, equality says
    -- that at less cost. An instance does not rely on the test once the column has another type.
    CREATE OR REPLACE FUNCTION aftercommit.change_test(quoted text, type text) RETURNS text
    LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
        SELECT CASE WHEN type IN ('smallint', 'integer', 'bigint', 'boolean', 'uuid', 'date', 'text', 'character varying',
            'timestamp with time zone', 'timestamp without time zone')
        THEN format('coalesce(OLD.%1$s%2$s OPERATOR(pg_catalog.<>) NEW.%1$s, OLD.%1$s IS NOT NULL OR NEW.%1$s IS NOT NULL)',
            quoted, CASE WHEN type IN ('text', 'character varying') THEN ' COLLATE pg_catalog."C"' END)
        ELSE format('pg_catalog.record_image_ne(ROW(OLD.%1$s), ROW(NEW.%1$s))', quoted) END
    $$;

    -- The body of a table's trigger function. PL/pgSQL prepares each expression anew in every
    -- transaction, so the usual write runs few of them. Collations are spelled out, because a
    -- session would go on using a column's old one.
    --
    -- It runs with the installer's rights and the writer's search path, since setting one would slow
    -- every write. So every function, type and operator in it must be named with its schema.
    CREATE OR REPLACE FUNCTION aftercommit.logger_body(id bigint, layout jsonb) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
        SELECT format($body$
DECLARE
    changed bigint[];
    counted integer := pg_catalog.octet_length(pg_catalog.current_setting('aftercommit.rows_%1$s', true));
BEGIN
    -- This block writes no row, and so takes no subtransaction id.
    BEGIN
        -- Without a count, it may have been reset after rows were left out.
        IF pg_catalog.int4ge(counted, 1) AND pg_catalog.int4le(counted, 1000)
            AND pg_catalog.timestamptz_le(pg_catalog.clock_timestamp(),
                pg_catalog.to_timestamp(pg_catalog.pg_sequence_last_value('aftercommit.followed_until')))
        THEN
            IF pg_catalog.texteq(TG_OP, 'UPDATE') THEN
                changed := pg_catalog.array_remove(ARRAY[%3$s::bigint%4$s%5$s%6$s], NULL);
            ELSIF pg_catalog.texteq(TG_OP, 'INSERT') THEN
                changed := ARRAY[%2$s::bigint%6$s];
            ELSIF pg_catalog.texteq(TG_OP, 'DELETE') THEN
                changed := ARRAY[%2$s::bigint%5$s];
            END IF;
        ELSIF aftercommit.may_skip('aftercommit.rows_%1$s', counted) THEN
            RETURN NULL;
        END IF;
        -- This constant costs no lookup, and raises once the log is gone. It comes last, since a
        -- session learns of that when it takes a lock.
        IF 'aftercommit.log'::pg_catalog.regclass IS NULL THEN
            RETURN NULL;
        END IF;
    EXCEPTION WHEN OTHERS THEN
        -- A column was renamed, dropped or given another type, unless the log itself is gone.
        IF pg_catalog.to_regclass('aftercommit.log') IS NULL THEN
            RETURN NULL;
        END IF;
    END;
    INSERT INTO aftercommit.log (relation, names) VALUES (%1$s, coalesce(changed, ARRAY[%1$s::bigint]));
    -- The result is ignored, and a variable costs less than NULL.
    RETURN NEW;
END$body$,
            id, id + 1, id + 2,
            string_agg(format(', CASE WHEN %s THEN %s END', aftercommit.change_test(quoted, type), seed), '' ORDER BY i),
            string_agg(', pg_catalog.hash_array_extended(ARRAY[OLD.' || hashed, '' ORDER BY i),
            string_agg(', pg_catalog.hash_array_extended(ARRAY[NEW.' || hashed, '' ORDER BY i))
        FROM jsonb_array_elements_text(layout -> 'columns') WITH ORDINALITY c(name, i),
            -- quote_ident does not know the keywords of PL/pgSQL.
            LATERAL (SELECT '"' || replace(name, '"', '""') || '"' AS quoted, id + 2 + i AS seed,
                layout -> 'types' ->> (i::integer - 1) AS type) q,
            LATERAL (SELECT CASE WHEN layout -> 'followed' ? name
                THEN concat(quoted, ' COLLATE ' || (layout -> 'followed' ->> name), '], ', seed, ')') END AS hashed) h
    $$;

    CREATE OR REPLACE FUNCTION aftercommit.drop_unused_loggers() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
    DECLARE
        unused regprocedure;
    BEGIN
        FOR unused IN
            SELECT p.oid FROM pg_proc p
            WHERE pronamespace = 'aftercommit'::regnamespace AND prorettype = 'trigger'::regtype
                AND pg_has_role(proowner, 'USAGE') AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgfoid = p.oid)
        LOOP
            EXECUTE format('DROP FUNCTION %s', unused);
        END LOOP;
    END $$;

    -- Puts triggers on a table and its family. Returns false if they were up to date.
    --
    -- They are row triggers. Transition tables would fail the writes to a foreign child, which any
    -- table can get later, and show neither logical replication nor the rows that MERGE moves.
    CREATE OR REPLACE FUNCTION aftercommit.track(relation regclass) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
    DECLARE
        members oid[] := aftercommit.family(relation);
        layout jsonb := aftercommit.layout(relation);
        id bigint := layout -> 'table';
        logger text := format('aftercommit.%I()', 'log_' || id);
        body text := aftercommit.logger_body(id, layout);
        installer regrole := (SELECT relowner FROM pg_class WHERE oid = 'aftercommit.log'::regclass);
        member record;
        was_tracked boolean := EXISTS (SELECT FROM pg_trigger WHERE tgrelid = ANY (members) AND tgname = 'aftercommit_truncate');
    BEGIN
        IF EXISTS (
            SELECT FROM pg_class WHERE oid = ANY (members)
                AND (relkind NOT IN ('r', 'p') OR relpersistence = 't' OR relnamespace = 'aftercommit'::regnamespace)
        ) THEN
            RAISE '% cannot be tracked: it and its partitions must be ordinary tables of the application', relation;
        END IF;
        -- The triggers run with the installer's rights.
        IF NOT pg_has_role(installer::oid, 'USAGE') THEN
            RAISE '% cannot be tracked by this role: use the one that installed the schema aftercommit, or a member of it', relation;
        END IF;
        IF EXISTS (
            SELECT FROM pg_proc WHERE oid = to_regprocedure(logger) AND oid = aftercommit.logger(relation)
                AND prosrc = body AND obj_description(oid, 'pg_proc') IS NOT NULL
        ) THEN
            RETURN false;
        END IF;

        EXECUTE format('CREATE OR REPLACE FUNCTION %s RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS %L', logger, body);
        EXECUTE format('ALTER FUNCTION %s OWNER TO %s', logger, installer);
        EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', logger);
        EXECUTE format('COMMENT ON FUNCTION %s IS %L', logger, layout);
        FOR member IN SELECT oid::regclass AS name, relkind FROM pg_class WHERE oid = ANY (members) ORDER BY oid LOOP
            EXECUTE format('CREATE OR REPLACE TRIGGER aftercommit_truncate AFTER TRUNCATE ON %s EXECUTE FUNCTION %s', member.name, logger);
            EXECUTE format('ALTER TABLE ONLY %s ENABLE ALWAYS TRIGGER aftercommit_truncate', member.name);
            CONTINUE WHEN member.relkind = 'p';
            -- The condition is tested as each row is written, so a transaction queues 1,001 at most.
            EXECUTE format('CREATE OR REPLACE TRIGGER aftercommit_row AFTER INSERT OR UPDATE OR DELETE ON %s FOR EACH ROW '
                'WHEN (aftercommit.count_row(%L)) EXECUTE FUNCTION %s', member.name, 'aftercommit.rows_' || id, logger);
            EXECUTE format('ALTER TABLE ONLY %s ENABLE ALWAYS TRIGGER aftercommit_row', member.name);
        END LOOP;
        IF was_tracked THEN
            PERFORM aftercommit.drop_unused_loggers();
        END IF;
        RETURN true;
    END $$;

    -- The tables of the search path that could be tracked, one for each tree of partitions.
    CREATE OR REPLACE FUNCTION aftercommit.trackable() RETURNS SETOF regclass
    LANGUAGE sql STABLE AS $$
        SELECT c.oid::regclass FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
        WHERE n.nspname = ANY (pg_catalog.current_schemas(false)) AND n.nspname NOT IN ('aftercommit', 'pg_catalog')
            AND c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND NOT c.relispartition
            AND NOT EXISTS (
                SELECT FROM pg_catalog.pg_depend
                WHERE classid = 'pg_catalog.pg_class'::regclass AND objid = c.oid AND deptype = 'e'
            )
            AND NOT EXISTS (
                SELECT FROM pg_catalog.pg_class m WHERE m.oid = ANY (aftercommit.family(c.oid))
                    AND (m.relkind = 'f' OR m.relpersistence = 't')
            )
        ORDER BY c.oid
    $$;

    -- Tracks those of them that the caller owns. Returns how many needed it.
    CREATE OR REPLACE FUNCTION aftercommit.track_all() RETURNS integer
    LANGUAGE plpgsql AS $$
    DECLARE
        relation regclass;
        changed integer := 0;
    BEGIN
        FOR relation IN SELECT aftercommit.trackable() LOOP
            IF pg_catalog.pg_has_role((SELECT relowner FROM pg_catalog.pg_class WHERE oid = relation), 'USAGE') THEN
                changed := changed + aftercommit.track(relation)::integer;
            END IF;
        END LOOP;
        PERFORM aftercommit.drop_unused_loggers();
        RETURN changed;
    END $$;

    CREATE OR REPLACE FUNCTION aftercommit.untrack(relation regclass) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
    DECLARE
        ours record;
    BEGIN
        FOR ours IN
            SELECT tgname, tgrelid::regclass AS member FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
            WHERE tgrelid = ANY (aftercommit.family(relation)) AND pronamespace = 'aftercommit'::regnamespace
        LOOP
            EXECUTE format('DROP TRIGGER %I ON %s', ours.tgname, ours.member);
        END LOOP;
        PERFORM aftercommit.drop_unused_loggers();
    END $$;

    -- For each table of the search path: 'tracked', 'untracked', or 'outdated' if its name, columns
    -- or indexes have changed since. `missing` has the columns that tracking it again would follow.
    CREATE OR REPLACE FUNCTION aftercommit.status() RETURNS TABLE (relation regclass, state text, followed text[], missing text[])
    LANGUAGE sql STABLE AS $$
        SELECT t, CASE WHEN installed IS NULL THEN 'untracked' WHEN installed = wanted THEN 'tracked' ELSE 'outdated' END,
            ARRAY(SELECT pg_catalog.jsonb_object_keys(installed -> 'followed')),
            ARRAY(SELECT key FROM pg_catalog.jsonb_each(wanted -> 'followed') WHERE value IS DISTINCT FROM installed -> 'followed' -> key)
        FROM aftercommit.trackable() t, aftercommit.layout(t) wanted,
            CAST(pg_catalog.obj_description(aftercommit.logger(t), 'pg_proc') AS jsonb) installed
    $$;

