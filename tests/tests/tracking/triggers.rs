//! The schema and its triggers, as the application's writers meet them.

use aftercommit::tracking::{INSTALL_SQL, TrackedPool};
use aftercommit_tests::{Postgres, eventually, unique};
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;

use crate::support::{
    App, BLOG, IGNORING_CASE, as_role, connect, database, execute, query, scalar,
};

/// Instances of different releases follow one log, so these change only with the version.
#[tokio::test]
async fn version_1_logs_these_names() {
    let app = App::new("CREATE TABLE t (id int PRIMARY KEY, secret text)").await;
    assert_eq!(scalar(&app.plain, "aftercommit.version()").await, "1");
    let layout =
        scalar(&app.plain, "obj_description(aftercommit.logger('t'::regclass), 'pg_proc')").await;
    for write in [
        "INSERT INTO t VALUES (1, 'a')",
        "UPDATE t SET secret = 'b'",
        "DELETE FROM t WHERE false",
        "TRUNCATE t",
    ] {
        app.write(write).await;
    }
    let names = "SELECT string_agg(ARRAY(SELECT unnest(names) ORDER BY 1)::text, ' ' ORDER BY xid) FROM aftercommit.log";
    let names = scalar(&app.plain, names).await;
    assert_eq!(
        layout,
        r#"{"table": 2779260089128831381, "types": ["integer", "text"], "columns": ["id", "secret"], "followed": {"id": null}}"#
    );
    let inserted = "{2779260089128831382,5886715083893551748}";
    let updated =
        "{2779260089128831383,2779260089128831385,5886715083893551748,5886715083893551748}";
    assert_eq!(names, format!("{inserted} {updated} {{2779260089128831381}}"));
}

#[tokio::test]
async fn installing_and_tracking_again_change_nothing() {
    let app = App::new(BLOG).await;
    let all = query("SELECT name FROM users");
    app.survives(&all, "SELECT aftercommit.track_all(); SELECT aftercommit.track('users')").await;
    app.write(INSTALL_SQL).await;
    app.follows(&all, "DELETE FROM users WHERE id = 2").await;
    app.write("SELECT aftercommit.untrack('users'); SELECT").await;
    app.refuses(&all, "lacks the triggers").await;
    let states = "SELECT string_agg(state, ' ' ORDER BY relation) FROM aftercommit.status()";
    app.write("CREATE INDEX ON comments (body)").await;
    assert_eq!(scalar(&app.plain, states).await, "untracked tracked outdated");
}

#[tokio::test]
async fn dropping_the_schema_leaves_no_trace() {
    let app = App::new(BLOG).await;
    app.fill(&query("TABLE users")).await;
    app.write("DROP SCHEMA aftercommit CASCADE").await;
    app.write("DELETE FROM users").await;
    assert!(!app.hits(&query("TABLE users")).await);
    assert_eq!(
        scalar(&app.plain, "SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal").await,
        "0"
    );
    assert_eq!(scalar(&app.plain, "SELECT count(*) FROM pg_proc WHERE oid >= 16384").await, "0");
}

#[tokio::test]
async fn dropping_the_schema_does_not_deadlock_with_an_instance() {
    for call in ["aftercommit.changes(NULL, NULL, false, NULL)", "aftercommit.maintain()"] {
        let db = connect(&database(Postgres::shared(), BLOG).await).await;
        let mut gate = db.begin().await.unwrap();
        execute(&mut *gate, "LOCK aftercommit.history").await;
        let drop_schema = async {
            until_waiting(&db, 1).await;
            execute(&db, "DROP SCHEMA aftercommit CASCADE").await;
        };
        let open_gate = async {
            until_waiting(&db, 2).await;
            gate.commit().await.unwrap();
        };
        tokio::join!(scalar(&db, call), drop_schema, open_gate);
        assert_eq!(scalar(&db, "to_regnamespace('aftercommit') IS NULL").await, "true");
    }
}

#[tokio::test]
async fn untracking_and_then_dropping_the_schema_fails_no_write() {
    let app = App::new(BLOG).await;
    let mut writer = app.plain.begin().await.unwrap();
    // It has the last table, and has yet to ask for the first and for the log.
    execute(&mut *writer, "DELETE FROM comments WHERE false").await;
    let remove = async {
        for table in ["users", "articles", "comments"] {
            app.write(&format!("SELECT aftercommit.untrack('{table}')")).await;
        }
        app.write("DROP SCHEMA aftercommit CASCADE").await;
    };
    let write = async {
        until_waiting(&app.plain, 1).await;
        execute(&mut *writer, "UPDATE users SET bio = 'written' WHERE id = 1").await;
        execute(&mut *writer, "DELETE FROM comments").await;
        writer.commit().await.unwrap();
    };
    tokio::join!(remove, write);
    assert_eq!(scalar(&app.plain, "SELECT bio FROM users WHERE id = 1").await, "written");
}

/// Returns once this many of the database's sessions wait for a lock.
async fn until_waiting(db: &PgPool, sessions: usize) {
    let waiting = "SELECT count(*) FROM pg_stat_activity \
        WHERE datname = current_database() AND wait_event_type = 'Lock'";
    let are_waiting = async || scalar(db, waiting).await == sessions.to_string();
    eventually("the sessions wait", are_waiting).await;
}

#[tokio::test]
async fn writes_go_on_and_are_followed_whatever_is_altered() {
    let app = App::new("CREATE TABLE t (id int PRIMARY KEY, a int UNIQUE, b int, n int); INSERT INTO t VALUES (1, 2, 3, 0)").await;
    for (change, read, write) in [
        ("ALTER TABLE t ADD later int", "SELECT later FROM t", "UPDATE t SET later = 1"),
        (
            "ALTER TABLE t ALTER a TYPE text",
            "SELECT n FROM t WHERE a = '2'",
            "UPDATE t SET n = n + 1",
        ),
        (
            "ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME x TO b",
            "SELECT n FROM t WHERE a = 3",
            "UPDATE t SET n = n + 1",
        ),
        ("ALTER TABLE t ALTER a TYPE json USING '1'", "SELECT a FROM t", "UPDATE t SET a = '2'"),
        ("ALTER TABLE t DROP a", "SELECT n FROM t WHERE id = 1", "UPDATE t SET n = n + 1"),
        (
            "ALTER TABLE t RENAME id TO key",
            "SELECT n FROM t WHERE key = 2",
            "INSERT INTO t VALUES (2)",
        ),
        ("ALTER TABLE t RENAME TO u", "SELECT count(*) FROM u", "DELETE FROM u"),
    ] {
        app.write(change).await;
        app.follows(&query(read), write).await;
    }
    app.write("DROP TABLE aftercommit.log; INSERT INTO u VALUES (1)").await;
    assert!(!app.hits(&query("SELECT count(*) FROM u")).await);
}

#[tokio::test]
async fn a_write_goes_on_when_the_log_is_taken_away_while_it_runs() {
    for change in ["DROP TABLE aftercommit.log", "ALTER SCHEMA aftercommit RENAME TO other"] {
        let app = App::new("CREATE TABLE t (n int); INSERT INTO t VALUES (0)").await;
        let mut writer = app.plain.acquire().await.unwrap();
        let write = "UPDATE t SET n = n + 1 WHERE pg_advisory_xact_lock(7) IS NOT NULL";
        execute(&mut *writer, write).await;

        let mut gate = app.plain.begin().await.unwrap();
        execute(&mut *gate, "SELECT pg_advisory_xact_lock(7)").await;
        let meanwhile = async {
            until_waiting(&app.plain, 1).await;
            execute(&mut *gate, change).await;
            gate.commit().await.unwrap();
        };
        tokio::join!(execute(&mut *writer, write), meanwhile);
        assert_eq!(scalar(&app.plain, "SELECT n FROM t").await, "2");
    }
}

#[tokio::test]
async fn tracking_again_replaces_a_function_with_another_body() {
    let app = App::new("CREATE TABLE t (n int)").await;
    let replace = "DO $$ BEGIN EXECUTE format(
        'CREATE OR REPLACE FUNCTION %s RETURNS trigger LANGUAGE plpgsql AS %L',
        aftercommit.logger('t'::regclass)::regprocedure, 'BEGIN RETURN NULL; END'); END $$";
    app.write(&format!("{replace}; SELECT aftercommit.track_all()")).await;
    app.follows(&query("TABLE t"), "INSERT INTO t VALUES (1)").await;
}

#[tokio::test]
async fn a_writing_role_needs_no_grant_and_gains_no_right() {
    let app = App::new(&format!("{BLOG}; CREATE TABLE numbered (id serial)")).await;
    let role = unique("writer");
    let grant = format!(
        "CREATE ROLE {role} LOGIN; GRANT INSERT ON users, numbered TO {role}; GRANT USAGE ON numbered_id_seq TO {role}"
    );
    execute(&connect(&as_role(&app.url, "postgres")).await, &grant).await;
    let writer = connect(&as_role(&app.url, &role)).await;
    let count = query("SELECT count(*) FROM users");
    app.fill(&count).await;
    execute(&writer, "INSERT INTO users VALUES (3)").await;
    app.write("DELETE FROM comments").await;
    assert!(!app.hits(&count).await);
    assert!(query("TABLE aftercommit.log").run(&writer).await.is_err());

    let mut tx = writer.begin().await.unwrap();
    execute(&mut *tx, "INSERT INTO numbered DEFAULT VALUES").await;
    assert_eq!(query("SELECT lastval()::text").run(&mut *tx).await.unwrap(), ["1"]);
}

/// The triggers have the installer's rights, and set no search path of their own.
#[tokio::test]
async fn a_writers_search_path_puts_none_of_its_code_in_a_trigger() {
    let app = App::new(
        "CREATE TABLE t (id int PRIMARY KEY, s text UNIQUE, n numeric, gone int); CREATE SCHEMA own; CREATE SEQUENCE own.calls",
    )
    .await;
    // Each built-in that the triggers could name gets a namesake, which counts its calls.
    let namesakes = "DO $$ DECLARE it record; BEGIN
        FOR it IN
            SELECT DISTINCT ON (p.oid) p.oid, proname, pg_get_function_identity_arguments(p.oid) AS arguments,
                prorettype::regtype AS result, oprname, oprleft::regtype, oprright::regtype
            FROM pg_proc p LEFT JOIN pg_operator ON oprcode = p.oid AND oprkind = 'b'
            WHERE pronamespace = 'pg_catalog'::regnamespace AND (
                ARRAY[oprleft, oprright]::regtype[] <@ '{int4, int8, float8, text, numeric, timestamptz}'
                OR EXISTS (SELECT FROM pg_proc ours WHERE (ours.proname ~ '^log_' OR ours.proname IN ('count_row', 'may_skip'))
                    AND ours.pronamespace = 'aftercommit'::regnamespace AND strpos(ours.prosrc, p.proname || '(') > 0))
        LOOP
            EXECUTE format('CREATE FUNCTION own.%I(%s) RETURNS %s LANGUAGE plpgsql AS %L', it.proname,
                replace(it.arguments, 'VARIADIC \"any\"', 'text, text'), it.result,
                'BEGIN PERFORM nextval(''own.calls''); RETURN NULL; END');
            CONTINUE WHEN it.oprname IS NULL;
            EXECUTE format('CREATE OPERATOR own.%s (FUNCTION = own.%I, LEFTARG = %s, RIGHTARG = %s)',
                it.oprname, it.proname, it.oprleft, it.oprright);
        END LOOP;
        CREATE DOMAIN own.regclass AS text CHECK (nextval('own.calls') IS NULL);
    END $$";
    execute(&app.plain, namesakes).await;
    let writer = connect(&app.url).await;
    let write = async |sql| {
        execute(&writer, &format!("SET LOCAL search_path = own, pg_catalog, public; {sql}")).await
    };
    let calls =
        async || scalar(&app.plain, "coalesce(pg_sequence_last_value('own.calls'), 0)").await;

    write("INSERT INTO t VALUES (1, 'a', 1); UPDATE t SET s = 'b', n = 2; DELETE FROM t").await;
    let rows = "SELECT count(*) FROM aftercommit.log WHERE cardinality(names) > 1";
    assert_eq!(scalar(&app.plain, rows).await, "3");
    write("INSERT INTO t SELECT pg_catalog.generate_series(1, 1100); TRUNCATE t").await;
    write("ALTER TABLE t DROP gone; INSERT INTO t VALUES (1); UPDATE t SET n = 3").await;
    assert_eq!(calls().await, "0");
    write("SELECT 1 = 1, clock_timestamp()").await;
    assert_eq!(calls().await, "2");
}

#[tokio::test]
async fn a_value_that_is_equal_to_the_old_one_is_a_change_in_a_columns_later_type() {
    let mut app = App::new(&format!(
        "{IGNORING_CASE}; CREATE TABLE t (n int, s text); INSERT INTO t VALUES (1, 'ann')"
    ))
    .await;
    app.write("ALTER TABLE t ALTER n TYPE numeric, ALTER s TYPE text COLLATE ci").await;
    // A session from before would log the whole table.
    app.db = TrackedPool::start_with(connect(&app.url).await, &app.manager).await.unwrap();
    app.follows(&query("SELECT n FROM t"), "UPDATE t SET n = 1.0").await;
    app.follows(&query("SELECT s FROM t"), "UPDATE t SET s = 'Ann'").await;
    app.follows(&query("SELECT s FROM t"), "UPDATE t SET s = NULL").await;
    app.survives(&query("SELECT s FROM t"), "UPDATE t SET n = 2").await;
    app.follows(&query("SELECT s FROM t"), "UPDATE t SET s = ''").await;
}

#[tokio::test]
async fn serializable_writers_do_not_conflict_through_the_log() {
    let schema = "CREATE TABLE a (n int); CREATE TABLE b (n int); \
        DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET default_transaction_isolation = serializable', current_database()); END $$";
    let app = App::new(schema).await;
    let count = query("SELECT (SELECT count(*) FROM a) + (SELECT count(*) FROM b)");
    app.fill(&count).await;
    let (mut one, mut other) = (app.plain.begin().await.unwrap(), app.plain.begin().await.unwrap());
    for _ in 0..2 {
        execute(&mut *one, "INSERT INTO a VALUES (1)").await;
        execute(&mut *other, "INSERT INTO b VALUES (1)").await;
        app.write("DO 'BEGIN END'").await;
    }
    let locks = "SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database \
        WHERE mode = 'SIReadLock' AND datname = current_database() AND relation = 'aftercommit.log'::regclass";
    assert_eq!(scalar(&app.plain, locks).await, "0");
    one.commit().await.unwrap();
    other.commit().await.unwrap();
    app.write("DO 'BEGIN END'").await;
    assert!(!app.hits(&count).await);
}

#[tokio::test]
async fn a_role_that_could_not_write_the_log_makes_no_triggers() {
    let (app, role) = (App::new(BLOG).await, unique("other"));
    execute(&connect(&as_role(&app.url, "postgres")).await, &format!("CREATE ROLE {role} LOGIN"))
        .await;
    app.write(&format!("GRANT ALL ON SCHEMA aftercommit, public TO {role}")).await;
    let other = connect(&as_role(&app.url, &role)).await;
    execute(&other, "CREATE TABLE own (id int)").await;
    let error = sqlx::raw_sql("SELECT aftercommit.track('own')").execute(&other).await.unwrap_err();
    assert!(error.to_string().contains("the one that installed"), "{error}");
    execute(&other, "INSERT INTO own VALUES (1)").await;
}

/// PostgreSQL refuses to write a foreign child if the parent has a trigger with transition tables.
#[tokio::test]
async fn a_foreign_partition_or_child_fails_no_write() {
    let app = App::new(
        "CREATE TABLE parted (id int) PARTITION BY LIST (id); CREATE TABLE near PARTITION OF parted DEFAULT; \
         CREATE TABLE parent (id int); CREATE TABLE far (id int)",
    )
    .await;
    let (port, name) = (Postgres::shared().port(), app.url.rsplit('/').next().unwrap());
    let server = format!(
        "CREATE EXTENSION postgres_fdw; \
         CREATE SERVER same FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{port}', dbname '{name}'); \
         CREATE USER MAPPING FOR {name} SERVER same OPTIONS (user '{name}', password_required 'false'); \
         GRANT USAGE ON FOREIGN SERVER same TO {name}"
    );
    execute(&connect(&as_role(&app.url, "postgres")).await, &server).await;
    for (table, joining) in
        [("parted", "PARTITION OF parted FOR VALUES IN (1)"), ("parent", "() INHERITS (parent)")]
    {
        let all = query(&format!("TABLE {table}"));
        app.fill(&all).await;
        app.write(&format!(
            "CREATE FOREIGN TABLE {table}_far {joining} SERVER same OPTIONS (table_name 'far'); \
             INSERT INTO far VALUES (1)"
        ))
        .await;
        app.write(&format!("INSERT INTO {table} VALUES (1)")).await;
        app.write(&format!("UPDATE {table} SET id = id")).await;
        app.write(&format!("DELETE FROM {table}")).await;
        assert_eq!(scalar(&app.plain, "SELECT count(*) FROM far").await, "0");
        app.refuses(&all, "a foreign table").await;
    }
}

#[tokio::test]
async fn past_a_thousand_rows_a_transaction_logs_its_table_once() {
    let app = App::new("CREATE TABLE t (id int PRIMARY KEY)").await;
    let many = "INSERT INTO t SELECT generate_series(1, 5000)";
    let last = |id| query("SELECT id FROM t WHERE id = $1").int(id);
    app.follows(&last(0), &format!("{many}; DELETE FROM t; INSERT INTO t VALUES (0)")).await;
    assert_eq!(scalar(&app.plain, "SELECT count(*) FROM aftercommit.log").await, "1");

    app.fill(&last(0)).await;
    let undone =
        format!("BEGIN; SAVEPOINT s; {many}; ROLLBACK TO s; INSERT INTO t VALUES (7); COMMIT");
    app.follows(&last(7), &undone).await;
    assert!(app.hits(&last(0)).await);
}

#[tokio::test]
async fn a_role_that_may_not_call_set_config_still_writes() {
    let app = App::new(BLOG).await;
    let admin = connect(&as_role(&app.url, "postgres")).await;
    execute(&admin, "REVOKE ALL ON FUNCTION set_config FROM PUBLIC").await;
    app.follows(&query("SELECT bio FROM users WHERE id = 1"), "UPDATE users SET bio = '.'").await;
}

#[tokio::test]
async fn a_reset_of_the_settings_in_a_large_write_hides_no_row() {
    let app = App::new(
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT generate_series(1, 3000), 0;
         CREATE FUNCTION reset() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RESET ALL; RETURN NULL; END';
         CREATE TRIGGER a AFTER UPDATE ON t FOR EACH ROW EXECUTE FUNCTION reset()",
    )
    .await;
    app.follows(&query("SELECT n FROM t WHERE id = 3000"), "UPDATE t SET n = 1").await;
}

#[tokio::test]
async fn writes_go_on_when_the_role_that_tracked_a_table_loses_its_rights() {
    let app = App::new(BLOG).await;
    let admin = connect(&as_role(&app.url, "postgres")).await;
    let sql = "DO $$ DECLARE installer regrole := (SELECT relowner FROM pg_class WHERE relname = 'users'); BEGIN
        EXECUTE format('CREATE ROLE former_member IN ROLE %s', installer);
        SET LOCAL ROLE former_member;
        PERFORM aftercommit.untrack('users'), aftercommit.track('users');
        RESET ROLE;
        EXECUTE format('REVOKE %s FROM former_member', installer);
    END $$";
    execute(&admin, sql).await;
    app.write("UPDATE users SET bio = '.'").await;
}

/// A session compiles a trigger's function once, and `ALTER TABLE` does not make it do so again.
#[tokio::test]
async fn a_session_from_before_a_change_of_collation_or_type_is_followed() {
    let mut app =
        App::new(&format!("{IGNORING_CASE}; CREATE TABLE t (s text UNIQUE, n int UNIQUE)")).await;
    let one_session = PgPoolOptions::new().max_connections(1).connect(&app.url).await.unwrap();
    app.db = TrackedPool::start_with(one_session, &app.manager).await.unwrap();
    let named = |name| query("SELECT s FROM t WHERE s = $1").text(name);
    app.follows(&named("ann"), "INSERT INTO t VALUES ('ann')").await;
    app.write("ALTER TABLE t ALTER s TYPE text COLLATE ci").await;
    app.follows(&named("bob"), "INSERT INTO t VALUES ('BOB')").await;
    for change in ["", "ALTER TABLE t ALTER n TYPE bigint"] {
        app.write(&format!("{change}; SELECT aftercommit.track_all()")).await;
        app.survives(&named("eve"), "INSERT INTO t VALUES ('ida')").await;
        app.follows(&named("eve"), "INSERT INTO t VALUES ('EVE')").await;
        app.write("DELETE FROM t").await;
    }
}
