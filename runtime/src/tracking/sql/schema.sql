-- The schema `aftercommit`, version 1, for PostgreSQL 14 and later. It can be run again.
--
-- Triggers append to a log the names of what each write changed, and instances follow the log.
-- A name is a number. For a tracked table with the number T:
--   T            everything in it
--   T + 1        a row was inserted or deleted
--   T + 2        a row was updated
--   T + 2 + i    an update changed its i-th column
--   hash_array_extended(ARRAY[v], T + 2 + i)    a row whose i-th column was or is v has changed

DO $install$
BEGIN
    -- Instances that start together may each run this.
    PERFORM pg_advisory_xact_lock(1634104434, 0);
    IF to_regprocedure('aftercommit.version()') IS NOT NULL THEN
        IF aftercommit.version() > 1 THEN
            RAISE 'the schema aftercommit is of a later version than this script';
        END IF;
    END IF;
    IF to_regnamespace('aftercommit') IS NULL THEN
        CREATE SCHEMA aftercommit;
    END IF;

    -- Unlogged tables are empty after a crash and on a promoted replica, which are the times when
    -- commits can be lost. Instances then find no history, and end all tracked values.
    IF to_regclass('aftercommit.log') IS NULL THEN
        CREATE UNLOGGED TABLE aftercommit.log (
            xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
            relation bigint NOT NULL,
            names bigint[] NOT NULL
        ) WITH (vacuum_truncate = off);
        CREATE INDEX ON aftercommit.log (xid);
    END IF;
    IF to_regclass('aftercommit.history') IS NULL THEN
        CREATE UNLOGGED TABLE aftercommit.history (
            id uuid NOT NULL,
            server text NOT NULL,
            -- What this snapshot shows has been deleted from the log.
            pruned pg_snapshot NOT NULL
        );
    END IF;
    IF to_regclass('aftercommit.marks') IS NULL THEN
        CREATE UNLOGGED TABLE aftercommit.marks (made timestamptz NOT NULL, seen pg_snapshot NOT NULL);
    END IF;
    -- These two hold times. They are sequences because those are the same to every isolation
    -- level, and cause no conflicts. Nothing calls nextval, which would change lastval().
    IF to_regclass('aftercommit.followed_until') IS NULL THEN
        CREATE SEQUENCE aftercommit.followed_until;
    END IF;
    IF to_regclass('aftercommit.last_skipped') IS NULL THEN
        CREATE SEQUENCE aftercommit.last_skipped;
    END IF;

    CREATE OR REPLACE FUNCTION aftercommit.version() RETURNS integer
    LANGUAGE sql IMMUTABLE AS 'SELECT 1';

    -- Differs after a restart, on another server, in a copy of the database, and once the log has
    -- been truncated.
    CREATE OR REPLACE FUNCTION aftercommit.server() RETURNS text
    LANGUAGE sql STABLE AS $$
        SELECT pg_catalog.concat_ws(' ', pg_catalog.date_part('epoch', pg_catalog.pg_postmaster_start_time())::numeric(20, 3),
            pg_catalog.pg_relation_filepath('aftercommit.log'))
    $$;

    -- The settings by which values are read, formatted and converted.
    CREATE OR REPLACE FUNCTION aftercommit.settings() RETURNS text
    LANGUAGE sql STABLE AS $$
        SELECT pg_catalog.concat_ws(' ',
            pg_catalog.current_setting('TimeZone'), pg_catalog.current_setting('timezone_abbreviations'),
            pg_catalog.current_setting('DateStyle'), pg_catalog.current_setting('IntervalStyle'),
            pg_catalog.current_setting('lc_monetary'), pg_catalog.current_setting('lc_numeric'),
            pg_catalog.current_setting('lc_time'), pg_catalog.current_setting('default_text_search_config'),
            pg_catalog.current_setting('extra_float_digits'), pg_catalog.current_setting('bytea_output'),
            pg_catalog.current_setting('xmlbinary'), pg_catalog.current_setting('xmloption'),
            pg_catalog.current_setting('array_nulls'), pg_catalog.current_setting('transform_null_equals'),
            pg_catalog.current_setting('standard_conforming_strings'))
    $$;

    -- What the meaning of a statement depends on, besides its text, its arguments and the schema.
    CREATE OR REPLACE FUNCTION aftercommit.session() RETURNS text
    LANGUAGE sql STABLE AS $$
        SELECT pg_catalog.concat_ws(' ', current_user, pg_catalog.current_schemas(false), aftercommit.settings())
    $$;

