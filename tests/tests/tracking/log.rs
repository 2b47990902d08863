//! Writes made elsewhere, and an instance that cannot follow the log.

use std::time::Duration;

use aftercommit::CacheManager;
use aftercommit::tracking::TrackedPool;
use aftercommit_tests::{Links, Postgres, Proxy, eventually};

use crate::support::{App, BLOG, Query, as_role, connect, database, execute, query, scalar};

const RENAME: &str = "UPDATE users SET name = 'Ann' WHERE id = 1";

fn name(id: i32) -> Query {
    query("SELECT name FROM users WHERE id = $1").int(id)
}

async fn manager() -> CacheManager {
    CacheManager::builder().build().await.unwrap()
}

async fn strict(url: &str) -> App {
    App::with(url, manager().await, |cache| cache.strict()).await
}

async fn shows(app: &App, read: &Query, expected: &str) {
    let is_there = async || app.try_read(read).await.is_ok_and(|(rows, _)| rows == [expected]);
    eventually(expected, is_there).await;
}

fn cut_off(proxy: &Proxy) {
    proxy.refuse(Links::All);
    proxy.cut(Links::All);
}

#[tokio::test]
async fn a_strict_cache_sees_an_outside_write_at_once_and_others_soon() {
    let relaxed = App::new(BLOG).await;
    let strict = strict(&relaxed.url).await;
    relaxed.fill(&name(3)).await;
    strict.fill(&name(3)).await;
    let mut connection = relaxed.plain.acquire().await.unwrap();
    let mut copy = connection.copy_in_raw("COPY users (id, name) FROM STDIN").await.unwrap();
    copy.send(&b"3\teve\n"[..]).await.unwrap();
    copy.finish().await.unwrap();
    assert!(!strict.hits(&name(3)).await);
    shows(&relaxed, &name(3), "eve").await;
    assert!(relaxed.db.stats().evictions > 0 && relaxed.db.stats().log_bytes > 0);
}

#[tokio::test]
async fn a_long_transaction_is_not_skipped_and_holds_nobody_up() {
    let app = strict(&database(Postgres::shared(), BLOG).await).await;
    let mut long = app.plain.begin().await.unwrap();
    execute(&mut *long, RENAME).await;
    app.fill(&name(1)).await;
    app.follows(&name(2), "UPDATE users SET name = 'Bob' WHERE id = 2").await;
    assert!(app.hits(&name(1)).await);
    long.commit().await.unwrap();
    assert!(!app.hits(&name(1)).await);
}

#[tokio::test]
async fn a_busy_pool_does_not_switch_the_caches_off() {
    let app = strict(&database(Postgres::shared(), BLOG).await).await;
    app.fill(&name(1)).await;
    let mut all = Vec::new();
    for _ in 0..app.db.pool().options().get_max_connections() {
        all.push(app.db.pool().acquire().await.unwrap());
    }
    assert!(app.hits(&name(1)).await);
}

#[tokio::test]
async fn without_the_log_values_are_kept_but_served_only_after_an_error() {
    let url = database(Postgres::shared(), BLOG).await;
    let proxy = Proxy::start(Postgres::shared().port());
    let limit = Duration::from_millis(200);
    let mut app =
        App::with(&url, manager().await, |cache| cache.max_staleness(limit).stale_for(limit * 500))
            .await;
    let pool = sqlx::postgres::PgPoolOptions::new().acquire_timeout(Duration::from_secs(2));
    let pool = pool.connect(&proxy.reroute(&url)).await.unwrap();
    app.db = TrackedPool::start_with(pool, &app.manager).await.unwrap();
    let lenient = aftercommit::Cache::<i32, Vec<String>>::new("lenient").max_staleness(limit);
    let lenient = lenient.stale_if_error(limit * 500).managed_by(&app.manager);
    lenient.get_or_load(&1, async || name(1).run(&app.db).await).await.unwrap();
    app.fill(&name(1)).await;
    app.fill(&name(2)).await;

    cut_off(&proxy);
    execute(&app.plain, RENAME).await;
    eventually("the log is behind", async || app.db.stats().lag > limit).await;
    let fails = async || sqlx::Result::<Vec<String>>::Err(sqlx::Error::PoolTimedOut);
    assert!(app.cache.get_or_load(&format!("{:?}", name(2)), fails).await.is_err());
    assert_eq!(lenient.get_or_load(&1, fails).await.unwrap(), ["ann"]);
    assert!(app.db.stats().last_error.is_some());

    proxy.heal();
    eventually("the log is read again", async || app.db.stats().lag < limit).await;
    assert!(app.hits(&name(2)).await);
    assert!(!app.hits(&name(1)).await);
}

#[tokio::test]
async fn a_writer_that_cannot_read_the_log_serves_nothing_old() {
    let app = App::new(BLOG).await;
    app.fill(&name(1)).await;
    execute(&app.plain, "ALTER FUNCTION aftercommit.changes RENAME TO gone").await;
    app.write(RENAME).await;
    assert!(!app.hits(&name(1)).await);
}

#[tokio::test]
async fn an_instance_whose_place_was_pruned_ends_all_values() {
    let url = database(Postgres::shared(), BLOG).await;
    let proxy = Proxy::start(Postgres::shared().port());
    let (app, plain) = (App::on(&proxy.reroute(&url)).await, connect(&url).await);
    app.fill(&name(1)).await;
    cut_off(&proxy);
    execute(&plain, RENAME).await;
    execute(&plain, "INSERT INTO aftercommit.marks VALUES (now() - interval '2 minutes', pg_current_snapshot())").await;
    let is_pruned = async || {
        execute(&plain, "SELECT aftercommit.maintain()").await;
        scalar(&plain, "SELECT count(*) FROM aftercommit.log").await == "0"
    };
    eventually("the log is pruned", is_pruned).await;
    proxy.heal();
    shows(&app, &name(1), "Ann").await;
    assert_eq!(app.db.stats().resets, 1);
}

#[tokio::test]
async fn with_no_instance_nothing_is_logged_and_a_starting_one_waits_for_such_writes() {
    let url = database(Postgres::shared(), BLOG).await;
    let plain = connect(&url).await;
    let mut unlogged = plain.begin().await.unwrap();
    execute(&mut *unlogged, RENAME).await;
    execute(&plain, "UPDATE articles SET views = 1").await;
    assert_eq!(scalar(&plain, "SELECT count(*) FROM aftercommit.log").await, "0");

    let app = App::on(&url).await;
    assert!(!app.hits(&name(1)).await && !app.hits(&name(1)).await);
    unlogged.commit().await.unwrap();
    eventually("values are served", async || app.hits(&name(1)).await).await;
}

#[tokio::test]
async fn a_change_of_schema_made_elsewhere_ends_values() {
    let app = App::new(&format!(
        "{BLOG}; CREATE VIEW v AS SELECT 'old' AS word FROM users WHERE id = 1; \
         CREATE TYPE mood AS ENUM ('sad'); CREATE TABLE t (m mood); INSERT INTO t VALUES ('sad')"
    ))
    .await;
    let unlogged = format!(
        "ALTER TABLE users DISABLE TRIGGER aftercommit_row; {RENAME}; \
         ALTER TABLE users ENABLE ALWAYS TRIGGER aftercommit_row"
    );
    for (read, change, expected) in [
        (
            query("TABLE v"),
            "CREATE OR REPLACE VIEW v AS SELECT 'new' AS word FROM users WHERE id = 1",
            "new",
        ),
        (query("SELECT m::text FROM t"), "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'", "blue"),
        (name(1), &unlogged, "Ann"),
        (name(2), "ALTER TABLE users ALTER name TYPE text USING upper(name)", "BOB"),
    ] {
        app.fill(&read).await;
        execute(&app.plain, change).await;
        shows(&app, &read, expected).await;
    }
}

#[tokio::test]
async fn upkeep_and_temporary_objects_end_no_value() {
    let app = App::new(&format!(
        "{BLOG}; CREATE MATERIALIZED VIEW totals AS SELECT count(*) FROM users; CREATE UNIQUE INDEX ON totals (count)"
    ))
    .await;
    for upkeep in [
        "CREATE TEMP TABLE scratch (id serial PRIMARY KEY); CREATE TEMP VIEW seen AS TABLE scratch; DISCARD TEMP",
        "CREATE TEMP TABLE scratch AS TABLE users",
        "CREATE FUNCTION pg_temp.one() RETURNS int LANGUAGE sql AS 'SELECT 1'",
        "VACUUM (FREEZE, ANALYZE) users",
        "VACUUM FULL users",
        "CLUSTER users USING users_pkey",
        "REINDEX TABLE users",
        "CREATE INDEX CONCURRENTLY ON comments (body)",
        "REINDEX INDEX CONCURRENTLY comments_body_idx",
        "REFRESH MATERIALIZED VIEW CONCURRENTLY totals",
        "COMMENT ON TABLE users IS 'People'",
        "TRUNCATE comments",
    ] {
        app.survives(&name(2), upkeep).await;
    }
}

#[tokio::test]
async fn after_a_failover_no_value_from_the_lost_future_is_served() {
    let mut primary = Postgres::start(&[]);
    let url = database(&primary, BLOG).await;
    let proxy = Proxy::start(primary.port());
    let app = App::on(&proxy.reroute(&url)).await;
    let mut replica = primary.replica(&[]);
    replica.kill();
    app.follows(&name(1), RENAME).await;

    primary.kill();
    replica.restart();
    let promoted = connect(&replica.url("postgres")).await;
    // It also passes the old primary's transaction ids, so those cannot give it away.
    execute(&promoted, "SELECT pg_promote()").await;
    execute(
        &promoted,
        "DO $$ BEGIN FOR n IN 1..200 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$",
    )
    .await;
    proxy.retarget(replica.port());
    proxy.cut(Links::All);
    shows(&app, &name(1), "ann").await;
    eventually("values are stored again", async || {
        app.try_read(&name(1)).await.is_ok_and(|it| it.1)
    })
    .await;
}

#[tokio::test]
async fn after_a_restore_no_value_from_the_lost_future_is_served() {
    let server = Postgres::shared();
    let url = database(server, BLOG).await;
    let database = url.rsplit('/').next().unwrap();
    let admin = connect(&server.url("postgres")).await;
    // The copy has a history, and a log, of its own.
    execute(&connect(&url).await, "SELECT aftercommit.maintain()").await;
    execute(&admin, &format!("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{database}'")).await;
    execute(
        &admin,
        &format!("CREATE DATABASE {database}_copy TEMPLATE {database} OWNER {database}"),
    )
    .await;
    let app = App::on(&as_role(&url, database)).await;
    app.follows(&name(1), RENAME).await;

    execute(&admin, &format!("ALTER DATABASE {database} ALLOW_CONNECTIONS false")).await;
    execute(&admin, &format!("DROP DATABASE {database} WITH (FORCE)")).await;
    execute(&admin, &format!("ALTER DATABASE {database}_copy RENAME TO {database}")).await;
    shows(&app, &name(1), "ann").await;
}

#[tokio::test]
async fn a_closed_pool_serves_nothing() {
    let app = App::new(BLOG).await;
    app.fill(&name(1)).await;
    app.db.close().await;
    assert!(app.try_read(&name(1)).await.is_err());
}

#[tokio::test]
async fn the_lag_and_size_of_the_log_are_metrics() {
    let recorder =
        metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap();
    let app = App::new(BLOG).await;
    aftercommit::record_metrics();
    let (page, database) = (recorder.render(), app.url.rsplit('/').next().unwrap());
    for name in ["lag_milliseconds", "log_bytes", "evictions_total", "resets_total"] {
        assert!(
            page.contains(&format!("aftercommit_tracking_{name}{{database=\"{database}\"}}")),
            "{page}"
        );
    }
}
