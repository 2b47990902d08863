//! One cache on one instance, without its types.

use std::fmt::Display;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::spellings::Spellings;
use super::{Engine, Typed};
use crate::backlog::Outgoing;
use crate::clock::Tick;
use crate::codec::Comparer;
use crate::config::{Config, Options};
use crate::dependency::{CacheSpace, Limit, Slot, Tallied, Untrackable, Watchlist};
use crate::flight::{Flights, Setbacks};
use crate::key::{Key, Kind, Target, Unnameable, Value};
use crate::local::{Copies, LocalParts, LocalTier, PutCheck, TouchedKeys, Trust};
use crate::recent::Recent;
use crate::store::{Hold, Store};
use crate::sync::AtomicU64;
use crate::telemetry::{CacheStats, Cause, Count, Telemetry, Warning};

pub(crate) struct Core {
    name: &'static str,
    config: Config,
    engine: Arc<Engine>,
    space: CacheSpace,
    typed: Box<dyn Typed>,
    /// From the first attribute that used the cache.
    comparer: OnceLock<Comparer>,
    telemetry: Arc<Telemetry>,
    local: LocalTier,
    flights: Flights,
    setbacks: Setbacks,
    spellings: Spellings,
    /// When the bus last had a gap, in which Redis may have lost its marks.
    last_gap: AtomicU64,
    /// Under `replica_lag`, what the latest loads depended on, by their keys' ids.
    pub(crate) former_dependencies: Mutex<Recent<Arc<Watchlist>, 4096>>,
    /// Whether the latest audits of keys failed.
    pub(crate) failed_audits: Mutex<Recent<bool, 1024>>,
}

/// While it lasts, reads of a cache and of what depends on it go to the database and store nothing.
pub(crate) struct Bypass {
    _reads: TouchedKeys,
    _dependents: Vec<Tallied>,
}

impl Core {
    /// `copies` builds the local tier's index, which alone knows the types.
    pub(crate) fn new(
        name: &'static str,
        mut config: Config,
        engine: &Arc<Engine>,
        may_share: bool,
        typed: Box<dyn Typed>,
        copies: &mut dyn FnMut(LocalParts) -> Arc<Copies>,
    ) -> Arc<Self> {
        config.enabled &= engine.options.enabled;
        engine.expect_lag(config.replica_lag);
        let outgoing = Outgoing::new(engine.quota.clone());
        let space = CacheSpace::new(engine.space(may_share), &engine.prefix, name, outgoing);
        let trust = if space.is_shared() {
            Trust::by_heartbeats(&config, space.prefix(), &engine.liveness, &engine.read_leases)
        } else {
            Trust::always()
        };
        let telemetry = Arc::<Telemetry>::default();
        let copies = copies(LocalParts {
            telemetry: telemetry.clone(),
            trust,
            puts: PutCheck::new(engine.last_writes.clone()),
            clock: engine.clock.clone(),
            is_only_tier: !space.is_shared() || config.local_values,
        });
        let local = LocalTier::new(&config, &space, engine.options.lease, copies);
        if space.is_shared() && (local.keeps_copies() || local.filter().is_some()) {
            engine.liveness.serve(config.max_staleness);
        }
        Arc::new(Self {
            name,
            config,
            engine: engine.clone(),
            space,
            typed,
            comparer: OnceLock::new(),
            telemetry,
            local,
            flights: Flights::default(),
            setbacks: Setbacks::default(),
            spellings: Spellings::default(),
            last_gap: AtomicU64::new(0),
            former_dependencies: Mutex::default(),
            failed_audits: Mutex::default(),
        })
    }

    pub(crate) fn name(&self) -> &'static str {
        self.name
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    pub(crate) fn options(&self) -> &Options {
        &self.engine.options
    }

    pub(crate) fn space(&self) -> &CacheSpace {
        &self.space
    }

    pub(crate) fn store(&self) -> &Arc<dyn Store> {
        self.space.store()
    }

    pub(crate) fn slot(&self, target: &Target) -> Slot {
        self.space.slot(target)
    }

    /// Whether the store is Redis.
    pub(crate) fn is_shared(&self) -> bool {
        self.space.is_shared()
    }

    /// Whether Redis has its values too.
    pub(crate) fn shares_values(&self) -> bool {
        self.is_shared() && !self.has_local_values()
    }

    /// Whether each instance keeps values of its own, by declaration or because they are tracked.
    pub(crate) fn has_local_values(&self) -> bool {
        self.config.local_values || self.local.puts().loads_are_tracked()
    }

    pub(crate) fn prefix(&self) -> &str {
        self.space.prefix()
    }

    pub(crate) fn generations(&self) -> &[Target] {
        self.space.generations()
    }

    pub(crate) fn outgoing(&self) -> &Outgoing {
        self.space.outgoing()
    }

    pub(crate) fn typed(&self) -> &dyn Typed {
        &*self.typed
    }

    pub(crate) fn local(&self) -> &LocalTier {
        &self.local
    }

    pub(crate) fn flights(&self) -> &Flights {
        &self.flights
    }

    pub(crate) fn setbacks(&self) -> &Setbacks {
        &self.setbacks
    }

    pub(crate) fn telemetry(&self) -> &Telemetry {
        &self.telemetry
    }

    /// Tells caches apart for as long as this one lives.
    pub(crate) fn identity(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Now, on the clock that entries expire by.
    pub(crate) fn now(&self) -> Tick {
        self.engine.clock.now()
    }

    /// How long the token of a dependency must last, to outlive any entry of this cache.
    pub(crate) fn token_life(&self) -> Duration {
        self.config.longest_life() + self.options().lease
    }

    pub(crate) fn hold(&self) -> Hold {
        self.engine.renewals.hold(self.store(), self.now())
    }

    /// Takes in what an attribute knows of the value type. A generic function may know nothing.
    pub(crate) fn learn_to_compare(&self, comparer: Comparer) {
        if !comparer.is_blind() {
            self.comparer.get_or_init(|| comparer);
        }
    }

    pub(crate) fn comparer(&self) -> Comparer {
        let learnt = self.comparer.get().copied().unwrap_or_default();
        Comparer { serde: learnt.serde.or(self.typed.serde_view()), ..learnt }
    }

    /// The deadline that `ttl_from` sets for whatever is made from a `value` that was just loaded.
    pub(crate) fn own_limit(&self, value: &Value) -> Limit {
        let life = value.as_ref().and_then(|value| self.typed.ttl_of(value));
        life.map_or(Limit::NONE, |life| Limit::until(self.now() + life))
    }

    /// The key's target whose text `write` appends, and whether that worked.
    pub(crate) fn name_key(
        &self,
        write: &dyn Fn(&mut String) -> Result<(), Unnameable>,
    ) -> (Target, bool) {
        let mut name = String::with_capacity(self.prefix().len() + 32);
        name.push_str(self.prefix());
        let written = write(&mut name);
        if let Err(cause) = &written {
            self.telemetry.add(Count::CodecErrors, 1);
            if self.telemetry.may_warn(Warning::Naming) {
                tracing::warn!(cache = self.name, %cause, "a key cannot be serialised, so it is not cached");
            }
            self.deny(format_args!("a key cannot be serialised: {cause}"));
        }
        (Target::named(Kind::Key, &name), written.is_ok())
    }

    pub(crate) fn compare_spelling(&self, key: &Key) {
        if self.is_shared() && self.spellings.has_another(key, self.typed()) {
            self.warn_of_two_spellings();
        }
    }

    pub(crate) fn warn_of_two_spellings(&self) {
        self.misuse(
            Warning::TwoTexts,
            "two equal keys serialise differently, so an eviction of one misses the other; bring \
             the key to one spelling before using it",
        );
    }

    pub(crate) fn warn_of_untrackable(&self, why: Untrackable) {
        match why {
            Untrackable::TooMany => self.misuse(
                Warning::TooMany,
                "a value has more than 10,000 dependencies, so it is not stored",
            ),
            Untrackable::TooLate => self.misuse(
                Warning::TooLate,
                "a load named a dependency more than half a `lease` after it began, so its value \
                 is not stored; call `depends_on` sooner, or raise `lease`",
            ),
        }
    }

    /// Reports a mistake in the user's program, once for each kind.
    pub(crate) fn misuse(&self, kind: Warning, what: impl Display) {
        self.warn_once(kind, &what);
        self.deny(what);
    }

    pub(crate) fn warn_once(&self, kind: Warning, what: impl Display) {
        if self.telemetry.is_first(kind) {
            tracing::warn!(cache = self.name, "{what}");
        }
    }

    /// Fails the running test, under `deny_stale`.
    pub(crate) fn deny(&self, what: impl Display) {
        assert!(
            !self.options().deny_stale || std::thread::panicking(),
            "deny_stale: cache {:?}: {what}",
            self.name
        );
    }

    /// Has a token in Redis while any instance's loads of this cache have dependencies.
    pub(crate) fn dependent_sign(&self) -> Target {
        Target::named(Kind::Tag, &[self.prefix(), "#{!dependent}"].concat())
    }

    /// Has `target` evicted once more after `delay`.
    pub(crate) fn repeat(&self, target: &Target, delay: Duration) {
        self.outgoing().repeat(target, self.now() + delay, self.options().max_undelivered);
    }

    pub(crate) fn bypass(&self) -> Bypass {
        Bypass { _dependents: self.space.bypass(), _reads: self.local.touch(None) }
    }

    /// Drops what this process holds or is fetching for `target`.
    pub(crate) fn invalidate(&self, target: &Target) {
        self.invalidate_id(target.kind, target.id, None);
    }

    fn invalidate_id(&self, kind: Kind, id: u64, cause: Option<Cause>) {
        self.local.invalidate(kind, id, cause);
        self.flights.supersede(kind, id);
    }

    /// Applies and counts a write that was made elsewhere.
    pub(crate) fn hear(&self, kind: Kind, id: u64) {
        self.local.puts().note_write();
        self.invalidate_id(kind, id, Some(Cause::RemoteWrite));
        self.count_if_clear(id);
    }

    /// A clear writes many generations, and counts for the first.
    pub(crate) fn count_if_clear(&self, id: u64) {
        if id == self.generations()[0].id {
            self.telemetry.evicted(Cause::Clear, || None);
        }
    }

    /// Drops everything, because messages may have been missed.
    pub(super) fn gap(&self) {
        self.last_gap.store(Tick::now().0, SeqCst);
        self.invalidate_id(Kind::Generation, 0, None);
        self.telemetry.evicted(Cause::BusGap, || None);
    }

    pub(crate) fn last_gap(&self) -> Tick {
        Tick(self.last_gap.load(SeqCst))
    }

    /// Frees what has expired.
    pub(crate) fn sweep(&self) {
        self.local.copies().sweep();
        self.store().sweep();
        if self.is_shared() {
            self.spellings.sweep();
        }
    }

    pub(crate) fn stats(&self) -> CacheStats {
        CacheStats {
            entries: self.local.copies().len() as u64,
            undelivered_writes: self.outgoing().backlog().len() as u64,
            filter_bytes: self.local.filter_bytes(),
            ..CacheStats::new(self.name, &self.telemetry)
        }
    }
}
