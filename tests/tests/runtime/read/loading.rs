//! Misses: who runs the loader, who waits, and what is stored.

use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use aftercommit::Cache;
use aftercommit_tests::{Gate, Logs, eventually};
use tracing::Instrument;

use crate::support::*;

on_both_stores! {
    a_slow_load_does_not_hold_up_other_keys,
    fifty_callers_share_one_load,
    two_instances_share_one_load,
    a_waiter_loads_for_itself_when_the_loader_is_aborted,
    a_waiter_loads_for_itself_when_the_loader_panics,
    an_error_is_neither_stored_nor_shared,
    a_forgotten_load_holds_others_up_for_load_wait_at_most,
    a_loader_may_read_its_own_cache,
    loaders_that_need_each_other_finish,
    a_slow_load_never_overwrites_a_write,
    nobody_waits_for_a_load_that_a_write_has_overtaken,
    a_load_slower_than_its_lease_is_still_stored,
    memory_follows_the_capacity_and_not_the_keys_seen,
    the_loader_runs_in_the_callers_task_and_span,
}

async fn a_slow_load_does_not_hold_up_other_keys(site: Site) {
    let cache = site.open(numbers()).await;
    let slow = Row::new(1).slow_read(&cache).await;
    assert!(Row::new(2).is_cacheable(&cache).await);
    assert_eq!(slow.finish().await, 1);
}

async fn fifty_callers_share_one_load(site: Site) {
    let cache = site.open(numbers().ttl(ms(2000))).await;
    let row = Row::new(1);
    for round in 1..=2 {
        eventually("the key is cold", async || cache.get(&1).await.is_none()).await;
        row.set(round);
        let first = row.slow_read(&cache).await;
        let mut others = Vec::new();
        for arrival in 1..50 {
            others.push(row.spawn_read(&cache));
            tokio::task::yield_now().await;
            if arrival == 25 {
                first.gate.open();
            }
        }
        assert_eq!(first.finish().await, round);
        for other in others {
            assert_eq!(other.await.unwrap(), round);
        }
        assert_eq!(row.loads(), round);
    }
}

async fn two_instances_share_one_load(site: Site) {
    let (here, there) = site.pair(numbers()).await;
    let row = Row::new(1);
    let first = row.slow_read(&here).await;
    let second = row.waiting_read(&there).await;
    assert_eq!((first.finish().await, second.await.unwrap(), row.loads()), (1, 1, 1));
}

async fn a_waiter_loads_for_itself_when_the_loader_is_aborted(site: Site) {
    let (here, there) = site.pair(numbers()).await;
    for (key, waits_on) in [(1, &here), (2, &there)] {
        let row = Row::new(key);
        let first = row.slow_read(&here).await;
        let second = row.waiting_read(waits_on).await;
        first.cancel().await;
        assert_eq!((second.await.unwrap(), row.loads()), (1, 2));
        assert_eq!(here.get(&key).await, Some(1));
    }
}

async fn a_waiter_loads_for_itself_when_the_loader_panics(site: Site) {
    let cache = site.open(numbers()).await;
    let doomed = cache.clone();
    let first = Paused::start(|gate| async move {
        let load = async move || -> u32 {
            gate.pass().await;
            panic!("a broken loader")
        };
        doomed.get_or_load(&1, load).await
    });
    let first = first.await;
    let second = Row::new(1).waiting_read(&cache).await;
    first.gate.open();
    assert!(first.task.await.unwrap_err().is_panic());
    assert_eq!((second.await.unwrap(), cache.get(&1).await), (1, Some(1)));
}

async fn an_error_is_neither_stored_nor_shared(site: Site) {
    let cache = site.open(numbers()).await;
    let doomed = cache.clone();
    let first = Paused::start(|gate| async move {
        let load = async move || {
            gate.pass().await;
            Err::<u32, _>(std::io::Error::other("down"))
        };
        doomed.get_or_load(&1, load).await
    });
    let first = first.await;
    let second = Row::new(1).waiting_read(&cache).await;
    assert_eq!(first.finish().await.unwrap_err().to_string(), "down");
    assert_eq!((second.await.unwrap(), cache.get(&1).await), (1, Some(1)));
}

async fn a_forgotten_load_holds_others_up_for_load_wait_at_most(site: Site) {
    let cache = numbers().managed_by(&site.builder().load_wait(ms(200)).build().await.unwrap());
    let (gate, start) = (Gate::new(), Instant::now());
    let mut forgotten = pin!(cache.get_or_load(&1, async || {
        gate.pass().await;
        0
    }));
    tokio::select! {
        _ = &mut forgotten => unreachable!("the gate is shut"),
        () = gate.reached() => {}
    }

    assert_eq!(Row::new(1).read(&cache).await, 1);
    assert!((ms(200)..ms(10_000)).contains(&start.elapsed()));
    assert_eq!(cache.get(&1).await, Some(1), "later callers need not wait");
}

async fn a_loader_may_read_its_own_cache(site: Site) {
    let cache = site.open(numbers()).await;
    let other_key = cache.get_or_load(&1, async || cache.get_or_load(&2, async || 20).await + 1);
    assert_eq!((other_key.await, cache.get(&2).await), (21, Some(20)));
    let own_key = cache.get_or_load(&3, async || cache.get_or_load(&3, async || 30).await + 1);
    assert_eq!((own_key.await, cache.get(&3).await), (31, Some(31)));
}

async fn loaders_that_need_each_other_finish(site: Site) {
    let cache = numbers().managed_by(&site.builder().load_wait(ms(200)).build().await.unwrap());
    let both = tokio::sync::Barrier::new(2);
    let read = async |key: u32, other: u32| -> u32 {
        let load = async || {
            both.wait().await;
            cache.get_or_load(&other, async || other).await;
            key
        };
        cache.get_or_load(&key, load).await
    };
    assert_eq!(tokio::join!(read(1, 2), read(2, 1)), (1, 2));
}

async fn a_slow_load_never_overwrites_a_write(site: Site) {
    let (here, there) = site.pair(numbers()).await;
    let mut keys = 1..;
    // Only the instance that wrote, or one that always asks Redis, is never behind.
    for (loader, writer) in [(&here, &here), (&there, &here), (&there, &there)] {
        for write in ["evict", "put", "clear", "commit"] {
            let row = Row::new(keys.next().unwrap());
            let slow = row.slow_read(loader).await;
            row.set(2);
            match write {
                "evict" => writer.evict(&row.key).await,
                "put" => writer.put(&row.key, 2).await,
                "clear" => writer.clear().await,
                _ => commit(guarded(writer.evict(&row.key)).await).await,
            }
            let newcomer = row.spawn_read(loader);
            tokio::task::yield_now().await;
            assert_eq!(slow.finish().await, 1);
            assert_eq!(newcomer.await.unwrap(), 2, "{write}");
            assert_eq!((row.read(&here).await, row.read(&there).await), (2, 2), "{write}");
        }
    }
}

async fn nobody_waits_for_a_load_that_a_write_has_overtaken(site: Site) {
    let (cache, row) = (site.open(numbers()).await, Row::new(1));
    let slow = row.slow_read(&cache).await;
    row.set(2);
    cache.evict(&1).await;
    // The same code as the slow load, which a caller would otherwise wait for.
    assert_eq!((row.slow_read(&cache).await.finish().await, slow.finish().await), (2, 1));
}

async fn a_load_slower_than_its_lease_is_still_stored(site: Site) {
    let cache = numbers().managed_by(&site.builder().lease(ms(2000)).build().await.unwrap());
    let slow = Row::new(1).slow_read(&cache).await;
    tokio::time::sleep(ms(2500)).await;
    slow.finish().await;
    assert_eq!(cache.get(&1).await, Some(1));
}

async fn memory_follows_the_capacity_and_not_the_keys_seen(site: Site) {
    /// Counts its copies. Keys are of this type too, since locks and records hold those.
    #[derive(Clone, Hash, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
    struct Counted(u32, #[serde(skip)] Arc<()>);

    let cache = site.open(Cache::<Counted, Counted>::new("counted").capacity(100)).await;
    let (keys, values) = (Arc::new(()), Arc::new(()));
    let count = if site.is_shared() { 5_000 } else { 50_000 };
    let task = async |first: u32| {
        for n in (first..count).step_by(25) {
            let key = Counted(if n % 7 == 0 { n % 50 } else { n }, keys.clone());
            cache.get_or_load(&key, async || Counted(n, values.clone())).await;
            if n % 3 == 0 {
                cache.evict(&key).await;
            }
        }
    };
    futures_util::future::join_all((0..25).map(task)).await;
    let settled = async || Arc::strong_count(&keys) <= 101 && Arc::strong_count(&values) <= 101;
    eventually("keys and values have been dropped", settled).await;
    assert!((1..=100).contains(&cache.stats().entries));
}

async fn the_loader_runs_in_the_callers_task_and_span(site: Site) {
    tokio::task_local!(static TENANT: u32);
    let (cache, logs) = (site.open(numbers()).await, Logs::capture());
    let marker = aftercommit_tests::unique("loading");
    let load = async || {
        tracing::info!(target: "aftercommit", "{marker}");
        TENANT.get()
    };
    let span = tracing::info_span!(target: "aftercommit", "request");
    assert_eq!(TENANT.scope(7, cache.get_or_load(&1, load).instrument(span)).await, 7);
    assert!(logs.containing(&marker)[0].contains("request:"));
}
