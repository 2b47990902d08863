//! Slow runs, with the feed in a process of its own.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use aftercommit::Cache;
use futures_util::future::join_all;
use tokio::sync::RwLock;

use super::fed::Fed;
use crate::mortal::Mortal;
use crate::shop::{Kind, evicted, instance, on_each};

on_each!([postgres: Postgres, mariadb: MariaDb], [
    a_hundred_thousand_changes_and_five_kills_leave_no_key_wrong,
    a_transaction_of_a_million_rows_runs_in_bounded_memory,
    a_frozen_leader_is_replaced,
]);

/// MariaDB has one binlog for all tests, so a new leader would first have to read the large runs.
static BINLOG: RwLock<()> = RwLock::const_new(());

/// The evictions and clears that a feed has last reported.
fn counters(feed: &Mortal) -> (u64, u64) {
    let log = feed.process.log();
    let line = log.rsplit('\n').nth(1).unwrap_or_default();
    let mut numbers = line.split(' ').map(|word| word.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_mins(30);
    while !holds().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Each key is cached and then changed once, so any change that the feed missed is still there to
/// be found at the end. Some are reloaded at once, in a race with the feed.
async fn a_hundred_thousand_changes_and_five_kills_leave_no_key_wrong(kind: Kind) {
    const CHANGES: i64 = 100_000;
    const KEYS: Range<i64> = 100..100 + CHANGES;
    const ROWS: i64 = 100;
    let _shared = BINLOG.read().await;
    let fed = Fed::open(kind).await;
    let shop = &fed.shop;
    let (manager, _) = instance(&fed.redis.url(), shop).await;
    let prices = Cache::new(shop.prices.name()).ttl(Duration::from_hours(24)).managed_by(&manager);
    // Every tenth key has no row yet.
    let series = shop.sql.series(CHANGES as u64);
    fed.run(&format!("INSERT INTO items SELECT seq + 99, 0 FROM {series} WHERE seq % 10 <> 1"))
        .await;
    let start = || Mortal::start("feed", shop, &fed.redis.url());
    let rounds = || KEYS.step_by(ROWS as usize).map(|first| Vec::from_iter(first..first + ROWS));

    let (mut feed, mut kills) = (Some(start()), 0);
    for (round, keys) in rounds().enumerate() {
        until("the keys are cached", async || {
            join_all(keys.iter().map(|id| prices.put(id, 0))).await;
            prices.get_many(&keys).await.len() == keys.len()
        })
        .await;
        let these = format!("id BETWEEN {} AND {}", keys[0], keys[0] + ROWS - 1);
        let new: Vec<_> = keys.iter().step_by(10).map(|id| format!("({id}, 1)")).collect();
        fed.run(&format!("UPDATE items SET price = id WHERE {these} AND id % 10 > 1")).await;
        match round % 200 {
            // Killed with changes in flight, and down for the next 2,500.
            100 => {
                // Only the first start may clear: a later clear would hide what was missed.
                assert_eq!(counters(&feed.take().unwrap()).1, u64::from(kills == 0));
                kills += 1;
            }
            125 => feed = Some(start()),
            _ => {}
        }
        fed.run(&format!("DELETE FROM items WHERE {these} AND id % 10 = 1")).await;
        fed.run(&format!("INSERT INTO items VALUES {}", new.join(", "))).await;
        join_all(keys[..3].iter().map(|&id| shop.price_in(&prices, id))).await;
    }
    fed.catch_up().await;
    assert_eq!((kills, counters(feed.as_ref().unwrap()).1), (5, 0));

    let stored = HashMap::<_, _>::from_iter(shop.sql.pairs("SELECT id, price FROM items").await);
    assert!(KEYS.into_iter().all(|id| stored.get(&id) != Some(&0)));
    for keys in rounds() {
        for (id, price) in prices.get_many(&keys).await {
            assert_eq!(Some(&price), stored.get(&id), "item {id}");
        }
    }
}

async fn a_transaction_of_a_million_rows_runs_in_bounded_memory(kind: Kind) {
    let _shared = BINLOG.read().await;
    let fed = Fed::open(kind).await;
    let feed = Mortal::start("feed", &fed.shop, &fed.redis.url());
    let peak_kib = || {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", feed.process.id())).unwrap();
        let peak = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next();
        peak.unwrap().parse::<u64>().unwrap()
    };
    let insert = async |count, after: u64| {
        let series = fed.shop.sql.series(count);
        fed.run(&format!("INSERT INTO items SELECT seq + 9 + {after}, 0 FROM {series}")).await;
        until("every key is evicted", async || counters(&feed).0 >= after + count).await;
    };
    insert(20_000, 0).await;
    let before = peak_kib();
    insert(1_000_000, 20_000).await;

    println!("peak memory: {before} KiB after 20,000 rows, {} KiB after a million", peak_kib());
    // Keeping as much as a pointer and a length for each row would take more.
    assert!(peak_kib() - before < 15_000);
    assert_eq!(counters(&feed).1, 1, "only the start clears");
}

async fn a_frozen_leader_is_replaced(kind: Kind) {
    let _alone = BINLOG.write().await;
    let fed = Fed::open(kind).await;
    let leader = Mortal::start("feed", &fed.shop, &fed.redis.url());
    let standby = fed.try_start(fed.feed(&fed.prices)).await.unwrap();
    fed.warm().await;

    leader.process.signal("STOP");
    fed.reprice(1).await;
    evicted(&fed.prices, 1).await;
    assert_eq!((fed.prices.get(&2).await, standby.status().clears), (Some(10), 0));
}
