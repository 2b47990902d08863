//! What cannot be followed is not stored.

use aftercommit::CacheManager;
use aftercommit::tracking::{INSTALL_SQL, TrackedPool};
use aftercommit_tests::{Logs, Postgres, eventually, unique};

use crate::support::{
    App, BLOG, as_role, connect, database, empty_database, execute, query, scalar,
};

#[tokio::test]
async fn relations_whose_writes_are_not_logged() {
    let app = App::new(BLOG).await;
    let admin = connect(&as_role(&app.url, "postgres")).await;
    execute(
        &admin,
        "CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw; \
         CREATE FOREIGN TABLE outside (line text) SERVER files OPTIONS (filename 'PG_VERSION'); \
         GRANT SELECT ON outside TO PUBLIC",
    )
    .await;
    app.write(
        "CREATE TABLE later (id int); CREATE MATERIALIZED VIEW frozen AS TABLE users; CREATE SEQUENCE numbers; \
         ALTER TABLE comments ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; \
         ALTER TABLE articles DISABLE TRIGGER aftercommit_row",
    )
    .await;
    for (sql, reason) in [
        ("TABLE later", "later or one of its partitions lacks the triggers"),
        ("TABLE articles", "lacks the triggers"),
        ("TABLE frozen", "a materialized view"),
        ("TABLE outside", "a foreign table"),
        ("TABLE comments", "row security"),
        ("SELECT last_value FROM numbers", "not a table"),
        ("SELECT count(*) FROM pg_class", "not a lasting table"),
    ] {
        app.refuses(&query(sql), reason).await;
    }
}

#[tokio::test]
async fn the_clock_chance_the_session_and_functions() {
    let app = App::new(&format!(
        "{BLOG}; CREATE FUNCTION total(int, int) RETURNS bigint LANGUAGE sql STABLE AS 'SELECT count(*) FROM users'; \
         CREATE OPERATOR ### (function = total, leftarg = int, rightarg = int); \
         CREATE FUNCTION twice(int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN $1 * 2; END'"
    ))
    .await;
    for (sql, reason) in [
        ("SELECT now()", "`now()`"),
        ("SELECT id FROM users WHERE CURRENT_TIMESTAMP > '2000-01-01'", "`current_timestamp`"),
        ("SELECT 'today'::date", "`'today'`"),
        ("SELECT id FROM users ORDER BY random()", "`random()`"),
        ("SELECT id FROM users TABLESAMPLE BERNOULLI (50)", "Sample Scan"),
        ("SELECT current_setting('work_mem')", "`current_setting()`"),
        ("SELECT current_user", "`current_user`"),
        ("SELECT public.TOTAL(1, 1)", "`total()` may read tables"),
        ("SELECT 1 ### 1", "`###` may read tables"),
        ("SELECT id FROM users FOR UPDATE", "locks rows"),
        ("WITH w AS (UPDATE users SET bio = '' RETURNING id) TABLE w", "writes"),
    ] {
        app.refuses(&query(sql), reason).await;
    }
    app.fill(&query("SELECT twice(id), json_build_object('a', concat(name, 'now')) FROM users"))
        .await;
}

#[tokio::test]
async fn there_is_one_warning_and_it_shows_no_text_of_the_statement() {
    let logs = Logs::capture();
    let name = unique("clock");
    let app =
        App::new(&format!("CREATE FUNCTION {name}() RETURNS int LANGUAGE sql AS 'SELECT 1'")).await;
    app.refuses(&query(&format!("SELECT {name}(), 'hunter2'")), &name).await;
    assert_eq!(logs.containing(&name).len(), 1);
    assert!(logs.containing("hunter2").is_empty());
}

#[tokio::test]
async fn several_statements_in_one_text_run_once() {
    let app = App::new(BLOG).await;
    let sql = "SELECT 1; UPDATE articles SET views = views + 1 WHERE id = 1";
    let load = async || sqlx::raw_sql(sql).execute(&app.db).await.map(|_| Vec::new());
    app.cache.get_or_load("key", load).await.unwrap();
    assert_eq!(scalar(&app.plain, "SELECT views FROM articles WHERE id = 1").await, "1");
    assert_eq!(app.cache.get("key").await, None);
}

#[tokio::test]
async fn a_connection_with_another_search_path_does_not_use_the_plan() {
    let schema = "CREATE TABLE t (id int); CREATE SCHEMA other; CREATE TABLE other.t (id int)";
    let mut app = App::new(schema).await;
    let pool =
        sqlx::postgres::PgPoolOptions::new().max_connections(1).connect(&app.url).await.unwrap();
    app.db = TrackedPool::start_with(pool.clone(), &app.manager).await.unwrap();
    let read = |id| query("SELECT id FROM t WHERE id = $1").int(id);
    app.fill(&read(1)).await;
    execute(&pool, "SET search_path = other").await;
    app.refuses(&read(2), "lacks the triggers").await;
}

#[tokio::test]
async fn a_value_ends_with_the_settings_that_it_was_formatted_under() {
    let mut app = App::new("CREATE TABLE t (id int, at timestamptz, span interval); INSERT INTO t VALUES (1, '2020-02-02Z', '1 day')").await;
    app.plain =
        sqlx::postgres::PgPoolOptions::new().max_connections(1).connect(&app.url).await.unwrap();
    app.db = TrackedPool::start_with(app.plain.clone(), &app.manager).await.unwrap();
    let read = |id| query("SELECT to_char(at, 'HH24'), span::text FROM t WHERE id = $1").int(id);
    for (other, setting) in [(2, "TimeZone = 'Asia/Tokyo'"), (3, "IntervalStyle = iso_8601")] {
        app.hits(&read(1)).await;
        app.fill(&read(1)).await;
        execute(&app.plain, &format!("SET {setting}")).await;
        app.refuses_once(&read(other), "differ in").await;
        assert!(!app.hits(&read(1)).await);
    }
}

#[tokio::test]
async fn a_setting_that_the_server_reloads_ends_values_without_a_miss() {
    let server = Postgres::start(&[]);
    let app =
        App::on(&database(&server, "CREATE TABLE t AS SELECT interval '1 day' AS span").await)
            .await;
    let (read, admin) = (query("SELECT span::text FROM t"), connect(&server.url("postgres")).await);
    app.fill(&read).await;
    let resets = app.db.stats().resets;
    execute(&admin, "ALTER SYSTEM SET IntervalStyle = iso_8601").await;
    execute(&admin, "SELECT pg_reload_conf()").await;
    // The second time is for what was loaded on a connection that the reload had yet to reach.
    eventually("all values end twice", async || app.db.stats().resets >= resets + 2).await;
    assert_eq!(app.try_read(&read).await.unwrap().0, ["P1D"]);
}

#[tokio::test]
async fn starting_says_what_to_do() {
    let server = Postgres::start(&[]);
    let manager = CacheManager::builder().build().await.unwrap();
    let failure = async |url: &str| {
        TrackedPool::start_with(connect(url).await, &manager).await.unwrap_err().to_string()
    };
    assert!(failure(&empty_database(&server).await).await.contains("INSTALL_SQL"));

    let url = database(&server, BLOG).await;
    let admin = connect(&as_role(&url, "postgres")).await;
    execute(&admin, "CREATE ROLE stranger LOGIN; GRANT SELECT ON users TO stranger").await;
    assert!(failure(&as_role(&url, "stranger")).await.contains("GRANT USAGE"));
    execute(&admin, "GRANT USAGE ON SCHEMA aftercommit TO stranger").await;
    App::on(&as_role(&url, "stranger")).await.fill(&query("TABLE users")).await;

    let replica = server.replica(&[]);
    let on_replica = url.replace(&server.port().to_string(), &replica.port().to_string());
    assert!(failure(&on_replica).await.contains("is a replica"));

    execute(
        &admin,
        "CREATE OR REPLACE FUNCTION aftercommit.version() RETURNS int LANGUAGE sql AS 'SELECT 2'",
    )
    .await;
    assert!(failure(&url).await.contains("has version 2"));
    let downgrade = sqlx::raw_sql(INSTALL_SQL).execute(&admin).await.unwrap_err();
    assert!(downgrade.to_string().contains("later version"));
}
