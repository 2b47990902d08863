//! What a busy service meets all day, and an idle benchmark does not.

use std::hint::black_box;
use std::pin::Pin;
use std::time::{Duration, Instant};

use aftercommit::{Cache, CacheManager, Tag, cache_evict, cacheable, depends_on};
use aftercommit_tests::Redis;
use sqlx::{Connection, SqliteConnection, SqlitePool};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::measure::{TIMEOUT, TTL, cpu_time, interleaved, resident_mb, table, zipf};

type Numbers = Cache<u64, u64>;

static ROWS: Numbers = Cache::new("touched").ttl(TTL);

#[cacheable(ROWS)]
async fn row(key: u64) -> u64 {
    key
}

#[cache_evict(ROWS, key = key, after_commit)]
async fn change_row(connection: &mut SqliteConnection, key: u64) -> sqlx::Result<()> {
    connection.ping().await
}

/// Nanoseconds for a hit, alone and while a transaction that has evicted another key is open.
async fn hits_beside_a_transaction() -> anyhow::Result<Vec<f64>> {
    let trace: Vec<_> = zipf(1_000, 1).take(1_000_000).collect();
    let pool = SqlitePool::connect("sqlite::memory:").await?;
    let open = async |pool: SqlitePool| {
        let mut tx = aftercommit::begin(&pool).await?;
        change_row(&mut tx, u64::MAX).await?;
        anyhow::Ok(tx)
    };
    let sample = async |is_open: usize| {
        let mut transaction = None;
        if is_open == 1 {
            transaction = Some(tokio::spawn(open(pool.clone())).await.unwrap().unwrap());
        }
        let began = Instant::now();
        for key in &trace {
            black_box(row(black_box(*key)).await);
        }
        let each = began.elapsed().as_nanos() as f64 / trace.len() as f64;
        if let Some(transaction) = transaction {
            transaction.commit().await.unwrap();
        }
        each
    };
    Ok(interleaved(2, 11, sample).await)
}

/// Milliseconds of CPU for this many loads, which all wait for one inner load.
async fn waiting_loads(count: u64) -> f64 {
    let manager = CacheManager::builder().build().await.unwrap();
    let outer = Numbers::new("outer").managed_by(&manager);
    let inner = Numbers::new("inner").managed_by(&manager);
    let (open, gate) = watch::channel(false);
    let before = cpu_time();
    let mut loads = JoinSet::new();
    for key in 0..count {
        let (outer, inner, mut gate) = (outer.clone(), inner.clone(), gate.clone());
        loads.spawn(async move {
            let slow = async move || u64::from(gate.wait_for(|is_open| *is_open).await.is_ok());
            outer.get_or_load(&key, async move || inner.get_or_load(&0, slow).await).await
        });
    }
    while outer.stats().loads < count {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    open.send_replace(true);
    loads.join_all().await;
    (cpu_time() - before) * 1e3
}

/// The share of a core beside a large cache, without and with five evictions a second elsewhere.
async fn idle_share() -> anyhow::Result<Vec<f64>> {
    let [own, other] =
        [CacheManager::builder().build().await?, CacheManager::builder().build().await?];
    let large = Numbers::new("large").capacity(400_000).managed_by(&own);
    for key in 0..300_000 {
        large.get_or_load(&key, async || key).await;
    }
    let small = Numbers::new("small").managed_by(&other);
    let tag = Tag::<u64>::new("tag").managed_by(&other);
    let sample = async |evicts: usize| {
        let (began, before) = (Instant::now(), cpu_time());
        for _ in 0..10 {
            let load = async || {
                depends_on(&tag, &1);
                1
            };
            small.get_or_load(&1, load).await;
            if evicts == 1 {
                tag.evict(&1).await;
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        100.0 * (cpu_time() - before) / began.elapsed().as_secs_f64()
    };
    Ok(interleaved(2, 3, sample).await)
}

/// How many commands a new Redis runs for `work`, those of its scripts included.
async fn commands(work: impl AsyncFnOnce(&CacheManager)) -> f64 {
    let redis = Redis::start();
    let manager =
        CacheManager::builder().redis(redis.url()).timeout(TIMEOUT).build().await.unwrap();
    let count = || redis.command_stats().values().sum::<u64>();
    let before = count();
    work(&manager).await;
    (count() - before) as f64
}

async fn first_strict_reads(manager: &CacheManager, caches: u64) {
    let declare = |nth| Numbers::new(format!("strict{nth}").leak()).strict().managed_by(manager);
    for cache in &Vec::from_iter((0..caches).map(declare)) {
        cache.get_or_load(&1, async || 1).await;
    }
}

fn nested(cache: &Numbers, depth: u64) -> Pin<Box<dyn Future<Output = u64> + '_>> {
    let load = async move || if depth == 1 { 1 } else { nested(cache, depth - 1).await + 1 };
    Box::pin(async move { cache.get_or_load(&depth, load).await })
}

/// The most memory, in MB, that is taken besides the value itself while it is refused.
async fn refusing(megabytes: usize) -> f64 {
    let cache = Cache::<u64, String>::new("refused");
    let mut with_value = 0.0;
    let load = async || {
        let value = "x".repeat(megabytes * 1_000_000);
        with_value = resident_mb();
        value
    };
    let (done, is_done) = watch::channel(());
    let watcher = std::thread::spawn(move || {
        let mut most = 0_f64;
        while is_done.has_changed().is_ok() {
            most = most.max(resident_mb());
        }
        most
    });
    let value = cache.get_or_load(&1, load).await;
    drop(done);
    let most = watcher.join().expect("no panic").max(resident_mb());
    drop(value);
    most - with_value
}

pub async fn run() -> anyhow::Result<()> {
    table("In a busy service", &["", "First", "Second", "Ratio"]);
    let row = |what: &str, costs: &[f64]| {
        println!("| {what} | {:.1} | {:.1} | {:.2}x |", costs[0], costs[1], costs[1] / costs[0]);
    };
    row("A hit, alone and beside an open transaction, ns", &hits_beside_a_transaction().await?);
    let waiting = interleaved(2, 5, async |size| waiting_loads([1_000, 10_000][size]).await).await;
    row("1,000 and 10,000 loads wait for one, ms of CPU", &waiting);
    row("Idle, and evicting on another manager, % of a core", &idle_share().await?);
    let strict = async |size: usize| {
        commands(async |manager| first_strict_reads(manager, [100, 1_000][size]).await).await
    };
    row("First reads of 100 and 1,000 strict caches, commands", &interleaved(2, 3, strict).await);
    let deep = async |size: usize| {
        let read = async |manager: &CacheManager| {
            nested(&Numbers::new("nested").managed_by(manager), [10, 100][size]).await;
        };
        commands(read).await
    };
    row("Calls nested 10 and 100 deep, commands", &interleaved(2, 3, deep).await);
    println!("\n- refusing a value of 200 MB: {:.0} MB more", refusing(200).await);
    Ok(())
}
