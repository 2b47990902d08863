//! One task of an instance, and the random choices that its reads and writes share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::sleep;

use super::database::{KEYS, Session};
use super::history::{Recorder, Row, Table, produced_now};
use super::subject::Subject;

/// The keys below this are written most.
pub(super) const HOT: i32 = 4;

/// What the workers of one instance share.
pub(super) struct Shared {
    pub subject: Subject,
    pub recorder: Recorder,
    pub next_write: AtomicI64,
    pub operations: AtomicU64,
    pub stopping: AtomicBool,
    /// The process is to die between its next commit and the release.
    pub doomed: AtomicBool,
}

pub(super) struct Worker {
    pub shared: Arc<Shared>,
    pub session: Session,
    pub random: StdRng,
}

impl Worker {
    pub fn table(&mut self, asking: f64) -> Table {
        match (self.random.random_bool(asking), self.random.random()) {
            (true, _) => Table::Asking,
            (false, true) => Table::Strict,
            (false, false) => Table::Relaxed,
        }
    }

    // Races need keys that are written all the time. A stale value shows only on a key that is
    // then left alone. So half the writes go to a few keys, and the others thin out.
    pub fn key_to_write(&mut self) -> i32 {
        if self.random.random() {
            return self.random.random_range(0..HOT);
        }
        (self.random.random::<f64>().powi(2) * f64::from(KEYS)) as i32
    }

    pub fn key_to_read(&mut self) -> i32 {
        let keys = if self.random.random_bool(0.1) { HOT } else { KEYS };
        self.random.random_range(0..keys)
    }

    pub fn up_to_ms(&mut self, limit: u64) -> Duration {
        Duration::from_micros(self.random.random_range(0..limit * 1000))
    }

    /// Mostly nothing; sometimes long enough for a whole write to overtake.
    pub fn hesitation(&mut self) -> Duration {
        if self.random.random_bool(0.1) { self.up_to_ms(60) } else { Duration::ZERO }
    }
}

pub(super) async fn pause(duration: Duration) {
    if !duration.is_zero() {
        sleep(duration).await;
    }
}

pub(super) async fn hand_over(row: Row, hesitation: Duration) -> Row {
    pause(hesitation).await;
    Row { produced: produced_now(), ..row }
}
