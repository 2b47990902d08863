//! Tracked loads beside the rest of the library.

use std::collections::HashMap;

use aftercommit::tracking::TrackedPool;
use aftercommit::{Cache, CacheManager, Tag, cacheable, depends_on, untracked};
use aftercommit_tests::{Postgres, Redis, eventually};
use sqlx::PgPool;

use crate::support::{App, BLOG, database, execute, manager_on, query};

static NAMES: Cache<i32, String> = Cache::new("names");
static BYLINES: Cache<i32, String> = Cache::new("bylines");

const NAME: &str = "SELECT name FROM users WHERE id = $1";

#[cacheable(NAMES, skip(db))]
async fn name(db: &TrackedPool, id: i32) -> sqlx::Result<String> {
    sqlx::query_scalar(NAME).bind(id).fetch_one(db).await
}

#[cacheable(NAMES, skip(db))]
async fn name_from_plain_pool(db: &PgPool, id: i32) -> sqlx::Result<String> {
    sqlx::query_scalar(NAME).bind(id).fetch_one(db).await
}

#[cacheable(BYLINES, skip(db))]
async fn byline(db: &TrackedPool, id: i32) -> sqlx::Result<String> {
    Ok(format!("by {}", name(db, id).await?))
}

#[cacheable(NAMES, keys = ids, skip(db))]
async fn names(db: &TrackedPool, ids: Vec<i32>) -> sqlx::Result<HashMap<i32, String>> {
    let rows =
        sqlx::query_as("SELECT id, name FROM users WHERE id = ANY ($1)").bind(ids).fetch_all(db);
    Ok(rows.await?.into_iter().collect())
}

#[tokio::test]
async fn nested_calls_and_batches_inherit_the_rows() {
    nest_and_batch(App::new(BLOG).await).await;
}

#[tokio::test]
async fn with_redis_too() {
    let (redis, url) = (Redis::start(), database(Postgres::shared(), BLOG).await);
    nest_and_batch(App::with(&url, manager_on(&redis.url()).await, |cache| cache).await).await;
}

async fn nest_and_batch(app: App) {
    let steps = async {
        name(&app.db, 1).await.unwrap();
        assert_eq!(byline(&app.db, 1).await.unwrap(), "by ann");
        assert_eq!(NAMES.stats().loads, 1);
        names(&app.db, vec![1, 2]).await.unwrap();
        app.write("UPDATE users SET name = 'Bob' WHERE id = 2").await;
        assert_eq!(BYLINES.get(&1).await.unwrap(), "by ann");
        assert_eq!(names(&app.db, vec![1, 2]).await.unwrap()[&2], "Bob");
        app.write("UPDATE users SET name = 'Ann' WHERE id = 1").await;
        assert_eq!(byline(&app.db, 1).await.unwrap(), "by Ann");
    };
    app.manager.scope(steps).await;

    let db = app.db.clone();
    let in_a_task = tokio::spawn(app.manager.scope(async move { byline(&db, 2).await }));
    assert_eq!(in_a_task.await.unwrap().unwrap(), "by Bob");
}

#[tokio::test]
async fn a_tracked_cache_keeps_no_value_that_is_not_tracked() {
    let app = App::new(BLOG).await;
    let steps = async {
        name_from_plain_pool(&app.plain, 1).await.unwrap();
        app.write("UPDATE users SET name = 'Ann' WHERE id = 1").await;
        name(&app.db, 2).await.unwrap();
        assert_eq!(NAMES.get(&1).await, None);

        name_from_plain_pool(&app.plain, 1).await.unwrap();
        NAMES.put(&3, "put".into()).await;
        NAMES.get_or_load(&4, async || name_of(app.db.pool(), 1).await).await.unwrap();
        let in_transaction = async || {
            name_of(&app.db, 1).await?;
            name_of(&mut *app.db.begin().await?, 2).await
        };
        NAMES.get_or_load(&5, in_transaction).await.unwrap();
        assert_eq!(NAMES.get_many(&[1, 2, 3, 4, 5]).await, [(2, "bob".into())].into());
    };
    app.manager.scope(steps).await;
    assert!(app.db.report().to_string().contains("names: pool()"));
}

async fn name_of(db: impl sqlx::PgExecutor<'_>, id: i32) -> sqlx::Result<String> {
    sqlx::query_scalar(NAME).bind(id).fetch_one(db).await
}

#[tokio::test]
async fn in_untracked_the_user_names_the_dependencies() {
    let app = App::new(BLOG).await;
    let tag = Tag::<i32>::new("user").managed_by(&app.manager);
    let load = async || {
        depends_on(&tag, &1);
        untracked(query("SELECT name, now() FROM users").run(&app.db)).await
    };
    app.cache.get_or_load("key", load).await.unwrap();
    app.write("UPDATE users SET name = name || '!'").await;
    assert!(app.cache.get("key").await.is_some());
    tag.evict(&1).await;
    assert_eq!(app.cache.get("key").await, None);
}

#[tokio::test]
async fn the_audit_finds_nothing_in_a_write_that_is_on_its_way() {
    let url = database(Postgres::shared(), BLOG).await;
    let manager = CacheManager::builder().deny_stale().build().await.unwrap();
    let app = App::with(&url, manager, |cache| cache).await;
    for _ in 0..5 {
        app.try_read(&query(NAME).int(1)).await.unwrap();
        execute(&app.plain, "UPDATE users SET name = name || '!' WHERE id = 1").await;
        app.try_read(&query(NAME).int(1)).await.unwrap();
    }
    let stats = app.cache.stats();
    assert!(stats.audited > 0 && stats.stale == 0, "{stats:?}");
}

#[tokio::test]
async fn each_value_of_a_cache_is_vouched_for_by_its_own_pools_log() {
    let (mut app, other) = (App::new(BLOG).await, App::new(BLOG).await);
    app.cache = Cache::new("default_staleness").managed_by(&app.manager);
    let (users, articles) = (query("TABLE users"), query("TABLE articles"));
    app.fill(&users).await;
    let second = TrackedPool::start_with(other.plain.clone(), &app.manager).await.unwrap();
    let first = std::mem::replace(&mut app.db, second);
    app.fill(&articles).await;

    execute(&other.plain, "DROP SCHEMA aftercommit CASCADE").await;
    eventually("its log is missed", async || !app.hits(&articles).await).await;
    app.db = first;
    assert!(app.hits(&users).await);
}
