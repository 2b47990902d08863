//! What the measurements share.

use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand_distr::{Distribution, Zipf};
use rustix::time::{ClockId, clock_gettime};

pub const TTL: Duration = Duration::from_mins(10);
/// A busy machine must not pass for an outage.
pub const TIMEOUT: Duration = Duration::from_secs(5);

/// Keys below `keys`, the nth in proportion to 1/n.
pub fn zipf(keys: u64, seed: u64) -> impl Iterator<Item = u64> {
    let zipf = Zipf::new(keys as f64, 1.0).expect("there are keys");
    zipf.sample_iter(StdRng::seed_from_u64(seed)).map(|rank| rank as u64 - 1)
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Takes `rounds` samples of each of `subjects` in turn, so that all meet the same noise, and
/// returns their medians.
pub async fn interleaved(
    subjects: usize,
    rounds: usize,
    mut sample: impl AsyncFnMut(usize) -> f64,
) -> Vec<f64> {
    let mut samples = vec![Vec::new(); subjects];
    for round in 0..=rounds {
        for subject in (0..subjects).map(|turn| (turn + round) % subjects) {
            samples[subject].push(sample(subject).await);
        }
    }
    // The first round warms up.
    samples.into_iter().map(|samples| median(samples.into_iter().skip(1))).collect()
}

pub fn table(title: &str, columns: &[&str]) {
    println!(
        "\n## {title}\n\n| {} |\n|---|{}",
        columns.join(" | "),
        "--:|".repeat(columns.len() - 1)
    );
}

pub fn ratio(what: &str, ratio: f64) {
    println!("- {what}: {ratio:.2}x");
}

/// The time that all of this process's threads have run, in seconds.
pub fn cpu_time() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

pub fn resident_mb() -> f64 {
    memory_stats::memory_stats().map_or(f64::NAN, |stats| stats.physical_mem as f64 / 1e6)
}
