use std::time::Duration;

use super::{Count, Telemetry};

/// One cache's counters on this instance, since its first use.
///
/// Every lookup counts once, as a local, Redis or stale hit, as filtered, or as a miss.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct CacheStats {
    /// The cache's name.
    pub name: &'static str,
    /// Lookups answered in the process.
    pub local_hits: u64,
    /// Lookups answered by Redis.
    pub redis_hits: u64,
    /// Lookups answered with an entry that was being reloaded.
    pub stale_hits: u64,
    /// Lookups that the Bloom filter answered with `None`.
    pub filtered: u64,
    /// Lookups that no tier could answer.
    pub misses: u64,
    /// Misses answered by another caller's load.
    pub shared_loads: u64,
    /// Runs of a loader. A batch is one.
    pub loads: u64,
    /// Loads that returned an error or were turned away by a breaker.
    pub failed_loads: u64,
    /// Time spent in loads that finished.
    pub load_time: Duration,
    /// Loaded values that were not stored because a write came between.
    pub rejected_fills: u64,
    /// Keys and values that could not be encoded or decoded, or were too large.
    pub codec_errors: u64,
    /// Hits that were compared with a run of their function; see [`audit`](crate::Cache::audit).
    pub audited: u64,
    /// Those that differed although no write was reported.
    pub stale: u64,
    /// Evictions by cause.
    pub evictions: Evictions,
    /// Entries in the process. Expired and cleared ones count until they are swept, within a second.
    pub entries: u64,
    /// Writes that Redis has not acknowledged.
    pub undelivered_writes: u64,
    /// The size of the Bloom filter; zero if there is none or it needs a rebuild.
    pub filter_bytes: u64,
}

/// Evictions by cause.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Evictions {
    /// Keys that this instance evicted.
    pub writes: u64,
    /// Local copies dropped for a write made elsewhere.
    pub remote_writes: u64,
    /// Times that every local copy was dropped, for a clear or a gap in the bus.
    pub clears: u64,
    /// Local copies that expired.
    pub expired: u64,
    /// Local copies that did not fit.
    pub capacity: u64,
}

impl CacheStats {
    pub(crate) fn new(name: &'static str, telemetry: &Telemetry) -> Self {
        let total = |count| telemetry.total(count);
        Self {
            name,
            local_hits: total(Count::LocalHits),
            redis_hits: total(Count::RedisHits),
            stale_hits: total(Count::StaleHits),
            filtered: total(Count::Filtered),
            misses: total(Count::Misses),
            shared_loads: total(Count::SharedLoads),
            loads: total(Count::Loads),
            failed_loads: total(Count::FailedLoads),
            load_time: Duration::from_nanos(total(Count::LoadNanos)),
            rejected_fills: total(Count::RejectedFills),
            codec_errors: total(Count::CodecErrors),
            audited: total(Count::Audited),
            stale: total(Count::Stale),
            evictions: Evictions {
                writes: total(Count::Writes),
                remote_writes: total(Count::RemoteWrites),
                clears: total(Count::Clears),
                expired: total(Count::Expiries),
                capacity: total(Count::Displacements),
            },
            ..Self::default()
        }
    }

    /// Lookups that were not misses.
    pub fn hits(&self) -> u64 {
        self.local_hits + self.redis_hits + self.stale_hits + self.filtered
    }

    /// The share of lookups that were hits, from 0 to 1; 0 before the first lookup.
    pub fn hit_rate(&self) -> f64 {
        self.hits() as f64 / (self.hits() + self.misses).max(1) as f64
    }
}

/// Whether this instance hears of other instances' writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BusState {
    /// The manager has no Redis.
    #[default]
    InProcess,
    /// Every primary is in use.
    Connected,
    /// Some primaries of a cluster are out, or one has only just come back, or is too full to
    /// take a subscription.
    Degraded,
    /// No primary answers.
    Disconnected,
}

/// A manager's state on this instance.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ManagerStats {
    /// Every cache that has been used, by name.
    pub caches: Vec<CacheStats>,
    /// Writes that Redis has not acknowledged, over all caches.
    pub undelivered_writes: u64,
    /// Redis operations and connection attempts that failed.
    pub store_errors: u64,
    /// The latest such failure.
    pub last_store_error: Option<String>,
    /// The state of the invalidation bus.
    pub bus: BusState,
    /// Bytes in use on all primaries at the last heartbeat; `None` without `INFO`.
    pub redis_used_memory: Option<u64>,
    /// Keys that the primaries dropped for lack of memory; `None` without `INFO`.
    pub redis_evicted_keys: Option<u64>,
}

/// How a `TrackedPool` is following its database's log, on this instance.
#[cfg(feature = "_tracking")]
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TrackingStats {
    /// The time since the log was last known to be fully delivered. A cache serves no tracked
    /// value while this is over its `max_staleness`.
    pub lag: std::time::Duration,
    /// The room that the log takes in the database, as of the last few seconds.
    pub log_bytes: u64,
    /// The names of rows, columns and tables that the log has brought.
    pub evictions: u64,
    /// How often all tracked values were ended: for a change of schema, a restart of the database,
    /// or a gap in the log. A reload of the server's settings ends them twice, a second apart.
    pub resets: u64,
    /// The latest failure to read the log, kept after it can be read again.
    pub last_error: Option<String>,
}

/// Whether a [`Breaker`](crate::Breaker) lets calls through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BreakerState {
    /// Calls go through.
    Closed,
    /// Calls are rejected.
    Open,
    /// One trial call decides between the other two states.
    HalfOpen,
}

/// A snapshot of a [`Breaker`](crate::Breaker).
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct BreakerStats {
    /// The breaker's name.
    pub name: &'static str,
    /// Whether it lets calls through.
    pub state: BreakerState,
    /// Calls that are running, nested ones included.
    pub running: u64,
    /// Calls that are waiting to start.
    pub queued: u64,
    /// Calls that gave `Ok`, or an error that does not count.
    pub succeeded: u64,
    /// Calls that gave an error that counts.
    pub failed: u64,
    /// Calls that were cancelled at the timeout.
    pub timed_out: u64,
    /// Calls that never started because the breaker was open.
    pub rejected_open: u64,
    /// Calls that never started because the queue was full or too slow.
    pub rejected_busy: u64,
    /// How often the breaker has opened, failed trials included.
    pub times_opened: u64,
}
