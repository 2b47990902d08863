//! Resident memory, of a process that does nothing else.

use std::process::Command;

use aftercommit::Cache;
use anyhow::Context;
use clap::ValueEnum;

use crate::measure::{TTL, ratio, table};

/// Hash tables grow in steps, so one size alone could flatter either side.
const SIZES: [u64; 4] = [400_000, 600_000, 800_000, 1_000_000];
const CHURNED: [u64; 3] = [1_000_000, 5_000_000, 10_000_000];
const CHURN_CAPACITY: u64 = 100_000;

#[derive(Clone, Copy, ValueEnum)]
pub enum Subject {
    Ours,
    Moka,
    Churn,
}

fn resident() -> anyhow::Result<usize> {
    Ok(memory_stats::memory_stats().context("this system does not report memory use")?.physical_mem)
}

/// Prints the growth in bytes after each number of keys.
pub async fn weigh(subject: Subject) -> anyhow::Result<()> {
    let (capacity, stops) = match subject {
        Subject::Churn => (CHURN_CAPACITY, &CHURNED[..]),
        _ => (SIZES[SIZES.len() - 1], &SIZES[..]),
    };
    let ours: Cache<u64, u64> = Cache::local("weighed").capacity(capacity);
    let moka = moka::sync::Cache::builder().max_capacity(capacity).time_to_live(TTL).build();
    ours.get(&0).await;
    let (before, mut next) = (resident()?, 0);
    for stop in stops {
        for key in next..*stop {
            if let Subject::Moka = subject {
                moka.insert(key, key);
            } else {
                ours.get_or_load(&key, async || key).await;
            }
        }
        next = *stop;
        moka.run_pending_tasks();
        anyhow::ensure!(
            ours.stats().entries + moka.entry_count() == capacity.min(*stop),
            "entries are missing"
        );
        println!("{}", resident()?.saturating_sub(before));
    }
    Ok(())
}

fn growth(subject: &str) -> anyhow::Result<Vec<f64>> {
    let output = Command::new(std::env::current_exe()?).args(["--weigh", subject]).output()?;
    anyhow::ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout)?.lines().map(|line| Ok(line.parse()?)).collect()
}

pub fn run() -> anyhow::Result<()> {
    table("Memory", &["Bytes per entry", "aftercommit", "moka"]);
    let mut worst = 0_f64;
    for ((size, ours), moka) in SIZES.iter().zip(growth("ours")?).zip(growth("moka")?) {
        println!("| {size} entries | {:.0} | {:.0} |", ours / *size as f64, moka / *size as f64);
        worst = worst.max(ours / moka);
    }
    println!();
    ratio("the most beside moka", worst);
    let churn = growth("churn")?;
    let sizes: Vec<_> = CHURNED
        .iter()
        .zip(&churn)
        .map(|(keys, bytes)| format!("{:.1} MB after {keys}", bytes / 1e6))
        .collect();
    println!("- distinct keys through a capacity of {CHURN_CAPACITY}: {}", sizes.join(", "));
    Ok(())
}
