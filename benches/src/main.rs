//! Measures aftercommit beside its peers, and prints the tables of docs/performance.md.

mod chart;
mod cliffs;
mod dependencies;
mod growth;
mod hit_ratio;
mod local_hits;
mod measure;
mod memory;
mod overload;
mod peers;
mod redis_cpu;
mod redis_hits;
mod staleness;

use std::path::PathBuf;

use aftercommit::CacheManager;
use aftercommit_tests::Redis;
use clap::{Parser, ValueEnum};

/// Measures aftercommit beside its peers. Needs `redis-server`, which `tests/run` installs.
#[derive(Parser)]
struct Arguments {
    /// What to measure; everything by default.
    parts: Vec<Part>,
    /// Where to draw the chart, if both `local-hits` and `staleness` are measured.
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/performance.svg"), hide_default_value = true)]
    chart: PathBuf,
    /// Memory is measured in a process of its own.
    #[arg(long, hide = true)]
    weigh: Option<memory::Subject>,
    #[arg(long, hide = true)]
    weigh_overload: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    LocalHits,
    RedisHits,
    RedisCpu,
    Staleness,
    HitRatio,
    Memory,
    Growth,
    Dependencies,
    Cliffs,
    Overload,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    if let Some(subject) = arguments.weigh {
        return memory::weigh(subject).await;
    } else if arguments.weigh_overload {
        return overload::memory().await;
    }
    anyhow::ensure!(!cfg!(debug_assertions), "add --release: a debug build's figures mean nothing");
    let wanted = |part| arguments.parts.is_empty() || arguments.parts.contains(&part);
    let redis = Redis::start();
    CacheManager::builder()
        .redis(redis.url())
        .timeout(measure::TIMEOUT)
        .build()
        .await?
        .install()?;

    let hits = if wanted(Part::LocalHits) { Some(local_hits::run(&redis).await?) } else { None };
    if wanted(Part::RedisHits) {
        redis_hits::run(&redis).await?;
    }
    if wanted(Part::RedisCpu) {
        redis_cpu::run(&redis).await?;
    }
    let stale = if wanted(Part::Staleness) { Some(staleness::run().await?) } else { None };
    if wanted(Part::HitRatio) {
        hit_ratio::run().await?;
    }
    if wanted(Part::Memory) {
        memory::run()?;
    }
    if wanted(Part::Growth) {
        growth::run().await?;
    }
    if wanted(Part::Dependencies) {
        dependencies::run().await?;
    }
    if wanted(Part::Cliffs) {
        cliffs::run().await?;
    }
    if wanted(Part::Overload) {
        overload::run().await?;
    }
    if let (Some(hits), Some(stale)) = (hits, stale) {
        chart::draw(&arguments.chart, &hits, &stale)?;
    }
    Ok(())
}
