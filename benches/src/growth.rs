//! How the cost of a commit and of a clear grows.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Instant;

use aftercommit::{Cache, CommitGuard, cacheable};

use crate::measure::{interleaved, ratio, table};

const COMMITS: [u64; 3] = [1, 1_000, 10_000];
const CLEARS: [u64; 2] = [100, 100_000];

static ROWS: Cache<u64, u64> = Cache::new("rows").capacity(100_000);

#[cacheable(ROWS, keys = ids)]
async fn rows(ids: Vec<u64>) -> HashMap<u64, u64> {
    ids.into_iter().map(|id| (id, id)).collect()
}

/// Puts the keys in both tiers.
async fn fill(keys: u64) {
    rows((0..keys).collect()).await;
}

async fn millis(work: impl Future) -> f64 {
    let began = Instant::now();
    work.await;
    began.elapsed().as_secs_f64() * 1e3
}

async fn commit(keys: u64) -> f64 {
    fill(keys).await;
    let guard = CommitGuard::new();
    millis(async {
        for key in 0..keys {
            guard.scope(ROWS.after_commit().evict(&key)).await;
        }
        guard.commit(async { Ok::<_, Infallible>(()) }).await
    })
    .await
}

async fn clear(keys: u64) -> f64 {
    fill(keys).await;
    // Lets Redis and the caches of the processor settle alike after either fill.
    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    ROWS.evict(&u64::MAX).await;
    millis(ROWS.clear()).await
}

pub async fn run() -> anyhow::Result<()> {
    table("Growth", &["", "ms"]);
    let commits = interleaved(COMMITS.len(), 11, async |size| commit(COMMITS[size]).await).await;
    COMMITS
        .iter()
        .zip(&commits)
        .for_each(|(keys, time)| println!("| a commit of {keys} | {time:.2} |"));
    let clears = interleaved(CLEARS.len(), 7, async |size| clear(CLEARS[size]).await).await;
    CLEARS
        .iter()
        .zip(&clears)
        .for_each(|(keys, time)| println!("| a clear of {keys} | {time:.2} |"));
    println!();
    ratio("a commit of ten times the keys", commits[2] / commits[1]);
    ratio("a clear of a thousand times the entries", clears[1] / clears[0]);
    Ok(())
}
