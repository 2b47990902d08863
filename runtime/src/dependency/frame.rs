//! What a running load or put tells the cached calls inside it, and what they tell it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use foldhash::HashSet;
use parking_lot::Mutex;

use super::collected::{Collected, Untrackable};
use super::{Dependencies, Limit, Slot, Source, Watchlist};
use crate::clock::Tick;
use crate::context;

tokio::task_local! {
    pub(crate) static FRAME: Option<Arc<Frame>>;
}

/// A cache's identity and a key's id, or `None` for all of its keys.
pub(crate) type Making = (usize, Option<u64>);

/// What is known of a replica when a load begins.
#[derive(Default)]
pub(crate) struct Replica {
    /// How far it can be behind. Zero if the cache has none.
    pub(crate) lag: Duration,
    /// It may lack a write to a key that is being loaded.
    pub(crate) lacks_key: bool,
    /// What those keys depended on when they were last loaded.
    pub(crate) former_sources: Vec<Source>,
}

pub(crate) struct Frame {
    parent: Option<Arc<Frame>>,
    /// `None` in `untracked`.
    collected: Option<Collected>,
    /// The keys whose values are being made, sorted.
    making: Vec<Making>,
    /// For a put: its keys, or the generations of a cache whose key is to come from the result.
    written: HashSet<Slot>,
    began: Tick,
    replica: Replica,
    /// The answers that `should_read_primary` has given.
    told_primary: AtomicBool,
    told_replica: AtomicBool,
    limit: Mutex<Limit>,
    /// Something went into the result that must not be cached, such as a fallback.
    spoiled: AtomicBool,
    ended: AtomicBool,
    /// The name of the cache that it loads for.
    cache: OnceLock<&'static str>,
    used_tracked_pool: AtomicBool,
}

impl Frame {
    /// The tokens of the dependencies that it collects will last for `token_life`.
    pub(crate) fn new(
        parent: Option<Arc<Self>>,
        making: Vec<Making>,
        token_life: Duration,
        replica: Replica,
    ) -> Arc<Self> {
        Arc::new(Self::build(parent, making, Some(token_life), replica))
    }

    pub(crate) fn of_put(
        making: Vec<Making>,
        written: HashSet<Slot>,
        token_life: Duration,
    ) -> Arc<Self> {
        let replica = Replica { lacks_key: true, ..Replica::default() };
        let frame = Self::build(Self::current(), making, Some(token_life), replica);
        Arc::new(Self { written, ..frame })
    }

    /// One that passes no dependency and no limit on to its `parent`.
    pub(crate) fn untracked(parent: Arc<Self>) -> Arc<Self> {
        Arc::new(Self::build(Some(parent), Vec::new(), None, Replica::default()))
    }

    fn build(
        parent: Option<Arc<Self>>,
        mut making: Vec<Making>,
        token_life: Option<Duration>,
        replica: Replica,
    ) -> Self {
        making.sort_unstable();
        // The parent will take this frame's tokens over.
        let around = parent.as_ref().and_then(|parent| parent.collected.as_ref());
        let least_life = around.map_or(Duration::ZERO, |around| around.token_life);
        let collected = token_life.map(|life| Collected::new(life.max(least_life)));
        Self {
            parent,
            collected,
            making,
            written: HashSet::default(),
            began: Tick::now(),
            replica,
            told_primary: AtomicBool::new(false),
            told_replica: AtomicBool::new(false),
            limit: Mutex::new(Limit::NONE),
            spoiled: AtomicBool::new(false),
            ended: AtomicBool::new(false),
            cache: OnceLock::new(),
            used_tracked_pool: AtomicBool::new(false),
        }
    }

    /// The innermost frame around the running call. A task that a load has spawned can outlive
    /// the load, and then belongs to whatever load is still running around that one.
    pub(crate) fn current() -> Option<Arc<Self>> {
        let innermost = context::current(&FRAME)?;
        let running = innermost.chain().find(|frame| frame.is_tracked() && !frame.has_ended())?;
        let is_untracked = !innermost.is_tracked();
        Some(if is_untracked { innermost.clone() } else { running.clone() })
    }

    /// Its body has returned, or has been dropped.
    pub(crate) fn end(&self) {
        self.ended.store(true, Relaxed);
    }

    fn has_ended(&self) -> bool {
        self.ended.load(Relaxed)
    }

    pub(crate) fn name_cache(&self, cache: &'static str) {
        self.cache.get_or_init(|| cache);
    }

    /// The name of the cache that it loads for. A put has none.
    #[cfg(feature = "_tracking")]
    pub(crate) fn cache(&self) -> Option<&'static str> {
        self.cache.get().copied()
    }

    /// Notes that the body uses a `TrackedPool`. Returns the frame of that body, which in
    /// `untracked` is one around this.
    #[cfg(feature = "_tracking")]
    pub(crate) fn note_tracked_pool(self: &Arc<Self>) -> &Arc<Self> {
        let body = self.chain().find(|frame| frame.is_tracked()).unwrap_or(self);
        body.used_tracked_pool.store(true, Relaxed);
        body
    }

    pub(crate) fn has_used_tracked_pool(&self) -> bool {
        self.used_tracked_pool.load(Relaxed)
    }

    fn is_tracked(&self) -> bool {
        self.collected.is_some()
    }

    /// This frame, and those around it.
    fn chain(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        std::iter::successors(Some(self), |frame| frame.parent.as_ref())
    }

    /// This frame, and those whose results depend on its result.
    fn dependents(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        self.chain().take_while(|frame| frame.is_tracked())
    }

    pub(crate) fn began(&self) -> Tick {
        self.began
    }

    /// The keys that this frame and those around it are making.
    pub(crate) fn all_making(self: &Arc<Self>) -> impl Iterator<Item = Making> {
        self.chain().flat_map(|frame| &frame.making).copied()
    }

    /// Whether this frame, or one around it, is making that key's value.
    pub(crate) fn is_making(self: &Arc<Self>, cache: usize, id: u64) -> bool {
        self.chain().any(|frame| frame.makes(cache, id))
    }

    fn makes(&self, cache: usize, id: u64) -> bool {
        let has = |id| self.making.binary_search(&(cache, id)).is_ok();
        has(Some(id)) || has(None)
    }

    /// Whether a put around the running call writes something in `watchlist`.
    pub(crate) fn is_writing(self: &Arc<Self>, watchlist: &Watchlist) -> bool {
        let mut puts = self.chain().filter(|frame| !frame.written.is_empty());
        puts.any(|put| watchlist.sources().any(|source| put.written.contains(&source.slot())))
    }

    /// That key's old value has been read, so whichever frame is making its new one is spoiled.
    pub(crate) fn spoil_if_making(self: &Arc<Self>, cache: usize, id: u64) {
        for frame in self.chain() {
            if frame.makes(cache, id) {
                frame.spoiled.store(true, Relaxed);
            }
        }
    }

    /// Keeps this frame's result, and those that it goes into, out of every cache.
    pub(crate) fn spoil(self: &Arc<Self>) {
        for frame in self.chain() {
            frame.spoiled.store(true, Relaxed);
        }
    }

    pub(crate) fn is_spoiled(&self) -> bool {
        self.spoiled.load(Relaxed)
    }

    /// Limits the life of this frame's result, and of those that depend on it.
    pub(crate) fn inherit(self: &Arc<Self>, limit: Limit) {
        if limit == Limit::NONE {
            return;
        }
        for frame in self.dependents() {
            let mut own = frame.limit.lock();
            *own = own.and(limit);
        }
    }

    pub(crate) fn limit(&self) -> Limit {
        *self.limit.lock()
    }

    /// Makes this frame's result, and those that it goes into, depend on `sources`. What was read
    /// of them was current at `since` or later.
    pub(crate) fn depend(self: &Arc<Self>, sources: &[Source], since: Tick) {
        for collected in self.dependents().flat_map(|frame| &frame.collected) {
            collected.add(sources, since);
        }
    }

    /// As `depend`, for what a transaction has read. Its snapshot may be as old as any of the
    /// loads around it.
    pub(crate) fn depend_from_start(self: &Arc<Self>, sources: &[Source]) {
        for frame in self.dependents() {
            if let Some(collected) = &frame.collected {
                collected.add(sources, frame.began);
            }
        }
    }

    /// What it depends on so far.
    pub(crate) fn sources(&self) -> Vec<Source> {
        self.collected.as_ref().map(Collected::sources).unwrap_or_default()
    }

    /// Records its dependencies in their stores, but for the value's own key and generation.
    pub(crate) async fn record(
        &self,
        is_own: impl Fn(&Source) -> bool,
    ) -> Result<Vec<Dependencies>, Untrackable> {
        let Some(collected) = &self.collected else { return Ok(Vec::new()) };
        let found = collected.finish(is_own).await?;
        if let Some(around) = self.parent.as_ref().and_then(|parent| parent.collected.as_ref()) {
            for recorded in &found {
                around.offer(recorded);
            }
        }
        Ok(found)
    }

    /// Whether the body asked `should_read_primary`, and was told yes every time.
    pub(crate) fn has_read_primary(&self) -> bool {
        self.told_primary.load(Relaxed) && !self.told_replica.load(Relaxed)
    }

    fn replica_may_lag(&self) -> bool {
        let Replica { lag, lacks_key, former_sources } = &self.replica;
        if *lacks_key || lag.is_zero() {
            return *lacks_key;
        }
        former_sources.iter().chain(&self.sources()).any(|source| source.was_written_within(*lag))
    }
}

/// The running call is about to return a stand-in: a fallback, or an expired value after a
/// failure. No value that is made from it may be cached.
pub(crate) fn serve_stand_in() {
    if let Some(frame) = Frame::current() {
        frame.spoil();
    }
}

/// Whether the running load should read the primary, because a replica may lack a recent write.
///
/// In the loader of a cache with [`replica_lag`](crate::Cache::replica_lag), it is true for that
/// long after any instance wrote the key or cleared the cache, and whenever Redis cannot say. It is
/// also true after a write to a dependency that this load has named so far, or that the key's last
/// load here had. A value that may have come from a lagging replica is kept only until the lag is
/// over. Outside a loader nothing is known, so it is true.
///
/// ```
/// # use std::time::Duration;
/// use aftercommit::{Cache, should_read_primary};
///
/// static SOURCES: Cache<u32, String> = Cache::new("sources").replica_lag(Duration::from_secs(60));
/// let load = async || if should_read_primary() { "primary" } else { "replica" }.to_owned();
///
/// # tokio::runtime::Runtime::new().unwrap().block_on(async {
/// assert_eq!(SOURCES.get_or_load(&7, load).await, "replica");
/// SOURCES.evict(&7).await;
/// assert_eq!(SOURCES.get_or_load(&7, load).await, "primary");
/// # });
/// ```
pub fn should_read_primary() -> bool {
    let Some(frame) = Frame::current() else { return true };
    let may_lag = frame.chain().any(|frame| frame.replica_may_lag());
    let told = if may_lag { &frame.told_primary } else { &frame.told_replica };
    told.store(true, Relaxed);
    may_lag
}
