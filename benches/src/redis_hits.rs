//! A hit in Redis, beside a hand-written `GET` and decode.

use std::hint::black_box;
use std::time::Instant;

use aftercommit::{Cache, cacheable};
use aftercommit_tests::Redis;
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use crate::measure::{TTL, cpu_time, interleaved, median, ratio, table};

const KEYS: u64 = 10_000;
const ROUNDS: usize = 31;

static BOOKS: Cache<u64, Book> =
    Cache::new("books").ttl(TTL).max_staleness(std::time::Duration::ZERO);

#[derive(Clone, Serialize, Deserialize)]
struct Book {
    id: u64,
    title: String,
    blurb: String,
    copies: u32,
}

/// About 200 bytes once encoded.
fn book(id: u64) -> Book {
    Book { id, title: "t".repeat(40), blurb: "b".repeat(130), copies: 3 }
}

#[cacheable(BOOKS)]
async fn ours(id: u64) -> Book {
    book(id)
}

async fn by_hand(redis: &mut MultiplexedConnection, id: u64) -> Book {
    let bytes: Vec<u8> = redis.get(format!("hand:books:{id}")).await.expect("GET");
    rmp_serde::from_slice(&bytes).expect("a book")
}

#[derive(Clone, Copy)]
enum Way {
    Attribute,
    Get,
    ByHand,
}

/// Reads per second. No two tasks read the same key.
async fn rate(way: Way, redis: &MultiplexedConnection, tasks: u64, each: u64) -> f64 {
    let began = Instant::now();
    let task = |task| {
        let mut redis = redis.clone();
        async move {
            for id in (task..KEYS).step_by(tasks as usize).cycle().take(each as usize) {
                black_box(match way {
                    Way::Attribute => ours(id).await,
                    Way::Get => BOOKS.get(&id).await.expect("a hit"),
                    Way::ByHand => by_hand(&mut redis, id).await,
                });
            }
        }
    };
    (0..tasks).map(task).collect::<JoinSet<_>>().join_all().await;
    (tasks * each) as f64 / began.elapsed().as_secs_f64()
}

/// Of one way: reads a second, and microseconds of this process's time for each.
struct Cost {
    rate: f64,
    cpu: f64,
}

/// The cost of each way, on the runtime that this runs on.
async fn compare(url: String, tasks: u64, each: u64) -> anyhow::Result<Vec<Cost>> {
    let redis = crate::peers::connect(&url).await?;
    let ways = [Way::Attribute, Way::Get, Way::ByHand];
    let mut cpu = ways.map(|_| Vec::new());
    let sample = async |way: usize| {
        let before = cpu_time();
        let rate = rate(ways[way], &redis, tasks, each).await;
        cpu[way].push((cpu_time() - before) * 1e6 / (tasks * each) as f64);
        rate
    };
    let rates = interleaved(ways.len(), ROUNDS, sample).await;
    Ok(rates.into_iter().zip(cpu).map(|(rate, cpu)| Cost { rate, cpu: median(cpu) }).collect())
}

pub async fn run(redis: &Redis) -> anyhow::Result<()> {
    let mut connection = crate::peers::connect(&redis.url()).await?;
    for id in 0..KEYS {
        ours(id).await;
        let bytes = rmp_serde::to_vec_named(&book(id))?;
        connection.set_ex::<_, _, ()>(format!("hand:books:{id}"), bytes, TTL.as_secs()).await?;
    }
    table(
        "A hit in Redis",
        &["Reads a second, and µs of CPU each", "`#[cacheable]`", "`get`", "hand-written"],
    );
    let mut ratios = Vec::new();
    // Redis runs on this machine too, so on two cores a second worker competes with it.
    for workers in [1, 2] {
        for (tasks, each) in [(1, 1_000), (64, 400)] {
            let url = redis.url();
            let on_own_runtime = move || {
                let mut runtime = tokio::runtime::Builder::new_multi_thread();
                runtime
                    .worker_threads(workers)
                    .enable_all()
                    .build()?
                    .block_on(compare(url, tasks, each))
            };
            let costs = match tokio::runtime::Handle::current().metrics().num_workers() {
                // That of `#[tokio::main]`.
                own if own == workers => compare(redis.url(), tasks, each).await?,
                _ => tokio::task::spawn_blocking(on_own_runtime).await??,
            };
            let case = format!("tasks: {tasks}, worker threads: {workers}");
            let cell = |Cost { rate, cpu }: &Cost| format!(" {rate:.0}, {cpu:.1} |");
            println!("| {case} |{}", costs.iter().map(cell).collect::<String>());
            ratios.push((format!("the rate, {case}"), costs[0].rate / costs[2].rate));
            ratios.push((format!("the CPU, {case}"), costs[0].cpu / costs[2].cpu));
        }
    }
    anyhow::ensure!(BOOKS.stats().loads == KEYS, "a timed call missed");
    println!();
    for (what, times) in ratios {
        ratio(&what, times);
    }
    Ok(())
}
