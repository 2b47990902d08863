//! Large values, large commits, pauses and stalls, with the default `timeout`.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use aftercommit::{Cache, CacheManager, CommitGuard};
use aftercommit_tests::{Redis, process};
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::measure::{resident_mb, table};

const MB: usize = 1_000_000;
const SMALL_KEYS: u64 = 1_000;

type Texts = Cache<u64, Arc<str>>;

async fn instance(url: &str) -> anyhow::Result<CacheManager> {
    Ok(CacheManager::builder().redis(url).build().await?)
}

fn texts(manager: &CacheManager, max_staleness: Duration) -> Texts {
    Cache::new("texts").max_staleness(max_staleness).managed_by(manager)
}

fn text(bytes: usize) -> Arc<str> {
    "x".repeat(bytes).into()
}

fn counter(redis: &Redis, name: &str) -> f64 {
    let info: String = redis.command("INFO");
    let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.and_then(|value| value.parse().ok()).unwrap_or(f64::NAN)
}

/// What reads of small, cached values meet while `work` runs.
async fn beside(manager: &CacheManager, max_staleness: Duration, work: impl Future) -> String {
    let small = Cache::<u64, u64>::new("small").max_staleness(max_staleness).managed_by(manager);
    join_all((0..SMALL_KEYS).map(async |key| small.get_or_load(&key, async || key).await)).await;
    let (done, errors) = (Arc::new(AtomicBool::new(false)), manager.stats().store_errors);
    let (cache, stop) = (small.clone(), done.clone());
    let reads = tokio::spawn(async move {
        let (mut count, mut longest) = (0, Duration::ZERO);
        while !stop.load(Relaxed) {
            let began = Instant::now();
            cache.get_or_load(&(count % SMALL_KEYS), async || 0).await;
            (count, longest) = (count + 1, longest.max(began.elapsed()));
            sleep(Duration::from_micros(100)).await;
        }
        (count, longest)
    });
    work.await;
    done.store(true, Relaxed);
    let (count, longest) = reads.await.expect("no panic");
    let (errors, loads) = (manager.stats().store_errors - errors, small.stats().loads - SMALL_KEYS);
    format!("{errors} errors; {loads} loads in {count} small reads, the longest {longest:.0?}")
}

/// The smallest case comes first, so that it cannot hide in memory that another has freed.
pub async fn memory() -> anyhow::Result<()> {
    let manager = CacheManager::builder().build().await?;
    let absent = Cache::<String, u8>::new("absent").capacity(1 << 20).weigher(|_, _| 1);
    let (absent, before) = (absent.managed_by(&manager), resident_mb());
    for key in 0..100_000 {
        absent.get_or_load(&format!("{key:01000}"), async || None::<u8>).await;
    }
    println!(
        "| 100,000 absent keys of 1 KB, a capacity of 1 MiB | {:.0} MB |",
        resident_mb() - before
    );

    let weighed = Texts::new("weighed").capacity(50 * MB as u64).weigher(|_, it| it.len() as u32);
    let (weighed, before, mut most) = (weighed.managed_by(&manager), resident_mb(), 0.0_f64);
    for key in 0..1_000 {
        weighed.put(&key, text(MB)).await;
        most = most.max(resident_mb() - before);
    }
    println!("| 1,000 values of 1 MB through a capacity of 50 MB | at most {most:.0} MB |");

    let (cache, before) = (texts(&manager, Duration::ZERO), resident_mb());
    for _ in 0..30 {
        cache.put(&1, text(33 * MB)).await;
        cache.evict(&1).await;
    }
    println!("| 33 MB put and evicted 30 times | {:.0} MB kept |", resident_mb() - before);
    Ok(())
}

async fn large_values() -> anyhow::Result<()> {
    let (redis, second) = (Redis::start(), Duration::from_secs(1));
    let writer = texts(&instance(&redis.url()).await?, Duration::ZERO);
    for (key, bytes) in [(1, MB), (5, 5 * MB), (8, 8 * MB)] {
        writer.put(&key, text(bytes)).await;
    }
    let reader = texts(&instance(&redis.url()).await?, second);
    let sent = counter(&redis, "total_net_output_bytes");
    let read = |_| {
        let reader = reader.clone();
        tokio::spawn(async move { reader.get(&1).await.is_some() })
    };
    anyhow::ensure!(
        join_all((0..200).map(read)).await.into_iter().all(|hit| hit.is_ok_and(|it| it))
    );
    let fetches = (counter(&redis, "total_net_output_bytes") - sent) / MB as f64;
    println!("| 200 callers read 1 MB | {fetches:.1} fetches |");

    let manager = instance(&redis.url()).await?;
    let (hot, until) = (texts(&manager, Duration::ZERO), Instant::now() + 15 * second);
    let read = async |_| {
        while Instant::now() < until {
            hot.get(&5).await;
        }
    };
    let met = beside(&manager, Duration::ZERO, join_all((0..16).map(read))).await;
    println!("| 16 callers read 5 MB from Redis for 15 s | {} misses; {met} |", hot.stats().misses);

    let link = redis.proxy();
    let manager = instance(&link.url()).await?;
    let slow = texts(&manager, Duration::ZERO);
    link.throttle(12_500_000);
    redis.keys("aftercommit:small:*").chunks(500).for_each(|keys| redis.run(("DEL", keys)));
    let met =
        beside(&manager, Duration::ZERO, async { [slow.get(&8).await, slow.get(&8).await] }).await;
    println!("| 8 MB read twice at 100 Mbit/s | {} misses; {met} |", slow.stats().misses);

    for key in 100..350 {
        writer.put(&key, text(MB)).await;
    }
    redis.run(&["CONFIG", "SET", "slowlog-log-slower-than", "0", "slowlog-max-len", "10000"]);
    commit(&writer, 100..350).await;
    sleep(second).await;
    let log: Vec<Vec<redis::Value>> = redis.command(&["SLOWLOG", "GET", "10000"]);
    let micros = |entry: &Vec<_>| if let redis::Value::Int(micros) = entry[2] { micros } else { 0 };
    let longest = log.iter().map(micros).max().unwrap_or(0) as f64 / 1e3;
    println!(
        "| A commit evicts 250 values of 1 MB | Redis's longest command takes {longest:.0} ms |"
    );

    for key in 1_000..2_000 {
        writer.put(&key, text(200_000)).await;
    }
    let copied = reader.warm_up(1_000..2_000).copy_from_redis().await.found;
    println!("| `copy_from_redis` of 1,000 values of 200 KB | {copied} copied |");
    Ok(())
}

async fn commit(cache: &Texts, keys: std::ops::Range<u64>) {
    let guard = CommitGuard::new();
    for key in keys {
        guard.scope(cache.after_commit().evict(&key)).await;
    }
    let Ok(()) = guard.commit(async { Ok::<_, Infallible>(()) }).await;
}

async fn large_commits() -> anyhow::Result<()> {
    for keys in [10_000, 100_000, 500_000] {
        let redis = Redis::start();
        let (manager, mut took) = (instance(&redis.url()).await?, Duration::ZERO);
        let timed = async {
            let began = Instant::now();
            commit(&texts(&manager, Duration::ZERO), 0..keys).await;
            took = began.elapsed();
        };
        let met = beside(&manager, Duration::ZERO, timed).await;
        println!("| A commit of {keys} keys | {took:.1?}; {met} |");
    }
    Ok(())
}

async fn pauses() -> anyhow::Result<()> {
    let redis = Redis::start();
    let script =
        "for _ in $(seq 15); do kill -STOP $PPID; sleep 0.3; kill -CONT $PPID; sleep 0.4; done";
    let pause = || process::run(std::process::Command::new("sh").args(["-c", script]));
    let paused = async { tokio::task::spawn_blocking(pause).await };
    let met = beside(&instance(&redis.url()).await?, Duration::ZERO, paused).await;
    println!("| The process is stopped for 300 ms, 15 times | {met} |");

    let redis = Redis::start();
    let stall = async {
        redis.freeze();
        sleep(Duration::from_millis(520)).await;
        redis.thaw();
        sleep(Duration::from_secs(3)).await;
    };
    let met = beside(&instance(&redis.url()).await?, Duration::from_secs(1), stall).await;
    println!("| Redis stalls for 520 ms, with local copies | {met} |");
    Ok(())
}

pub async fn run() -> anyhow::Result<()> {
    table("Overload", &["Case", "Result"]);
    let mut alone = std::process::Command::new(std::env::current_exe()?);
    anyhow::ensure!(alone.arg("--weigh-overload").status()?.success());
    large_values().await?;
    large_commits().await?;
    pauses().await
}
