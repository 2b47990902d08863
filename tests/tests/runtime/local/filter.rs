//! The Bloom filter.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use aftercommit::{CommitGuard, cache_put};
use aftercommit_tests::{Gate, Logs, eventually};
use futures_util::{Stream, StreamExt, poll, stream};

use crate::counting::{MINUTE, Numbers, heavy, in_process, ms};

/// So exact that a test can count on one missing key being turned away.
const fn filtered(name: &'static str) -> Numbers {
    Numbers::new(name).bloom_filter(1_000, 1e-8).absent_ttl(Duration::ZERO)
}

fn ids(ids: impl IntoIterator<Item = u64>) -> impl Stream<Item = Result<u64, &'static str>> {
    stream::iter(ids).map(Ok)
}

/// Whether a lookup gets past the filter. Stores nothing.
async fn passes(cache: &Numbers, key: u64) -> bool {
    cache.get_or_load(&key, async || Err::<Option<u64>, ()>(())).await != Ok(None)
}

/// Runs `test` with `background` beside it.
async fn beside(background: impl Future, test: impl Future<Output = ()>) {
    tokio::select! {
        _ = background => panic!("the rebuilds ended"),
        () = test => {}
    }
}

#[tokio::test]
async fn everything_passes_until_the_filter_has_been_filled() {
    let (cache, gate) = (filtered("ids").managed_by(&in_process().await), Gate::new());
    assert!(passes(&cache, 9).await);
    let slow = ids([1]).chain(stream::once(gate.pass()).map(|()| Ok(2)));
    let mut rebuild = Box::pin(cache.rebuild_filter(slow));
    assert!(poll!(&mut rebuild).is_pending());
    assert!(passes(&cache, 9).await);
    gate.open();
    assert_eq!(rebuild.await, Ok(2));
    assert!(passes(&cache, 1).await && passes(&cache, 2).await && !passes(&cache, 9).await);
    assert_eq!(cache.stats().filtered, 1);
}

#[tokio::test]
async fn a_function_that_cannot_return_none_is_not_filtered() {
    let cache = filtered("ids").managed_by(&in_process().await);
    cache.rebuild_filter(ids([])).await.unwrap();
    assert_eq!(cache.get_or_load(&9, async || 90).await, 90);
}

#[tokio::test]
async fn it_learns_from_every_kind_of_write() {
    #[cache_put(cache, key = *result)]
    async fn insert(cache: &Numbers, id: u64) -> u64 {
        id
    }

    let cache = filtered("ids").ttl(Duration::ZERO).managed_by(&in_process().await);
    cache.rebuild_filter(ids([])).await.unwrap();
    cache.put(&1, 1).await;
    cache.evict(&2).await;
    insert(&cache, 3).await;
    let guard = CommitGuard::new();
    let inside = async {
        cache.after_commit().evict(&4).await;
        insert(&cache, 5).await;
        assert!(passes(&cache, 4).await, "a transaction sees its own insert");
    };
    guard.scope(inside).await;
    guard.commit(async { Ok::<_, ()>(()) }).await.unwrap();
    for key in 1..=6 {
        assert_eq!(passes(&cache, key).await, key != 6, "{key}");
    }
}

#[tokio::test]
async fn a_function_finds_a_reported_row_and_inspect_shows_a_filtered_one() {
    #[aftercommit::cacheable(cache, key = id, skip(cache))]
    async fn row(cache: &Numbers, id: u64) -> Option<u64> {
        Some(id)
    }

    let cache = filtered("ids").managed_by(&in_process().await);
    cache.rebuild_filter(ids([])).await.unwrap();
    cache.evict(&12).await;
    assert_eq!((row(&cache, 12).await, row(&cache, 22).await), (Some(12), None));
    assert!(cache.inspect(&22).await.filtered);
}

#[tokio::test]
async fn a_rebuild_keeps_serving_and_keeps_what_was_written_meanwhile() {
    let (cache, gate) = (filtered("ids").managed_by(&in_process().await), Gate::new());
    cache.rebuild_filter(ids([1])).await.unwrap();
    let guard = CommitGuard::new();
    guard.scope(cache.after_commit().evict(&4)).await;

    let mut rebuild =
        Box::pin(cache.rebuild_filter(stream::once(gate.pass()).map(|()| Ok::<_, ()>(2))));
    assert!(poll!(&mut rebuild).is_pending());
    assert!(passes(&cache, 1).await && !passes(&cache, 9).await);
    cache.evict(&3).await;
    gate.open();
    rebuild.await.unwrap();
    guard.commit(async { Ok::<_, ()>(()) }).await.unwrap();
    for key in 1..=5 {
        assert_eq!(passes(&cache, key).await, (2..=4).contains(&key), "{key}");
    }
}

#[tokio::test]
async fn a_commit_in_doubt_is_not_forgotten_by_a_rebuild() {
    let cache = filtered("ids").managed_by(&in_process().await);
    let guard = CommitGuard::new();
    guard.scope(cache.after_commit().evict(&1)).await;
    guard.commit(async { Err::<(), _>("connection lost") }).await.unwrap_err();
    cache.rebuild_filter(ids([])).await.unwrap();
    assert!(passes(&cache, 1).await, "the commit may land after the ids were read");
}

#[tokio::test]
async fn a_rebuild_that_fails_or_is_cancelled_leaves_the_old_filter() {
    let cache = filtered("ids").managed_by(&in_process().await);
    cache.rebuild_filter(ids([1])).await.unwrap();
    let failing = ids([2]).chain(stream::iter([Err("down")]));
    assert_eq!(cache.rebuild_filter(failing).await, Err("down"));
    assert!(poll!(Box::pin(cache.rebuild_filter(ids([2]).chain(stream::pending())))).is_pending());
    assert!(passes(&cache, 1).await && !passes(&cache, 2).await);
    cache.rebuild_filter(ids([2])).await.unwrap();
    assert!(!passes(&cache, 1).await && passes(&cache, 2).await);
}

#[tokio::test]
async fn a_clear_opens_the_filter_and_spoils_a_rebuild_under_way() {
    let (cache, gate) = (filtered("ids").managed_by(&in_process().await), Gate::new());
    cache.rebuild_filter(ids([1])).await.unwrap();
    let mut rebuild =
        Box::pin(cache.rebuild_filter(stream::once(gate.pass()).map(|()| Ok::<_, ()>(1))));
    assert!(poll!(&mut rebuild).is_pending());
    cache.clear().await;
    assert!(passes(&cache, 9).await);
    gate.open();
    rebuild.await.unwrap();
    assert!(passes(&cache, 9).await);
}

#[tokio::test]
async fn a_periodic_rebuild_finds_an_insert_that_nobody_reported() {
    let (cache, table) = (filtered("ids").managed_by(&in_process().await), Mutex::new(vec![1]));
    let rebuilds = cache.rebuild_filter_every(ms(50), || ids(table.lock().unwrap().clone()));
    beside(rebuilds, async {
        eventually("the first rebuild", async || !passes(&cache, 2).await).await;
        table.lock().unwrap().push(2);
        // A filter whose rebuild is late passes every key.
        let has_the_insert = async || passes(&cache, 2).await && !passes(&cache, 3).await;
        eventually("a later one", has_the_insert).await;
    })
    .await;
}

#[tokio::test]
async fn a_periodic_rebuild_comes_early_after_a_clear_but_not_for_each_one() {
    let (cache, scans) = (filtered("ids").managed_by(&in_process().await), AtomicU64::new(0));
    cache.rebuild_filter(ids([1])).await.unwrap();
    let rebuilds = cache.rebuild_filter_every(60 * MINUTE, || ids([scans.fetch_add(1, SeqCst)]));
    beside(rebuilds, async {
        tokio::time::sleep(ms(20)).await;
        assert_eq!(scans.load(SeqCst), 0, "the filter was filled a moment ago");
        for _ in 0..50 {
            cache.clear().await;
            tokio::time::sleep(ms(1)).await;
        }
        eventually("the filter is back", async || !passes(&cache, 99).await).await;
        assert!(scans.load(SeqCst) <= 5, "{scans:?} scans");
    })
    .await;
}

#[tokio::test]
async fn a_filter_whose_rebuilds_fail_or_hang_stops_hiding_rows() {
    let logs = Logs::capture();
    for (name, hangs) in [("failing_ids", false), ("hanging_ids", true)] {
        let (cache, scans) = (filtered(name).managed_by(&in_process().await), AtomicU64::new(0));
        cache.rebuild_filter(ids([1])).await.unwrap();
        let rebuilds = cache.rebuild_filter_every(ms(50), || {
            scans.fetch_add(1, SeqCst);
            if hangs { stream::pending().boxed() } else { stream::iter([Err("down")]).boxed() }
        });
        let is_open = async || scans.load(SeqCst) > 0 && passes(&cache, 2).await;
        beside(rebuilds, eventually("the filter is open after a scan", is_open)).await;
    }
    assert_eq!(
        logs.containing("failing_ids").iter().filter(|line| line.contains("down")).count(),
        1
    );
}

#[tokio::test]
async fn a_million_ids_take_under_two_megabytes_and_none_is_hidden() {
    let _busy = heavy().await;
    let cache = Numbers::new("million").bloom_filter(1_000_000, 0.01);
    let cache = cache.managed_by(&in_process().await);
    assert_eq!(cache.rebuild_filter(ids(0..1_000_000)).await, Ok(1_000_000));
    let bytes = cache.stats().filter_bytes;
    println!("{bytes} bytes");
    assert!((1_000_000..2_000_000).contains(&bytes));
    for key in (0..1_000_000).step_by(997) {
        assert!(passes(&cache, key).await);
    }
}

#[cfg(feature = "servers")]
mod with_redis {
    use aftercommit::CacheManager;
    use aftercommit_tests::{Links, Redis};

    use super::*;
    use crate::counting::{Database, instance};

    async fn fill(cache: &Numbers) {
        cache.rebuild_filter(ids([1])).await.unwrap();
        eventually("the filter is in use", async || !passes(cache, 999).await).await;
    }

    #[tokio::test]
    async fn a_hundred_thousand_missing_ids_stay_away_from_redis_and_the_database() {
        let (_alone, redis) = (crate::counting::timed().await, Redis::start());
        let (proxy, database) = (redis.proxy(), Database::new());
        let declare = || Numbers::new("ids").bloom_filter(100_000, 0.01);
        let reader = declare().managed_by(&instance(&proxy.url()).await);
        let writer = declare().managed_by(&instance(&redis.url()).await);
        reader.rebuild_filter(ids(0..100_000)).await.unwrap();

        let mut hidden = None;
        for id in 1_000_000..1_100_000 {
            let before = database.queries();
            let load = async || database.query(ms(0)).await.checked_sub(u64::MAX);
            assert_eq!(reader.get_or_load(&id, load).await, None);
            if database.queries() == before {
                hidden = Some(id);
            }
        }
        let words = proxy.requests().into_iter().flat_map(|request| request.words);
        let id_in = |word: Vec<u8>| {
            Some(str::from_utf8(&word).ok()?.split_once(":ids:{")?.1.split_once('}')?.0.to_owned())
        };
        let reached_redis = words.filter_map(id_in).collect::<std::collections::HashSet<_>>().len();
        println!("{reached_redis} ids reached Redis, {} the database", database.queries());
        assert!((1..=1_500).contains(&reached_redis) && database.queries() <= 1_500);

        let inserted = hidden.unwrap();
        writer.evict(&inserted).await;
        tokio::time::sleep(ms(1_000)).await;
        assert_eq!(reader.get_or_load(&inserted, async || Some(7)).await, Some(7));
    }

    #[tokio::test]
    async fn it_learns_from_puts_and_clears_on_an_instance_without_a_filter() {
        let redis = Redis::start();
        let reader = filtered("ids").managed_by(&instance(&redis.url()).await);
        let writer = Numbers::new("ids").managed_by(&instance(&redis.url()).await);
        fill(&reader).await;
        writer.put(&2, 20).await;
        eventually("the put is heard", async || reader.get(&2).await == Some(20)).await;
        writer.clear().await;
        eventually("the clear is heard", async || passes(&reader, 9).await).await;
    }

    #[tokio::test]
    async fn a_row_is_hidden_no_longer_than_max_staleness_by_a_silent_bus() {
        let redis = Redis::start();
        let proxy = redis.proxy();
        let reader = CacheManager::builder().redis(proxy.url()).timeout(ms(1_000));
        let reader =
            filtered("ids").max_staleness(ms(200)).managed_by(&reader.build().await.unwrap());
        let writer = filtered("ids").managed_by(&instance(&redis.url()).await);
        fill(&reader).await;

        proxy.discard(Links::Subscribers);
        writer.evict(&2).await;
        tokio::time::sleep(ms(200)).await;
        assert!(passes(&reader, 2).await);

        let gaps = reader.stats().evictions.clears;
        proxy.heal();
        proxy.cut(Links::Subscribers);
        eventually("the gap is noticed", async || reader.stats().evictions.clears > gaps).await;
        writer.put(&3, 30).await;
        let local_hit = async || reader.get(&3).await.is_some() && reader.stats().local_hits > 0;
        eventually("local copies are back", local_hit).await;
        assert!(passes(&reader, 2).await, "the message is lost for good");
        fill(&reader).await;
    }

    #[tokio::test]
    async fn a_writer_that_dies_after_its_fence_does_not_leave_its_row_hidden() {
        let redis = Redis::start();
        let reader = filtered("ids").managed_by(&instance(&redis.url()).await);
        let writer = filtered("ids").managed_by(&instance(&redis.url()).await);
        fill(&reader).await;
        let guard = CommitGuard::new();
        guard.scope(writer.after_commit().evict(&2)).await;
        guard.prepare().await.unwrap();
        eventually("the fence is heard", async || passes(&reader, 2).await).await;

        // The ids are read before the commit lands, and no release will follow it.
        fill(&reader).await;
        assert!(passes(&reader, 2).await);
    }
}
