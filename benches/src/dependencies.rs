//! What dependencies add to a hit, to a write and to a batch.

use std::collections::HashMap;
use std::hint::black_box;
use std::time::{Duration, Instant};

use aftercommit::{Cache, Tag, cacheable, depends_on};

use crate::measure::{TTL, interleaved, ratio, table, zipf};

const KEYS: u64 = 1_000;
const CALLS: usize = 1_000_000;
const DEPENDENTS: [u64; 2] = [1, 100_000];
const BATCHES: [u64; 2] = [100, 1_000];

static SOURCE: Tag<u64> = Tag::new("source");
static ROW: Tag<u64> = Tag::new("row");
static VALUES: [Cache<u64, u64>; 2] = [Cache::new("plain").ttl(TTL), Cache::new("made").ttl(TTL)];
static MANY: Cache<u64, u64> = Cache::new("many").capacity(200_000);
static TAGGED: Cache<u64, u64> = Cache::new("tagged");

#[cacheable(VALUES[which], key = key, skip(which))]
async fn value(which: usize, key: u64) -> u64 {
    (0..which as u64 * 100).for_each(|part| depends_on(&SOURCE, &(key * 100 + part)));
    key
}

#[cacheable(MANY, keys = ids)]
async fn many(ids: Vec<u64>) -> HashMap<u64, u64> {
    depends_on(&SOURCE, &u64::MAX);
    ids.into_iter().map(|id| (id, id)).collect()
}

#[cacheable(TAGGED, keys = ids)]
async fn tagged(ids: &[u64]) -> HashMap<u64, u64> {
    ids.iter().for_each(|id| depends_on(&ROW, id));
    ids.iter().map(|id| (*id, *id)).collect()
}

async fn seconds(work: impl Future) -> f64 {
    let began = Instant::now();
    work.await;
    began.elapsed().as_secs_f64()
}

async fn hits(trace: &[u64]) -> Vec<f64> {
    let read = async |which| {
        for key in trace {
            black_box(value(which, black_box(*key)).await);
        }
    };
    interleaved(2, 15, async |which| seconds(read(which)).await * 1e9 / CALLS as f64).await
}

pub async fn run() -> anyhow::Result<()> {
    let trace: Vec<_> = zipf(KEYS, 1).take(CALLS).collect();
    let quiet = hits(&trace).await;
    let writer = tokio::spawn(async {
        let mut each = tokio::time::interval(Duration::from_millis(1));
        for key in KEYS * 100.. {
            each.tick().await;
            SOURCE.evict(&key).await;
        }
    });
    let busy = hits(&trace).await;
    writer.abort();
    anyhow::ensure!(VALUES.iter().all(|it| it.stats().loads == KEYS), "a timed call missed");

    let evictions = interleaved(2, 5, async |size| {
        many((0..DEPENDENTS[size]).collect()).await;
        // Lets Redis and the caches of the processor settle alike after either fill.
        tokio::time::sleep(Duration::from_millis(50)).await;
        SOURCE.evict(&(u64::MAX - 1)).await;
        seconds(SOURCE.evict(&u64::MAX)).await * 1e3
    })
    .await;
    let batches = interleaved(2, 5, async |size| {
        TAGGED.clear().await;
        seconds(tagged(&(0..BATCHES[size]).collect::<Vec<_>>())).await * 1e3
    })
    .await;

    table("Dependencies", &["", "Few", "Many"]);
    for (what, times) in [
        ("A local hit with 0 and 100 dependencies, ns", &quiet),
        ("The same during 1,000 unrelated writes a second, ns", &busy),
        ("Evicting a source with 1 and 100,000 dependents, ms", &evictions),
        ("Loading 100 and 1,000 ids with a tag for each, ms", &batches),
    ] {
        println!("| {what} | {:.2} | {:.2} |", times[0], times[1]);
    }
    println!();
    ratio("a hit with 100 dependencies", quiet[1] / quiet[0]);
    ratio("the same during writes", busy[1] / busy[0]);
    ratio("a batch of ten times the ids and tags", batches[1] / batches[0]);
    Ok(())
}
