//! A hit in the process, on one thread and on two.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use aftercommit::{Cache, cacheable};
use aftercommit_tests::Redis;
use cached::macros::{cached, concurrent_cached};

use crate::chart::Bar;
use crate::measure::{TTL, interleaved, ratio, table, zipf};
use crate::peers::{MokaAndRedis, MultiTier};

const KEYS: u64 = 10_000;
const CALLS: usize = 200_000;
const ROUNDS: usize = 15;

static LOADS: AtomicU64 = AtomicU64::new(0);
// Twice the keys, here and for every peer, so that no shard of theirs overflows.
static SQUARES: Cache<u64, u64> = Cache::new("squares").ttl(TTL).capacity(20_000);

fn load(key: u64) -> u64 {
    LOADS.fetch_add(1, Relaxed);
    key * key
}

#[cacheable(SQUARES)]
async fn ours(key: u64) -> u64 {
    load(key)
}

/// A share so small that no run is sampled, which leaves what an audit costs the other hits.
static AUDITED: Cache<u64, u64> = Cache::new("audited").ttl(TTL).capacity(20_000).audit(1e-12);

#[cacheable(AUDITED)]
async fn audited(key: u64) -> u64 {
    load(key)
}

static STRICT: Cache<u64, u64> = Cache::new("strict").ttl(TTL).capacity(20_000).strict();

#[cacheable(STRICT)]
async fn strict(key: u64) -> u64 {
    load(key)
}

#[cached(max_size = 20_000, ttl_secs = 600)]
async fn cached_async(key: u64) -> u64 {
    load(key)
}

#[cached(max_size = 20_000, ttl_secs = 600)]
fn cached_blocking(key: u64) -> u64 {
    load(key)
}

#[concurrent_cached(max_size = 20_000, ttl_secs = 600)]
async fn sharded_async(key: u64) -> u64 {
    load(key)
}

#[concurrent_cached(max_size = 20_000, ttl_secs = 600)]
fn sharded_blocking(key: u64) -> u64 {
    load(key)
}

/// Nanoseconds per call, with a thread for each trace.
type Timer<'a> = Box<dyn Fn(&[Vec<u64>]) -> f64 + 'a>;

fn timer<'a>(get: impl AsyncFn(u64) -> u64 + Sync + 'a) -> Timer<'a> {
    let runtime = tokio::runtime::Handle::current();
    Box::new(move |traces| {
        let start = Barrier::new(traces.len());
        let time = |trace: &Vec<u64>| {
            let read = async || {
                for key in trace {
                    black_box(get(black_box(*key)).await);
                }
            };
            // The last subject has pushed this one out of the processor's caches.
            runtime.block_on(read());
            start.wait();
            let began = Instant::now();
            runtime.block_on(read());
            began.elapsed().as_nanos() as f64 / trace.len() as f64
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = traces.iter().map(|trace| scope.spawn(|| time(trace))).collect();
            threads.into_iter().map(|thread| thread.join().expect("no panic")).sum::<f64>()
                / traces.len() as f64
        })
    })
}

static WRITTEN: Cache<u64, u64> = Cache::local("written").ttl(TTL).capacity(20_000);

#[cacheable(WRITTEN)]
async fn written(key: u64) -> u64 {
    load(key)
}

/// One call in a hundred first evicts its key, and so loads it again. Neither side has Redis.
async fn beside_writes(traces: &[Vec<u64>]) {
    const EVICT: u64 = 1 << 63;
    let mark = |(nth, key): (usize, &u64)| if nth % 100 == 0 { key | EVICT } else { *key };
    let traces: Vec<_> =
        traces.iter().map(|it| it.iter().enumerate().map(mark).collect()).collect();

    let ours = timer(async |call| {
        let key = call & !EVICT;
        if call != key {
            WRITTEN.evict(&key).await;
        }
        written(key).await
    });
    let moka = moka::sync::Cache::builder().max_capacity(2 * KEYS).time_to_live(TTL).build();
    let theirs = timer(async |call| {
        let key = call & !EVICT;
        if call != key {
            moka.invalidate(&key);
        }
        moka.get(&key).unwrap_or_else(|| moka.get_with(key, || load(key)))
    });
    let subjects = [ours, theirs];
    let times = interleaved(2, ROUNDS, async |subject| subjects[subject](&traces)).await;
    let what = format!("moka beside 1% writes, 2 threads ({:.0} and {:.0} ns)", times[1], times[0]);
    ratio(&what, times[1] / times[0]);
}

pub async fn run(redis: &Redis) -> anyhow::Result<Vec<Bar>> {
    let moka = moka::sync::Cache::builder().max_capacity(2 * KEYS).time_to_live(TTL).build();
    let quick = quick_cache::sync::Cache::new(2 * KEYS as usize);
    let (tiers, by_hand) =
        (MultiTier::connect(&redis.url()).await?, MokaAndRedis::connect(&redis.url()).await?);
    let names: Vec<_> = (0..KEYS).map(|key| format!("square:{key}")).collect();
    let subjects = [
        ("aftercommit", timer(ours)),
        ("`#[cached]`, async", timer(cached_async)),
        ("`#[cached]`, not async", timer(async |key| cached_blocking(key))),
        ("`#[concurrent_cached]`, async", timer(sharded_async)),
        ("`#[concurrent_cached]`, not async", timer(async |key| sharded_blocking(key))),
        (
            "moka sync",
            timer(async |key| moka.get(&key).unwrap_or_else(|| moka.get_with(key, || load(key)))),
        ),
        (
            "quick_cache (no TTL)",
            timer(async |key| {
                quick.get(&key).unwrap_or_else(|| {
                    let value = load(key);
                    quick.insert(key, value);
                    value
                })
            }),
        ),
        ("moka and Redis by hand", timer(async |key| by_hand.get(key, async { load(key) }).await)),
        (
            "multi-tier-cache",
            timer(async |key| tiers.get(&names[key as usize], async { load(key) }).await),
        ),
        ("aftercommit, with the audit on", timer(audited)),
        ("aftercommit, strict", timer(strict)),
    ];
    for (_, time) in &subjects {
        time(&[(0..KEYS).collect()]);
    }

    let traces = [1, 2].map(|seed| zipf(KEYS, seed).take(CALLS).collect::<Vec<_>>());
    let loads = LOADS.load(Relaxed);
    let one =
        interleaved(subjects.len(), ROUNDS, async |subject| subjects[subject].1(&traces[..1]))
            .await;
    let two =
        interleaved(subjects.len(), ROUNDS, async |subject| subjects[subject].1(&traces)).await;
    anyhow::ensure!(LOADS.load(Relaxed) == loads, "a timed call missed");

    table("A hit in the process", &["ns per call", "1 thread", "2 threads"]);
    for (subject, (name, _)) in subjects.iter().enumerate() {
        println!("| {name} | {:.0} | {:.0} |", one[subject], two[subject]);
    }
    println!();
    let best_cached = |times: &[f64]| times[1..5].iter().copied().fold(f64::MAX, f64::min);
    ratio("the fastest `cached`, 1 thread", best_cached(&one) / one[0]);
    ratio("the fastest `cached`, 2 threads", best_cached(&two) / two[0]);
    beside_writes(&traces).await;

    let mut bars = vec![
        Bar::ours(subjects[0].0, one[0]),
        Bar::peer("cached (fastest form)", best_cached(&one)),
    ];
    bars.extend((5..9).map(|subject| Bar::peer(subjects[subject].0, one[subject])));
    Ok(bars)
}
