//! `stale_for`, `background`, `refresh_ahead` and `stale_if_error`.

use std::future::pending;

use aftercommit::{Cache, CommitGuard, Tag, cacheable, depends_on};
use aftercommit_tests::{Gate, eventually, within};
use futures_util::poll;

use crate::counting::{Database, MINUTE, Numbers, ms, with_clock};

const fn minute_long(name: &'static str) -> Numbers {
    Cache::new(name).ttl(MINUTE).jitter(0.0)
}

async fn failing(cache: &Numbers) -> Result<u64, &'static str> {
    cache.get_or_load(&1, async || Err::<u64, _>("down")).await
}

#[cacheable(cache, key = 1, skip(cache, database, gate), background)]
async fn in_background(cache: &Numbers, database: Database, gate: Gate) -> u64 {
    gate.pass().await;
    database.query(ms(0)).await
}

fn open() -> Gate {
    let gate = Gate::new();
    gate.open();
    gate
}

#[tokio::test]
async fn others_get_the_expired_value_while_one_caller_reloads() {
    let ((manager, clock), database, gate) = (with_clock().await, Database::new(), Gate::new());
    let cache = minute_long("stale").stale_for(MINUTE).managed_by(&manager);
    cache.put(&1, 10).await;
    clock.advance(MINUTE);

    let reload = async || {
        gate.pass().await;
        20
    };
    let mut reloader = Box::pin(cache.get_or_load(&1, reload));
    assert!(poll!(&mut reloader).is_pending());
    for _ in 0..10 {
        assert_eq!(database.read(&cache, 1).await, 10);
    }
    gate.open();
    assert_eq!(reloader.await, 20);
    assert_eq!(database.read(&cache, 1).await, 20);
    assert_eq!((database.queries(), cache.stats().stale_hits), (0, 10));
}

#[tokio::test]
async fn a_cancelled_reload_passes_to_the_next_caller() {
    let ((manager, clock), database) = (with_clock().await, Database::new());
    let cache = minute_long("stale").stale_for(MINUTE).managed_by(&manager);
    cache.put(&1, 10).await;
    clock.advance(MINUTE);
    assert!(poll!(Box::pin(cache.get_or_load(&1, async || pending::<u64>().await))).is_pending());
    assert_eq!(database.read(&cache, 1).await, 1);
}

#[tokio::test]
async fn an_expired_value_is_served_no_longer_than_its_own_setting_allows() {
    let ((manager, clock), database) = (with_clock().await, Database::new());
    let cache = minute_long("stale").stale_for(MINUTE).stale_if_error(5 * MINUTE);
    let cache = cache.managed_by(&manager);
    cache.put(&1, 10).await;
    clock.advance(2 * MINUTE);
    assert_eq!(cache.get(&1).await, None);
    assert_eq!(failing(&cache).await, Ok(10));
    assert_eq!(in_background(&cache, database, open()).await, 1);

    clock.advance(6 * MINUTE);
    assert_eq!(failing(&cache).await, Err("down"));
}

#[tokio::test]
async fn stale_for_alone_does_not_hide_an_error_from_the_caller_that_reloads() {
    let (manager, clock) = with_clock().await;
    let cache = minute_long("stale").stale_for(MINUTE).managed_by(&manager);
    cache.put(&1, 10).await;
    clock.advance(MINUTE);
    assert_eq!(failing(&cache).await, Err("down"));
}

#[tokio::test]
async fn stale_if_error_gives_way_as_soon_as_a_load_succeeds() {
    let ((manager, clock), database) = (with_clock().await, Database::new());
    let cache = minute_long("rescued").stale_if_error(MINUTE).managed_by(&manager);
    cache.put(&1, 10).await;
    clock.advance(MINUTE);
    assert_eq!((failing(&cache).await, failing(&cache).await), (Ok(10), Ok(10)));
    assert_eq!(cache.stats().failed_loads, 2);
    assert_eq!(database.read(&cache, 1).await, 1);
}

#[tokio::test]
async fn an_evicted_value_is_never_served() {
    #[cacheable(cache, key = 1, skip(cache, all, outcome))]
    async fn tagged(
        cache: &Numbers,
        all: &Tag<()>,
        outcome: impl Future<Output = Option<u64>>,
    ) -> Result<u64, ()> {
        depends_on(all, &());
        outcome.await.ok_or(())
    }

    for way in ["evict", "clear", "tag", "commit"] {
        for during_the_load in [false, true] {
            let (manager, clock) = with_clock().await;
            let cache = minute_long("evicted").stale_for(MINUTE).stale_if_error(MINUTE);
            let cache = cache.managed_by(&manager);
            let all = Tag::new("all").managed_by(&manager);
            let evict = async || match way {
                "evict" => cache.evict(&1).await,
                "clear" => cache.clear().await,
                "tag" => all.evict(&()).await,
                _ => {
                    let guard = CommitGuard::new();
                    guard.scope(cache.after_commit().evict(&1)).await;
                    guard.commit(async { Ok::<_, ()>(()) }).await.unwrap();
                }
            };
            assert_eq!(tagged(&cache, &all, async { Some(10) }).await, Ok(10));
            clock.advance(MINUTE);
            if !during_the_load {
                evict().await;
            }
            let load = async {
                if during_the_load {
                    evict().await;
                }
                None
            };
            assert_eq!(tagged(&cache, &all, load).await, Err(()), "{way}, {during_the_load}");
        }
    }
}

#[tokio::test]
async fn an_eviction_during_a_background_reload_ends_the_stale_answers() {
    let ((manager, clock), database, gate) = (with_clock().await, Database::new(), Gate::new());
    let cache = minute_long("background").stale_for(MINUTE).managed_by(&manager);
    cache.put(&1, 10).await;
    clock.advance(MINUTE);
    assert_eq!(in_background(&cache, database.clone(), gate.clone()).await, 10);
    gate.reached().await;
    cache.evict(&1).await;
    assert_eq!(database.read(&cache, 1).await, 1);

    gate.open();
    eventually("the reload is turned away", async || cache.stats().rejected_fills == 1).await;
    assert_eq!(cache.get(&1).await, Some(1));
}

/// Every reload is held at a gate, so a caller that waited for one would never return.
async fn ten_expiries(caches: &[Numbers], expire: impl AsyncFn()) {
    let database = Database::new();
    assert_eq!(in_background(&caches[0], database.clone(), open()).await, 1);
    for old in 1..=10 {
        expire().await;
        let gate = Gate::new();
        for cache in caches.iter().cycle().take(100) {
            let read = in_background(cache, database.clone(), gate.clone());
            assert_eq!(within("a read that need not wait", read).await, old);
        }
        gate.reached().await;
        gate.open();
        // In Redis it can have expired again by now, and then only `inspect` shows it.
        let reloaded = async || {
            caches[0].get(&1).await == Some(old + 1)
                || caches[0].inspect(&1).await.value == Some((old + 1).to_string())
        };
        eventually("the reload has landed", reloaded).await;
        assert_eq!(gate.arrivals(), 1);
    }
    assert_eq!(database.queries(), 11);
}

#[tokio::test]
async fn in_background_nobody_waits_through_ten_expiries() {
    let (manager, clock) = with_clock().await;
    let cache = minute_long("background").stale_for(MINUTE).managed_by(&manager);
    ten_expiries(&[cache], async || clock.advance(MINUTE)).await;
}

#[tokio::test]
async fn background_with_nothing_to_serve_meanwhile_is_reported() {
    let (logs, (manager, _)) = (aftercommit_tests::Logs::capture(), with_clock().await);
    in_background(&minute_long("never_stale").managed_by(&manager), Database::new(), open()).await;
    let lines = logs.containing("never_stale");
    assert!(lines.iter().any(|line| line.contains("`background` has no effect")), "{lines:?}");
}

#[tokio::test]
async fn refresh_ahead_reloads_each_key_at_a_moment_of_its_own() {
    let ((manager, clock), database) = (with_clock().await, Database::new());
    let cache: Numbers = Cache::new("ahead").ttl(100 * MINUTE).jitter(0.0);
    let cache = cache.refresh_ahead(40 * MINUTE).managed_by(&manager);
    let mut loads_by_minute = Vec::new();
    for _minute in 0..100 {
        let before = database.queries();
        for key in 0..200 {
            database.read(&cache, key).await;
        }
        loads_by_minute.push(database.queries() - before);
        clock.advance(MINUTE);
    }
    assert_eq!(loads_by_minute[..60].iter().sum::<u64>(), 200, "{loads_by_minute:?}");
    assert_eq!(loads_by_minute[60..].iter().sum::<u64>(), 200, "{loads_by_minute:?}");
    assert!(loads_by_minute[60..].iter().all(|&loads| loads < 50), "{loads_by_minute:?}");
}

#[tokio::test]
async fn a_failed_refresh_leaves_the_fresh_value_in_use() {
    let (manager, clock) = with_clock().await;
    let cache: Numbers = Cache::new("ahead").ttl(10_000 * MINUTE).jitter(0.0);
    let cache = cache.refresh_ahead(5_000 * MINUTE).managed_by(&manager);
    cache.put(&1, 10).await;
    clock.advance(9_999 * MINUTE + MINUTE / 2);
    assert_eq!(failing(&cache).await, Ok(10));
    assert_eq!(cache.get(&1).await, Some(10));
    assert_eq!(cache.stats().failed_loads, 1);
}

#[cfg(feature = "servers")]
mod with_redis {
    use aftercommit_tests::Redis;

    use super::*;
    use crate::counting::{instance, timed};

    #[tokio::test]
    async fn in_background_nobody_waits_on_any_instance_through_ten_expiries() {
        let _alone = timed().await;
        let redis = Redis::start();
        let mut caches = Vec::new();
        for _ in 0..2 {
            let cache: Numbers = Cache::new("background").ttl(ms(400)).stale_for(MINUTE);
            caches.push(cache.managed_by(&instance(&redis.url()).await));
        }
        ten_expiries(&caches, async || tokio::time::sleep(ms(410)).await).await;
    }

    #[tokio::test]
    async fn an_expired_value_in_redis_rescues_another_instance_until_it_is_evicted() {
        let redis = Redis::start();
        let declare = || Numbers::new("rescued").ttl(ms(50)).stale_if_error(MINUTE);
        let here = declare().managed_by(&instance(&redis.url()).await);
        let there = declare().max_staleness(ms(0)).managed_by(&instance(&redis.url()).await);
        here.get_or_load(&1, async || 10).await;
        eventually("the value has expired", async || there.get(&1).await.is_none()).await;
        assert_eq!(failing(&there).await, Ok(10));

        let evicted_meanwhile = async || {
            here.evict(&1).await;
            Err::<u64, _>("down")
        };
        assert_eq!(there.get_or_load(&1, evicted_meanwhile).await, Err("down"));
        assert_eq!(failing(&here).await, Err("down"));
    }

    #[tokio::test]
    async fn an_expired_copy_is_not_served_once_the_bus_has_gone_quiet() {
        let redis = Redis::start();
        let proxy = redis.proxy();
        let declare = || Numbers::new("deaf").ttl(ms(50)).stale_if_error(MINUTE);
        let writer = declare().managed_by(&instance(&redis.url()).await);
        let reader = aftercommit::CacheManager::builder().redis(proxy.url()).timeout(ms(1_000));
        let reader = declare().max_staleness(ms(200)).managed_by(&reader.build().await.unwrap());
        assert_eq!(Database::new().read(&reader, 1).await, 1);

        proxy.discard(aftercommit_tests::Links::All);
        writer.evict(&1).await;
        tokio::time::sleep(ms(200)).await;
        assert_eq!(failing(&reader).await, Err("down"));
    }
}
