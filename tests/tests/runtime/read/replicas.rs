//! `replica_lag` and `evict_again_after`.

use aftercommit::{CommitGuard, cacheable, should_read_primary};
use aftercommit_tests::eventually;

use crate::counting::{Database, MINUTE, Numbers, ms, with_clock};

/// Whether a loader of `key` is sent to the primary. Stores nothing.
#[cacheable(cache, key = key, skip(cache))]
async fn told(cache: &Numbers, key: u64) -> Result<u64, bool> {
    Err(should_read_primary())
}

#[tokio::test]
async fn a_loader_is_sent_to_the_primary_for_the_window_after_any_kind_of_write() {
    for way in ["evict", "commit", "clear"] {
        let (manager, clock) = with_clock().await;
        let cache = Numbers::new("lagging").replica_lag(5 * MINUTE).managed_by(&manager);
        cache.get(&1).await;
        clock.advance(5 * MINUTE);
        assert_eq!(told(&cache, 1).await, Err(false));
        match way {
            "evict" => cache.evict(&1).await,
            "clear" => cache.clear().await,
            _ => {
                let guard = CommitGuard::new();
                guard.scope(cache.after_commit().evict(&1)).await;
                guard.commit(async { Ok::<_, ()>(()) }).await.unwrap();
            }
        }
        clock.advance(4 * MINUTE);
        assert_eq!(told(&cache, 1).await, Err(true), "{way}");
        clock.advance(MINUTE);
        assert_eq!(told(&cache, 1).await, Err(false), "{way}");
    }
}

#[tokio::test]
async fn a_value_loaded_without_asking_is_kept_only_to_the_end_of_the_window() {
    let (manager, clock) = with_clock().await;
    let cache = Numbers::new("lagging").replica_lag(2 * MINUTE).stale_if_error(10 * MINUTE);
    let cache = cache.managed_by(&manager);
    cache.evict(&1).await;
    cache.evict(&2).await;
    clock.advance(MINUTE);
    cache.get_or_load(&1, async || 10).await;
    cache.get_or_load(&2, async || if should_read_primary() { 20 } else { 10 }).await;
    assert_eq!((cache.get(&1).await, cache.get(&2).await), (Some(10), Some(20)));

    clock.advance(MINUTE);
    assert_eq!((cache.get(&1).await, cache.get(&2).await), (None, Some(20)));
    assert_eq!(told(&cache, 1).await, Err(false), "`stale_if_error` must not keep it either");
}

#[tokio::test]
async fn outside_the_window_a_value_loaded_without_asking_has_its_whole_life() {
    let ((manager, clock), database) = (with_clock().await, Database::new());
    let cache = Numbers::new("lagging").replica_lag(MINUTE).managed_by(&manager);
    assert_eq!((database.read(&cache, 1).await, database.read(&cache, 1).await), (1, 1));
    cache.evict(&1).await;
    clock.advance(MINUTE);
    assert_eq!(database.read(&cache, 1).await, 2);
    clock.advance(8 * MINUTE);
    assert_eq!(database.read(&cache, 1).await, 2);
}

#[tokio::test]
async fn a_slow_load_that_began_inside_the_window_is_not_kept_after_it() {
    let (manager, clock) = with_clock().await;
    let cache = Numbers::new("lagging").replica_lag(ms(2_000)).managed_by(&manager);
    cache.evict(&1).await;
    let slow = async || {
        clock.advance(ms(2_000));
        10
    };
    assert_eq!(cache.get_or_load(&1, slow).await, 10);
    assert_eq!(cache.get(&1).await, None);
}

#[tokio::test]
async fn a_value_built_from_a_lagging_one_ends_with_the_same_window() {
    let (manager, clock) = with_clock().await;
    let rows = Numbers::new("rows").replica_lag(MINUTE).managed_by(&manager);
    let pages = Numbers::new("pages").managed_by(&manager);
    rows.evict(&1).await;
    pages.get_or_load(&1, async || rows.get_or_load(&1, async || 10).await).await;
    clock.advance(MINUTE);
    assert_eq!(pages.get(&1).await, None);
}

#[tokio::test]
async fn so_does_one_built_from_a_hit_on_a_lagging_one_or_from_a_share_in_its_load() {
    let (manager, clock) = with_clock().await;
    let rows = Numbers::new("rows").replica_lag(MINUTE).managed_by(&manager);
    let (pages, database) = (Numbers::new("pages").managed_by(&manager), Database::new());
    let row = async || rows.get_or_load(&1, async || database.query(ms(5)).await).await;
    rows.evict(&1).await;
    assert_eq!(tokio::join!(biased; row(), pages.get_or_load(&1, row)), (1, 1));
    assert_eq!(pages.get_or_load(&2, row).await, 1);
    assert_eq!(pages.get_many([1, 2]).await.len(), 2);
    clock.advance(MINUTE);
    assert_eq!(pages.get_many([1, 2]).await, [].into());
}

#[tokio::test]
async fn a_transaction_that_wrote_a_key_reads_it_from_the_primary() {
    let (manager, clock) = with_clock().await;
    let cache = Numbers::new("lagging").replica_lag(MINUTE).managed_by(&manager);
    cache.get(&1).await;
    clock.advance(MINUTE);
    let guard = CommitGuard::new();
    guard.scope(cache.after_commit().evict(&1)).await;
    assert_eq!(guard.scope(told(&cache, 1)).await, Err(true));
}

#[tokio::test]
async fn evict_again_after_evicts_exactly_once_more() {
    let (manager, clock) = with_clock().await;
    let cache = Numbers::new("twice").evict_again_after(MINUTE).managed_by(&manager);
    let database = Database::new();
    cache.evict(&1).await;
    cache.get_or_load(&1, async || 10).await;
    assert_eq!(cache.get(&1).await, Some(10));
    clock.advance(MINUTE);
    eventually("the second eviction", async || database.read(&cache, 1).await == 1).await;
    clock.advance(MINUTE);
    tokio::time::sleep(ms(900)).await;
    assert_eq!(cache.get(&1).await, Some(1));
}

#[cfg(feature = "servers")]
mod with_redis {
    use std::time::{Duration, Instant};

    use aftercommit::{CacheManager, TestClock, cache_evict};
    use aftercommit_tests::{Postgres, Redis};
    use sqlx::{PgConnection, PgPool};

    use super::*;
    use crate::counting::instance;

    #[tokio::test]
    async fn the_window_covers_other_instances_and_may_outlast_the_lease() {
        let redis = Redis::start();
        let writer = CacheManager::builder().redis(redis.url()).timeout(ms(5_000)).lease(ms(100));
        let declare = || Numbers::new("lagging").replica_lag(MINUTE);
        let writer = declare().managed_by(&writer.build().await.unwrap());
        writer.evict(&1).await;
        tokio::time::sleep(ms(300)).await;

        let newcomer = declare().managed_by(&instance(&redis.url()).await);
        assert_eq!(told(&newcomer, 1).await, Err(true));
    }

    #[tokio::test]
    async fn without_redis_to_ask_a_loader_is_sent_to_the_primary() {
        let mut redis = Redis::start();
        let manager = instance(&redis.url()).await;
        let cache = Numbers::new("lagging").replica_lag(ms(1)).managed_by(&manager);
        eventually("the replica will do", async || told(&cache, 1).await == Err(false)).await;
        redis.kill();
        assert_eq!(told(&cache, 1).await, Err(true));
    }

    #[tokio::test]
    async fn a_restart_of_redis_does_not_end_the_window() {
        let mut redis = Redis::start();
        let (manager, database) = (instance(&redis.url()).await, Database::new());
        let cache = Numbers::new("lagging").replica_lag(5 * MINUTE).managed_by(&manager);
        cache.evict(&1).await;
        redis.restart();
        let is_back = async || {
            database.read(&cache, 2).await;
            cache.inspect(&2).await.redis.is_some()
        };
        eventually("Redis is in use again", is_back).await;
        assert_eq!(told(&cache, 1).await, Err(true));
    }

    #[tokio::test]
    async fn the_second_eviction_reaches_other_instances() {
        let (redis, database) = (Redis::start(), Database::new());
        let clock = TestClock::new();
        let here = CacheManager::builder().redis(redis.url()).timeout(ms(5_000)).clock(&clock);
        let declare = || Numbers::new("twice").evict_again_after(MINUTE);
        let here = declare().managed_by(&here.build().await.unwrap());
        let there = declare().managed_by(&instance(&redis.url()).await);
        here.evict(&1).await;
        there.get_or_load(&1, async || 10).await;
        assert_eq!(there.get(&1).await, Some(10));
        clock.advance(MINUTE);
        eventually("the second eviction", async || database.read(&there, 1).await == 1).await;
    }

    const WINDOW: Duration = ms(3_000);
    static ASKING: Numbers = Numbers::new("asking").replica_lag(WINDOW).max_staleness(ms(0));
    static TRUSTING: Numbers = Numbers::new("trusting").replica_lag(WINDOW);
    static UNPROTECTED: Numbers = Numbers::new("unprotected");

    async fn version(pool: &PgPool) -> u64 {
        let query = sqlx::query_scalar::<_, i64>("SELECT version FROM row");
        query.fetch_one(pool).await.unwrap() as u64
    }

    #[cache_evict(ASKING, key = 1, after_commit)]
    #[cache_evict(TRUSTING, key = 1, after_commit)]
    #[cache_evict(UNPROTECTED, key = 1, after_commit)]
    async fn write(db: &mut PgConnection) -> sqlx::Result<()> {
        sqlx::query("UPDATE row SET version = version + 1").execute(db).await.map(drop)
    }

    #[tokio::test]
    async fn a_delayed_postgres_replica_leaves_no_old_value() {
        let (redis, primary_server) = (Redis::start(), Postgres::start(&[]));
        let primary = PgPool::connect(&primary_server.url("postgres")).await.unwrap();
        let create = "CREATE TABLE row AS SELECT 1::bigint AS version";
        sqlx::query(create).execute(&primary).await.unwrap();
        let replica_server = primary_server.replica(&["recovery_min_apply_delay=1500ms"]);
        let replica = PgPool::connect(&replica_server.url("postgres")).await.unwrap();
        let (writer, reader) = (instance(&redis.url()).await, instance(&redis.url()).await);

        let asking =
            async || version(if should_read_primary() { &primary } else { &replica }).await;
        let trusting = async || version(&replica).await;
        let _alone = crate::counting::timed().await;
        let (guard, mut tx) = (CommitGuard::new(), primary.begin().await.unwrap());
        writer.scope(guard.scope(write(&mut tx))).await.unwrap();
        guard.commit(tx.commit()).await.unwrap();
        let written = Instant::now();

        let (mut reads, mut old_in_window) = (0, 0);
        let read = async {
            while written.elapsed() < WINDOW + ms(500) {
                // An entry's life in Redis counts from its arrival there.
                let in_window = written.elapsed() < WINDOW + ms(200);
                assert_eq!(ASKING.get_or_load(&1, asking).await, 2);
                let trusted = TRUSTING.get_or_load(&1, trusting).await;
                assert!(in_window || trusted == 2, "an old value {:?} later", written.elapsed());
                assert_eq!(UNPROTECTED.get_or_load(&1, trusting).await, 1, "the replica lags");
                (reads, old_in_window) = (reads + 1, old_in_window + u32::from(trusted == 1));
                tokio::time::sleep(ms(5)).await;
            }
            let later = ASKING.get_or_load(&2, async || u64::from(should_read_primary())).await;
            assert_eq!(later, 0, "a key that nobody wrote is read from the replica");
        };
        reader.scope(read).await;
        println!("{reads} reads of each cache; {old_in_window} old without asking, in the window");
        assert!(old_in_window > 0);
    }
}
