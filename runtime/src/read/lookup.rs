//! One call's keys, and what the local tier and Redis have for them.

use std::sync::Arc;
use std::time::Duration;

use super::item::{Found, Item, Phase};
use super::{Caller, Mode, vouch};
use crate::clock::Tick;
use crate::dependency::{Frame, Limit, Source, Tokens, Validity, Watchlist, serve_stand_in};
use crate::flight::NO_WAITER;
use crate::instance::{Core, StoredEntry};
use crate::key::{Key, Target};
use crate::local::{Held, KeyStamp, Life, LocalCopy};
use crate::store::{Op, Round, Stored};
use crate::telemetry::{Count, EventKind, Tier};
use crate::transaction::Placement;

/// Covers the error in an estimate of Redis's clock.
const SLACK: Duration = Duration::from_millis(10);

/// Which entries answer a key. Any other is only kept as its old entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wanted {
    /// For a caller that cannot reload.
    Fresh,
    NotDue,
    /// As `NotDue` for a leader, which passes what it finds to the callers before this ticket.
    ForWaiters(u64),
    /// None, for an audit that wants to see what Redis has.
    Evidence,
}

pub(super) struct Lookup {
    pub(super) core: Arc<Core>,
    pub(super) caller: Caller,
    pub(super) items: Vec<Item>,
    pub(super) placement: Placement,
    /// The load or put in whose body the call is made.
    pub(super) parent: Option<Arc<Frame>>,
    began: Tick,
}

impl Lookup {
    /// One that is in no transaction and no load.
    pub(super) fn new(
        core: Arc<Core>,
        keys: impl IntoIterator<Item = Key>,
        caller: Caller,
    ) -> Self {
        let items = keys.into_iter().map(Item::new).collect();
        Self {
            core,
            caller,
            items,
            placement: Placement::Outside,
            parent: None,
            began: Tick::now(),
        }
    }

    pub(super) fn missing(&self) -> impl Iterator<Item = &Item> {
        self.items.iter().filter(|item| item.is_missing())
    }

    pub(super) fn open_places(&self) -> Vec<usize> {
        (0..self.items.len()).filter(|place| self.items[*place].is_open()).collect()
    }

    /// A local copy can be a moment behind Redis, and must not become part of another value, which
    /// lives for minutes. The same goes for the Bloom filter.
    fn must_ask_redis(&self) -> bool {
        self.core.is_shared() && self.parent.is_some()
    }

    /// Finds the call's transaction and load, and settles the keys that are not looked up.
    pub(super) fn screen(&mut self) {
        let core = &*self.core;
        let parameters = &self.caller.parameters;
        if parameters.has_tracked_pool() {
            core.local().puts().note_tracked_load();
        }
        // Nothing writes to a private cache, and nothing but its key reaches this function.
        if !(core.config().private && parameters.is_empty()) {
            self.placement = Placement::of(parameters, false);
            self.placement.deny_unguarded(core, parameters.function());
        }
        self.parent = Frame::current();
        core.local().expect_copies();
        let uses_filter = self.caller.takes_absence && !self.must_ask_redis();
        for item in &mut self.items {
            let key = &item.key.target;
            let is_being_made = self.caller.mode != Mode::Get
                && self.parent.as_ref().is_some_and(|it| it.is_making(core.identity(), key.id));
            let is_touched = self.placement.has_touched(core, &[core.slot(key)]);
            if !item.key.usable || core.space().is_bypassed() || is_touched || is_being_made {
                item.phase = Phase::Bypassed;
            } else if uses_filter && core.local().rules_out(key) {
                item.count(core, Count::Filtered, EventKind::Hit(Tier::Local));
                item.phase = Phase::Answered(Held::default(), Tick::NEVER);
            } else if !core.config().enabled {
                item.phase = Phase::Bypassed;
            }
        }
    }

    /// Makes the value around this call depend on its keys, as they are from now on.
    pub(super) fn tell_parent_of_keys(&self, now: Tick) {
        let Some(parent) = &self.parent else { return };
        parent.inherit(Limit::at_most(self.core.config().ttl));
        parent.depend(&self.sources_of(self.items.iter()), now);
    }

    /// Tells the value around this call what it has loaded in `frame`, if that was in a transaction.
    pub(super) fn tell_parent_of_snapshot(&self, frame: &Frame) {
        if let Some(parent) = &self.parent
            && !self.placement.is_outside()
        {
            parent.depend_from_start(&self.sources_of(self.missing()));
            parent.depend_from_start(&frame.sources());
        }
    }

    fn sources_of<'a>(&self, items: impl Iterator<Item = &'a Item>) -> Vec<Source> {
        if self.core.config().private {
            return Vec::new();
        }
        items.flat_map(|item| self.core.space().sources_of(&item.key.target)).collect()
    }

    /// Whether `held` was made from something that the call's transaction, or a put around the
    /// call, has changed.
    pub(super) fn has_outdated(&self, held: &Held) -> bool {
        let Some(watchlist) = &held.watchlist else { return false };
        if self.parent.as_ref().is_some_and(|parent| parent.is_writing(watchlist)) {
            return true;
        }
        if self.placement.is_outside() {
            return false;
        }
        let slots: Vec<_> = watchlist.sources().map(Source::slot).collect();
        // A log does not show what an open transaction has written.
        !watchlist.logs().is_empty() || self.placement.has_touched(&self.core, &slots)
    }

    /// Tells the value around this call, which `began` then, what the answers were made from.
    pub(super) fn tell_parent_of_answers(&self, began: Tick) {
        let Some(parent) = &self.parent else { return };
        let mut watchlists = Vec::new();
        for item in &self.items {
            let Phase::Answered(held, _) = &item.phase else { continue };
            // A `get` of the key that is being put has given the value from before the write.
            parent.spoil_if_making(self.core.identity(), item.key.target.id);
            parent.inherit(held.limit);
            watchlists.extend(&held.watchlist);
        }
        parent.depend(&Watchlist::sources_of(watchlists), began);
    }

    pub(super) async fn look(&mut self, wanted: Wanted) {
        self.look_locally(wanted);
        if self.caller.mode != Mode::Blocking && self.behind().next().is_some() {
            Box::pin(self.catch_up()).await;
            self.look_locally(wanted);
        }
        if self.core.is_shared()
            && (self.must_ask_redis() || self.core.config().max_staleness.is_zero())
            && self.core.local().puts().loads_have_dependencies()
        {
            Box::pin(self.look_at_tracked_copies(wanted)).await;
        }
        if !self.core.shares_values() || !self.core.config().holds_values() {
            return;
        }
        // An entry names its dependencies. If they are news, a second read has to include them.
        let unread = self.look_in_redis(&[], wanted).await;
        if !unread.is_empty() {
            Box::pin(self.look_in_redis(&unread, wanted)).await;
        }
    }

    /// A database's log must have been read after this moment for a value that depends on it to be
    /// served. One that goes into another value may not be behind at all.
    fn log_needed_from(&self) -> Tick {
        match &self.parent {
            Some(parent) => parent.began(),
            None => self.began.earlier_by(self.core.config().unvouched_life()),
        }
    }

    fn is_behind(&self, held: &Held) -> bool {
        held.confirmed().is_some_and(|confirmed| confirmed <= self.log_needed_from())
    }

    /// The values that were found, and not served because a log is behind.
    fn behind(&self) -> impl Iterator<Item = &Held> {
        let found = self.items.iter().filter(|item| item.is_open()).flat_map(|item| &item.old);
        found.filter(|old| old.is_behind).map(|old| &old.held)
    }

    async fn catch_up(&mut self) {
        let watchlists = self.behind().flat_map(|held| &held.watchlist);
        let logs: Vec<_> = watchlists.flat_map(|watchlist| watchlist.logs()).cloned().collect();
        let since = self.parent.as_ref().map_or(self.began, |parent| parent.began());
        for log in logs {
            log.catch_up(since).await;
        }
    }

    /// In place of `look_locally`, where that takes nothing without Redis's word.
    async fn look_at_tracked_copies(&mut self, wanted: Wanted) {
        if wanted == Wanted::Evidence || self.caller.mode == Mode::Blocking {
            return;
        }
        let places = self.open_places();
        for place in &places {
            // One that an earlier look found may have been evicted since.
            self.items[*place].old.take_if(|old| old.tier == Tier::Local);
        }
        let keys = places.into_iter().map(|place| (place, &self.items[place].key));
        for (place, copy) in vouch::tracked_copies(&self.core, keys.collect()).await {
            for log in copy.held.watchlist.iter().flat_map(|watchlist| watchlist.logs()) {
                log.catch_up(self.log_needed_from()).await;
            }
            self.consider_copy(place, Some(copy), wanted);
        }
    }

    pub(super) fn look_locally(&mut self, wanted: Wanted) {
        if wanted == Wanted::Evidence || self.must_ask_redis() || !self.core.local().keeps_copies()
        {
            return;
        }
        for place in 0..self.items.len() {
            let item = &self.items[place];
            if !item.is_open() {
                continue;
            }
            let copy = self.core.local().copies().find(&item.key);
            self.consider_copy(place, copy, wanted);
        }
    }

    fn consider_copy(&mut self, place: usize, copy: Option<LocalCopy>, wanted: Wanted) {
        let Some(LocalCopy { held, life, fetched, .. }) = copy.filter(|it| self.takes(&it.held))
        else {
            self.items[place].old.take_if(|old| old.tier == Tier::Local);
            return;
        };
        let is_behind = self.is_behind(&held);
        // The log may have brought a write since the copy was found.
        if held.watchlist.as_ref().is_some_and(|watchlist| watchlist.has_moved()) {
            self.items[place].old = None;
            return;
        }
        let found = Found { held, life, born: fetched, tier: Tier::Local, is_behind };
        self.consider(place, found, wanted);
        let item = &self.items[place];
        if wanted == Wanted::NotDue && item.is_open() && self.core.flights().is_loading(&item.key) {
            self.serve_old(place);
        }
    }

    /// Reads the open keys, with the tokens of their generations and of `dependencies`. Returns the
    /// dependencies that the entries have and that were not read.
    async fn look_in_redis(&mut self, dependencies: &[Target], wanted: Wanted) -> Vec<Target> {
        let (space, local) = (self.core.space(), self.core.local());
        let mut tokens = Tokens::default();
        for target in dependencies {
            tokens.add(space, target);
        }
        let mut asked = Vec::new();
        let mut keys = Vec::new();
        for (place, item) in self.items.iter_mut().enumerate() {
            if !item.is_open() {
                continue;
            }
            item.old.take_if(|old| old.tier == Tier::Redis);
            let key = &item.key.target;
            // The stamp comes before the backlog, as writers do the opposite.
            let stamp = local.keeps_copies().then(|| local.stamp(key));
            if !space.is_undelivered(key) {
                tokens.add_generation(space.generation_of(key));
                keys.push(key.clone());
                asked.push((place, stamp));
            }
        }
        if asked.is_empty() {
            return Vec::new();
        }
        let fetched = Tick::now();
        let records = tokens.read(space, keys).await;

        let mut reply = RedisReply { tokens, fetched, unread: Vec::new(), uses: Round::default() };
        for ((place, stamp), stored) in asked.into_iter().zip(records) {
            let item = &mut self.items[place];
            let generation = self.core.space().generation_of(&item.key.target);
            let Some(stored) = stored.filter(|_| reply.tokens.was_answered(generation)) else {
                item.serial = None;
                continue;
            };
            item.serial = Some(stored.serial);
            // Redis has answered, and knows better than a local copy.
            item.old = None;
            if let Some(found) = self.open_entry(place, &stored, stamp, &mut reply) {
                self.consider(place, found, wanted);
            }
        }
        if !reply.uses.is_empty() {
            drop(reply.uses.send());
        }
        reply.unread
    }

    /// The entry in `stored`, if it is current and fits the caller. It becomes a local copy too.
    fn open_entry(
        &self,
        place: usize,
        stored: &Stored,
        stamp: Option<KeyStamp>,
        reply: &mut RedisReply,
    ) -> Option<Found> {
        let (core, key) = (&*self.core, &self.items[place].key);
        let opened = StoredEntry::open(core, key, &stored.entry, stored.born)?;
        let life = opened.life(core);
        if life.ends <= core.engine().clock.at(reply.fetched) {
            return None;
        }
        let (nodes, watchlist) =
            match reply.tokens.validate(core.space(), &key.target, &opened.entry, stored.origin) {
                Validity::Current { nodes, watchlist } => (nodes, watchlist),
                Validity::Unread(targets) => {
                    reply.unread.extend(targets);
                    return None;
                }
                Validity::Ended | Validity::Unknown => return None,
            };
        let held = Held { watchlist, ..opened.decode(core, &key.target)? };
        if !self.takes(&held) {
            return None;
        }
        if let Some(stamp) = stamp {
            let copy = LocalCopy { held: held.clone(), life, fetched: reply.fetched, nodes };
            core.local().keep(key, copy, stamp);
        }
        note_use(&mut reply.uses, core, &key.target, stored, life);
        Some(Found { held, life, born: stored.born, tier: Tier::Redis, is_behind: false })
    }

    fn takes(&self, held: &Held) -> bool {
        let Caller { mode, reader, takes_absence, .. } = &self.caller;
        (held.value.is_some() || *takes_absence)
            && (held.variant == reader.variant || *mode == Mode::Get)
            && self.core.local().admits(held, reader.puts)
    }

    /// Answers a key with what was `found`, or keeps that as its old entry.
    fn consider(&mut self, place: usize, mut found: Found, wanted: Wanted) {
        if self.has_outdated(&found.held) {
            self.items[place].phase = Phase::Bypassed;
            return;
        }
        let core = &*self.core;
        let item = &mut self.items[place];
        let now = core.now();
        let due = match wanted {
            Wanted::Fresh => found.life.fresh,
            Wanted::NotDue | Wanted::ForWaiters(_) => found.life.due,
            Wanted::Evidence => now,
        };
        let confirmed = found.held.confirmed();
        if let Some(confirmed) = confirmed
            && found.is_behind
        {
            // For `stale_if_error`, it expired when the log last vouched for it.
            let expired = core.engine().clock.at(confirmed + core.config().unvouched_life());
            found.life.fresh = found.life.fresh.min(expired).min(now);
            item.old = Some(found);
        } else if due <= now {
            item.old = Some(found);
        } else if let Wanted::ForWaiters(ticket) = wanted {
            // A local copy can be behind, which a waiter inside a load cannot take. So they all look.
            let is_copy = (core.is_shared() || confirmed.is_some()) && found.tier == Tier::Local;
            let ticket = if is_copy { NO_WAITER } else { ticket };
            let held = found.held.clone();
            if let Phase::Leading(leader) = item.serve(core, found, now) {
                leader.land(held, ticket);
            }
        } else {
            item.serve(core, found, now);
        }
    }

    /// Takes the key's old entry, if that may be served while someone reloads it.
    pub(super) fn take_old(&mut self, place: usize, now: Tick) -> Option<Found> {
        // An expired value must not become part of another.
        let grace =
            if self.parent.is_some() { Duration::ZERO } else { self.core.config().stale_for };
        let may_serve = |old: &mut Found| now < old.life.ends.min(old.life.fresh + grace);
        self.items[place].old.take_if(|old| !old.is_behind && may_serve(old))
    }

    /// Returns whether the key had an old entry that may be served.
    pub(super) fn serve_old(&mut self, place: usize) -> bool {
        let now = self.core.now();
        let Some(old) = self.take_old(place, now) else { return false };
        self.items[place].serve(&self.core, old, now);
        true
    }

    /// Answers a key with an expired entry, if `stale_if_error` allows that.
    pub(super) fn serve_after_failure(&mut self, place: usize) {
        let now = self.core.now();
        let grace = self.core.config().stale_if_error;
        let item = &mut self.items[place];
        if let Some(old) = item.old.take_if(|old| now < old.life.ends.min(old.life.fresh + grace)) {
            item.count_stale_hit(&self.core, old.tier);
            item.phase = Phase::Answered(old.held, Tick::NEVER);
            serve_stand_in();
        }
    }

    pub(super) fn count_misses(&mut self) {
        for item in &mut self.items {
            if item.is_missing() {
                item.count_miss(&self.core);
                self.core.compare_spelling(&item.key);
            }
        }
    }
}

/// One read of Redis, while its entries are judged.
struct RedisReply {
    tokens: Tokens,
    /// When it was sent.
    fetched: Tick,
    unread: Vec<Target>,
    /// The steps that tell Redis of uses under `idle_ttl`.
    uses: Round,
}

/// Under `idle_ttl`, extends an entry in Redis if it has lost a step of its life.
fn note_use(round: &mut Round, core: &Core, key: &Target, stored: &Stored, life: Life) {
    let config = core.config();
    if config.idle_ttl.is_zero() {
        return;
    }
    let left = stored.ends.remaining();
    let life = config.life_unused(life.ends - core.now());
    // Near the end of its `ttl`, what is lacking can be less than a step.
    if left + config.idle_step() < config.life_unused(Duration::MAX) && left + SLACK < life {
        round.push(core.store(), key, Op::Extend { serial: stored.serial, life });
    }
}
