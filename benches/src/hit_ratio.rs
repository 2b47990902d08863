//! How well the local tier chooses what to keep, beside plain moka.

use aftercommit::{Cache, CacheManager};

use crate::measure::{TTL, table, zipf};

const KEYS: u64 = 100_000;
const READS: usize = 2_000_000;

/// Zipf reads, with a scan of keys that never come again in place of every fourth stretch.
fn with_scans() -> Vec<u64> {
    let read = |(nth, key): (u64, u64)| if nth / 20_000 % 4 == 3 { KEYS + nth } else { key };
    (0..).zip(zipf(KEYS, 2)).map(read).take(READS).collect()
}

pub async fn run() -> anyhow::Result<()> {
    table("Hit ratio", &["Trace", "Capacity", "aftercommit", "moka"]);
    for (name, trace) in
        [("zipf", zipf(KEYS, 1).take(READS).collect()), ("zipf with scans", with_scans())]
    {
        for percent in [1, 10] {
            let capacity = KEYS * percent / 100;
            let manager = CacheManager::builder().build().await?;
            let ours: Cache<u64, u64> =
                Cache::local("trace").capacity(capacity).managed_by(&manager);
            let moka =
                moka::sync::Cache::builder().max_capacity(capacity).time_to_live(TTL).build();
            let mut misses = [0, 0];
            for key in trace.iter().copied() {
                let mut miss = |cache: usize| {
                    misses[cache] += 1;
                    key
                };
                ours.get_or_load(&key, async || miss(0)).await;
                moka.get_with(key, || miss(1));
            }
            let [ours, moka] =
                misses.map(|misses| 100.0 - 100.0 * f64::from(misses) / READS as f64);
            println!("| {name} | {percent}% | {ours:.1}% | {moka:.1}% |");
        }
    }
    Ok(())
}
