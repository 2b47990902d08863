//! A cache as users declare it.

use std::sync::OnceLock;
use std::time::Duration;

use super::Bound;
use super::bound::{Hooks, Serde};
use crate::codec::{Codec, SharedKey, SharedValue};
use crate::config::{Config, FilterConfig, Policy};
use crate::key::{lasting, write_text};
use crate::manager::{CacheManager, Declaration};

/// A named cache from keys of type `K` to values of type `V`.
///
/// Declare it once, as a `static` or a field, and name it in the attributes or call its methods.
/// Clones, and all declarations of one name on one manager, share their state and their settings.
/// A hit clones the value, so keep a large one in an `Arc`.
///
/// ```
/// use std::time::Duration;
/// use aftercommit::Cache;
///
/// static TITLES: Cache<i64, String> = Cache::new("titles").ttl(Duration::from_secs(5 * 60));
///
/// # #[tokio::main] async fn main() {
/// let title = TITLES.get_or_load(&7, async || "Dune".to_owned()).await;
/// assert_eq!(TITLES.get(&7).await, Some(title));
///
/// TITLES.evict(&7).await;
/// assert_eq!(TITLES.get(&7).await, None);
/// # }
/// ```
///
/// `{:?}` shows the settings in effect, after the manager's [`Settings`](crate::Settings).
///
/// # Panics
///
/// Its first use panics, naming the cache, if its settings contradict each other or its manager
/// has a cache of the same name with other types. [`check`](Self::check) finds both early. A
/// write or a miss panics in a process that was [forked](crate::Error::Forked) too late. The
/// `Clone` and `Eq` of its keys and values run under its locks, and may panic if they use it.
pub struct Cache<K, V> {
    pub(super) name: &'static str,
    pub(super) config: Config,
    pub(super) hooks: Hooks<K, V>,
    pub(super) home: Home,
    pub(super) requires_install: bool,
    pub(super) is_tag: bool,
    pub(super) bound: OnceLock<Bound<K, V>>,
    /// For a clone: the state and the settings of what it was cloned from.
    pub(super) original: Option<(Bound<K, V>, Declaration)>,
}

#[derive(Clone)]
pub(super) enum Home {
    Installed,
    Managed(CacheManager),
}

impl<K, V> Cache<K, V> {
    /// A cache that uses Redis as well as the process, if its manager has one.
    pub const fn new(name: &'static str) -> Self
    where
        K: SharedKey,
        V: SharedValue + 'static,
    {
        let mut cache = Self::local(name);
        cache.hooks.namer = Some(write_text);
        cache.hooks.serde = Some(Serde::NEW);
        cache
    }

    /// A cache that stays in the process. It needs no serde, and hears of no other instance.
    pub const fn local(name: &'static str) -> Self {
        let hooks = Hooks { namer: None, serde: None, weigher: None, ttl_from: None };
        Self {
            name,
            config: Config::DEFAULT,
            hooks,
            home: Home::Installed,
            requires_install: false,
            is_tag: false,
            bound: OnceLock::new(),
            original: None,
        }
    }

    /// A cache whose values stay in the process, while its evictions reach every instance.
    ///
    /// Use it for values that are too large for Redis, secret, or not serializable. Each instance
    /// loads its own, and a put evicts on the others. Keys do go to Redis.
    ///
    /// `max_staleness` cannot be zero. A call from inside another cached function always loads,
    /// because a local copy may be a moment behind.
    ///
    /// ```
    /// # use std::sync::Arc;
    /// struct SigningKey([u8; 32]);
    ///
    /// static KEYS: aftercommit::Cache<i64, Arc<SigningKey>> = aftercommit::Cache::local_values("keys");
    /// ```
    pub const fn local_values(name: &'static str) -> Self
    where
        K: SharedKey,
    {
        let mut cache = Self::local(name);
        cache.hooks.namer = Some(write_text);
        cache.config.local_values = true;
        cache
    }

    #[doc(hidden)]
    pub const fn private(name: &'static str) -> Self {
        let mut cache = Self::local(name);
        cache.config.private = true;
        cache
    }

    /// Lets a tag and a cache have the same name.
    pub(super) fn full_name(&self) -> &'static str {
        if self.is_tag { lasting(&format!("tag/{}", self.name)) } else { self.name }
    }

    pub(super) fn settings(&self) -> Declaration {
        (self.config, self.hooks.weigher.is_some(), self.hooks.ttl_from.is_some())
    }

    /// The name that it was declared with.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// The longest that an entry is fresh. The default is 10 minutes.
    ///
    /// With zero no value is stored. Anything over ten years, such as `Duration::MAX`, acts as that.
    #[must_use]
    pub const fn ttl(mut self, ttl: Duration) -> Self {
        self.config.ttl = ttl;
        self
    }

    /// Also expires an entry that no instance has read for this long. [`ttl`](Self::ttl) still
    /// limits its whole life, and must be longer.
    ///
    /// Reads are noted in steps, so an entry can stay up to a fifth longer.
    ///
    /// A value of over 32 KiB is not extended in Redis, and expires there as if nobody read it.
    ///
    /// ```
    /// # use std::time::Duration;
    /// static SESSIONS: aftercommit::Cache<String, i64> = aftercommit::Cache::new("sessions")
    ///     .ttl(Duration::from_secs(24 * 3600))
    ///     .idle_ttl(Duration::from_secs(30 * 60));
    /// ```
    #[must_use]
    pub const fn idle_ttl(mut self, idle: Duration) -> Self {
        self.config.idle_ttl = idle;
        self
    }

    /// Gives each value a life of its own, up to [`ttl`](Self::ttl). With zero it is not stored.
    ///
    /// A cached value that is made from it expires no later.
    #[must_use]
    pub const fn ttl_from(mut self, ttl: fn(&V) -> Duration) -> Self {
        self.hooks.ttl_from = Some(ttl);
        self
    }

    /// Shortens each entry's life by a random share up to this, from 0 to 1, so that entries
    /// stored together do not expire together. The default is 0.1.
    #[must_use]
    pub const fn jitter(mut self, share: f64) -> Self {
        self.config.jitter = share;
        self
    }

    /// How long `None`, or an error that matches `not_found`, is remembered; with zero, not at
    /// all. The default is the lesser of one minute and [`ttl`](Self::ttl).
    #[must_use]
    pub const fn absent_ttl(mut self, ttl: Duration) -> Self {
        self.config.absent_ttl = Some(ttl);
        self
    }

    /// How many entries are kept in the process, or with a [`weigher`](Self::weigher) their total
    /// weight. The default is 10,000.
    #[must_use]
    pub const fn capacity(mut self, capacity: u64) -> Self {
        self.config.capacity = capacity;
        self
    }

    /// Makes [`capacity`](Self::capacity) a weight, such as bytes. An entry weighs at least 1, and
    /// a remembered `None` weighs the bytes of its key.
    #[must_use]
    pub const fn weigher(mut self, weight: fn(&K, &V) -> u32) -> Self {
        self.hooks.weigher = Some(weight);
        self
    }

    /// Which entries leave the process when it is full. The default is [`Policy::Lfu`].
    #[must_use]
    pub const fn policy(mut self, policy: Policy) -> Self {
        self.config.policy = policy;
        self
    }

    /// The longest that another instance's write can go unnoticed here. It is normally noticed
    /// after one hop through Redis. With zero every read asks Redis, and none is stale. The
    /// default is 1 s.
    #[must_use]
    pub const fn max_staleness(mut self, staleness: Duration) -> Self {
        self.config.max_staleness = staleness;
        self
    }

    /// No read that begins after a write has finished is stale, on any instance, and hits are
    /// still local.
    ///
    /// Writers pay instead: they wait until each instance that reads the cache has heard of the
    /// write, or for up to [`max_staleness`](Self::max_staleness) if it does not answer.
    ///
    /// An instance serves local copies only while it holds a read lease, which also covers their
    /// dependencies. Without one it serves nothing from the process, even in an outage. Every
    /// writer waits, whatever it declares. `max_staleness` is at most 60 s.
    ///
    /// - After Redis is lost, restarts, fails over or is flushed, or a cluster moves the leases'
    ///   slot, writes to all caches of the namespace wait once for the longest `max_staleness` of a
    ///   strict cache. So do the first writes of a new namespace.
    /// - No machine's clock may run over a tenth faster than another's. Redis's must not jump, and
    ///   an instance's must not stop, as it does while its machine is suspended.
    /// - A write that nobody waits for, such as a cancelled one, is seen as in the default mode.
    /// - If Redis loses a lease with all its data or to an `allkeys-` policy, a reader that is cut
    ///   off just then can be stale for `max_staleness`.
    ///
    /// ```
    /// # use aftercommit::Cache;
    /// static PRICES: Cache<i64, u32> = Cache::new("prices").strict();
    /// ```
    #[must_use]
    pub const fn strict(mut self) -> Self {
        self.config.strict = true;
        self
    }

    /// How values are written to Redis. The default is [`Codec::MessagePack`].
    #[must_use]
    pub const fn codec(mut self, codec: Codec) -> Self {
        self.config.codec = codec;
        self
    }

    /// Entries of another version are misses, and evictions reach all versions. Raise it when old
    /// entries would decode wrongly, as after renaming an optional field. The default is 0.
    #[must_use]
    pub const fn version(mut self, version: u32) -> Self {
        self.config.version = version;
        self
    }

    /// For this long after it expires, a value is served to others while one caller reloads it.
    /// With the attribute option `background`, that caller does not wait either. An evicted value
    /// is never served.
    ///
    /// After three failed reloads in a row, the old value is served without another try for half a
    /// second. That pause doubles up to 10 s.
    #[must_use]
    pub const fn stale_for(mut self, duration: Duration) -> Self {
        self.config.stale_for = duration;
        self
    }

    /// For this long after it expires, a value is served if its reload fails. An evicted value is
    /// never served.
    #[must_use]
    pub const fn stale_if_error(mut self, duration: Duration) -> Self {
        self.config.stale_if_error = duration;
        self
    }

    /// Has one caller reload a value before it expires: from a random moment between this long
    /// and half this long before. It must be shorter than [`ttl`](Self::ttl).
    #[must_use]
    pub const fn refresh_ahead(mut self, duration: Duration) -> Self {
        self.config.refresh_ahead = duration;
        self
    }

    /// How far a replica can be behind. For this long after a write on any instance,
    /// [`should_read_primary`](crate::should_read_primary) is true, and a value loaded without
    /// asking is kept only until the end of that time.
    #[must_use]
    pub const fn replica_lag(mut self, duration: Duration) -> Self {
        self.config.replica_lag = duration;
        self
    }

    /// Repeats each write as an eviction after this long: the delayed double delete. The
    /// guarantees do not need it; for replicas, use [`replica_lag`](Self::replica_lag).
    #[must_use]
    pub const fn evict_again_after(mut self, duration: Duration) -> Self {
        self.config.evict_again_after = duration;
        self
    }

    /// Answers `None` for keys that do not exist, without asking Redis or the database. It lets
    /// everything through until [`rebuild_filter`](Self::rebuild_filter) has filled it.
    ///
    /// It applies to functions that return an `Option` or have `not_found`, and needs a
    /// [`max_staleness`](Self::max_staleness) above zero. A million keys at 0.01 take 1.2 MB.
    ///
    /// A put or an eviction on any instance adds its key. An insert that only a clear reports can
    /// stay hidden until the next rebuild, if its commit is in doubt or its writer dies. While the
    /// bus is silent, the filter lets everything through.
    #[must_use]
    pub const fn bloom_filter(mut self, expected_keys: usize, false_positive_rate: f64) -> Self {
        self.config.filter = Some(FilterConfig { expected_keys, false_positive_rate });
        self
    }

    /// Finds writes that forgot to evict. This share of hits, from 0 to 1, also runs the function
    /// and compares. The default is the [manager's](crate::CacheManagerBuilder::audit), or none.
    ///
    /// A stale entry is evicted, counted and logged, and the caller gets the fresh value.
    ///
    /// The log names the cache, the function and the fields that differ, and never a key or a
    /// value. A call with a finding takes 250 ms longer, in which a late report of the write can
    /// arrive. A function that fails twice in a row is a finding too, but only `deny_stale` evicts
    /// for it, since an outage of the database must not empty the cache.
    ///
    /// These are not findings: another order in a map or a set, a write that is still under way on
    /// any instance, and an expired value that is served on purpose. A function that gives two
    /// results in a row gets one warning instead. Telling that needs a second run, and so
    /// parameters that are references or can be cloned; `get_or_load`, `background`, stacked
    /// attributes, `self`, `&mut self` and an owned list of ids have none, so there it is a finding.
    ///
    /// Calls inside a transaction are not audited, nor are private caches or a function that also
    /// puts or evicts. An audit neither queues for a breaker nor counts for it.
    ///
    /// ```
    /// # use aftercommit::Cache;
    /// static TITLES: Cache<i64, String> = Cache::new("titles").audit(1.0);
    ///
    /// # #[tokio::main] async fn main() {
    /// TITLES.get_or_load(&7, async || "Dun".to_owned()).await;
    /// assert_eq!(TITLES.get_or_load(&7, async || "Dune".to_owned()).await, "Dune");
    /// assert_eq!(TITLES.stats().stale, 1);
    /// # }
    /// ```
    #[must_use]
    pub const fn audit(mut self, share: f64) -> Self
    where
        V: SharedValue + 'static,
    {
        self.config.audit = Some(share);
        self.hooks.serde = Some(Serde::NEW);
        self
    }

    /// Leaves the cache out of the [audit](Self::audit) and of `deny_stale`. Use it for one that is
    /// meant to be out of date until its `ttl`. It is `audit(0.0)` for any type of value.
    #[must_use]
    pub const fn unaudited(mut self) -> Self {
        self.config.audit = Some(0.0);
        self
    }

    /// Refuses to work until a manager has been [installed](CacheManager::install).
    ///
    /// Otherwise a program that forgets to, such as a one-off script, evicts from nothing but
    /// itself. With this, its first use panics and [`check`](Self::check) fails. A
    /// [scoped](CacheManager::scope) manager or [`managed_by`](Self::managed_by) will do too.
    ///
    /// ```
    /// # use aftercommit::Cache;
    /// static TITLES: Cache<i64, String> = Cache::new("titles").require_install();
    /// assert!(TITLES.check().unwrap_err().to_string().contains("`install()`"));
    /// ```
    #[must_use]
    pub const fn require_install(mut self) -> Self {
        self.requires_install = true;
        self
    }

    /// Uses `manager` rather than the installed or scoped one, and keeps it alive. Two managers
    /// in one process act as two instances.
    #[must_use]
    pub fn managed_by(self, manager: &CacheManager) -> Self {
        Self {
            home: Home::Managed(manager.clone()),
            bound: OnceLock::new(),
            original: None,
            ..self
        }
    }
}

impl<K, V> Clone for Cache<K, V> {
    fn clone(&self) -> Self {
        // A setting may yet be changed on the clone, which must not go unnoticed.
        let original = self.bound.get().map(|bound| (bound.clone(), self.settings()));
        let original = original.or_else(|| self.original.clone());
        Self { home: self.home.clone(), bound: OnceLock::new(), original, ..*self }
    }
}
