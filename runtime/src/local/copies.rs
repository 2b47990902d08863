//! A cache's local copies, without their types: when one may be served, kept and freed.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use foldhash::HashMap;

use super::index::{AnyIndex, Ready, Taken};
use super::label::{Label, UsualLog};
use super::locks::TABLES;
use super::policy::{CopyId, Dismissal, Residents, Stay, Ticket};
use super::signals::Signals;
use super::{Held, KeyStamp, Life, LocalCopy, LocalParts, Reader};
use crate::background::discard;
use crate::clock::{Tick, nanos};
use crate::config::Config;
use crate::dependency::alerts_so_far;
use crate::key::Key;
use crate::sync::Mutex;
use crate::telemetry::{Cause, Count, EventKind};

const SHARDS: usize = 16;
/// After a scan for copies whose dependencies were written, the next waits this many times as long.
const SCAN_REST: u32 = 200;

pub(crate) struct Copies {
    pub(super) parts: LocalParts,
    pub(super) signals: Arc<Signals>,
    residents: Residents,
    /// `idle_ttl`, and its step.
    idle: Option<(Duration, Duration)>,
    /// For how long a read of a database's log vouches for a copy, in nanoseconds.
    log_vouches_for: u64,
    usual_log: UsualLog,
    /// `None` only while this is dropped.
    index: Option<Arc<dyn AnyIndex>>,
    /// A shard's lock orders the changes to its ids. A hit does not take it.
    shards: Box<[Mutex<Shard>; SHARDS]>,
    swept: Box<Mutex<Swept>>,
}

/// Finds copies by their ids, since the bus names a key and does not carry it.
#[derive(Default)]
struct Shard {
    hashes: HashMap<CopyId, u64>,
    last_serial: u16,
    has_had_watchlist: bool,
}

/// What the last sweep saw.
#[derive(Default)]
struct Swept {
    clears: u64,
    alerts: u64,
    next_scan: Tick,
    /// The most copies since memory was last given back.
    peak: usize,
}

/// The last heartbeat, and a time no earlier than the start of a hit.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    heard: Tick,
    at_most: Tick,
}

impl Drop for Copies {
    fn drop(&mut self) {
        discard(self.index.take());
    }
}

impl Copies {
    pub(super) fn new(
        config: &Config,
        index: Arc<dyn AnyIndex>,
        is_weighed: bool,
        parts: LocalParts,
    ) -> Arc<Self> {
        Arc::new(Self {
            parts,
            signals: Signals::new(),
            residents: Residents::new(config, is_weighed),
            idle: (!config.idle_ttl.is_zero()).then(|| (config.idle_ttl, config.idle_step())),
            log_vouches_for: nanos(config.unvouched_life()),
            usual_log: UsualLog::new(),
            index: Some(index),
            shards: Box::default(),
            swept: Box::default(),
        })
    }

    fn index(&self) -> &dyn AnyIndex {
        self.index.as_deref().expect("it is not being dropped")
    }

    fn shard(&self, id: CopyId) -> &Mutex<Shard> {
        &self.shards[(id.0 >> 32) as usize % SHARDS]
    }

    /// Take it before looking in the index: a heartbeat vouches only for the removals that came
    /// before it.
    #[inline(always)]
    pub(super) fn moment(&self) -> Moment {
        Moment { heard: self.parts.trust.heard(), at_most: Tick::at_most() }
    }

    /// Whether a copy is current, needs no reload and fits `reader`, whatever transaction the
    /// caller is in.
    #[inline(always)]
    pub(super) fn serves(&self, label: &Label, moment: Moment, reader: Reader) -> bool {
        let LocalParts { puts, trust, .. } = &self.parts;
        let is_followed = match label.confirmed(&self.usual_log) {
            Some(confirmed) => moment.at_most.0 < confirmed.0 + self.log_vouches_for,
            None => !puts.loads_are_tracked(),
        };
        is_followed
            && label.fits(reader.variant)
            && label.is_uncleared(self.signals.clears.load(SeqCst))
            && !self.signals.touches.include(label.id().0)
            && (!label.is_put || puts.admits(reader.puts, label.put_at(), trust))
            && (self.is_in_time(label, moment.heard, moment.at_most)
                || self.is_just_in_time(label, moment.heard))
    }

    #[inline(always)]
    fn is_in_time(&self, label: &Label, heard: Tick, now: Tick) -> bool {
        now < self.parts.trust.until(heard, label.fetched) && self.parts.clock.at(now) < label.due()
    }

    /// By the precise clock, which is slower to read.
    #[cold]
    fn is_just_in_time(&self, label: &Label, heard: Tick) -> bool {
        self.is_in_time(label, heard, Tick::now())
    }

    #[inline(always)]
    pub(super) fn note_hit(&self, label: &Label) {
        if self.residents.wants_report(&label.reports) {
            self.residents.report_hit(label.ticket, &label.reports);
        }
    }

    /// When a copy is dropped, unless it is used again.
    fn end_of(&self, label: &Label) -> Tick {
        label.life().ends.min(self.idle.map_or(Tick::NEVER, |(idle, _)| label.due() + idle))
    }

    /// When hits on a copy with this life, which is used now, next leave the fast path.
    fn next_due(&self, life: Life) -> Tick {
        self.idle.map_or(life.due, |(_, step)| life.due.min(self.parts.clock.now() + step))
    }

    /// Notes a use under `idle_ttl`. Returns false if Redis has to hear of the use, which it does
    /// when the entry is read there.
    fn note_use(&self, label: &Label, now: Tick) -> bool {
        if self.idle.is_none() {
            return true;
        }
        if self.parts.is_only_tier || label.is_tracked() {
            label.put_off(self.next_due(label.life()));
            return true;
        }
        now < label.due() || label.due() == label.life().due
    }

    /// Whether no clear and no write to a dependency has ended it.
    fn is_current(&self, label: &Label) -> bool {
        label.is_uncleared(self.signals.clears.load(SeqCst))
            && !label.watchlist().is_some_and(|watchlist| watchlist.has_moved())
    }

    /// Call it under the index's lock. A removal waits for that, so the heartbeat can be read late.
    fn is_trusted(&self, label: &Label) -> bool {
        let trust = &self.parts.trust;
        let until = trust.until(trust.heard_from(label.nodes()), label.fetched);
        self.is_current(label) && Tick::now() < until
    }

    /// A copy that has not been evicted, though it may have expired.
    pub(crate) fn find(&self, key: &Key) -> Option<LocalCopy> {
        self.find_if(key, |label| self.is_trusted(label))
    }

    /// As `find` for a copy that depends on a database's log, whenever Redis was last heard.
    pub(crate) fn find_tracked(&self, key: &Key) -> Option<LocalCopy> {
        self.find_if(key, |label| label.is_tracked() && self.is_current(label))
    }

    fn find_if(&self, key: &Key, is_wanted: impl Fn(&Label) -> bool) -> Option<LocalCopy> {
        let now = self.parts.clock.now();
        let mut found = None;
        let mut expired = None;
        self.index().find(&key.typed, &mut |label, _, value| {
            if self.end_of(label) <= now {
                expired = Some(label.ticket);
            } else if is_wanted(label) && self.note_use(label, now) {
                self.note_hit(label);
                let held = label.held(value());
                let nodes = label.nodes();
                found = Some(LocalCopy { held, life: label.life(), fetched: label.fetched, nodes });
            }
        });
        if let Some(ticket) = expired {
            self.remove_if_ended(ticket);
        }
        found
    }

    /// Whether that copy is a remembered `None`, and its life. This is not a read.
    pub(crate) fn peek(&self, key: &Key) -> Option<(bool, Life)> {
        let mut found = None;
        self.index().find(&key.typed, &mut |label, absent, _| {
            if self.is_trusted(label) {
                let life = label.life();
                let ends = self.end_of(label);
                found = Some((absent, Life { fresh: life.fresh.min(ends), ends, ..life }));
            }
        });
        found
    }

    /// Keeps `copy` unless a stamp has moved, and calls `then` before the key can be kept again.
    pub(super) fn keep(
        &self,
        key: &Key,
        mut copy: LocalCopy,
        stamp: KeyStamp,
        then: &dyn Fn(),
    ) -> bool {
        let id = CopyId::of(key.target.id);
        let Held { value, watchlist, .. } = &mut copy.held;
        self.parts.trust.cover(watchlist.as_deref());
        let Ready { hash, weight, insert } = self.index().prepare(&key.typed, value.take());

        // A writer moves the stamp and then takes this lock to remove. So either the stamp is seen
        // to have moved, or the removal comes after this.
        let mut shard = self.shard(id).lock();
        let clears = self.signals.clears.load(SeqCst);
        if stamp.key.has_moved()
            || stamp.clears != clears
            || watchlist.as_ref().is_some_and(|watchlist| watchlist.has_moved())
        {
            drop(shard);
            drop(insert(None));
            return false;
        }
        let old = self.take(&mut shard, id);
        if !self.residents.could_hold(weight) {
            then();
            drop(shard);
            self.forget(old);
            self.report_displaced(insert(None));
            return true;
        }
        shard.has_had_watchlist |= watchlist.is_some();
        shard.last_serial = shard.last_serial.wrapping_add(1);
        shard.hashes.insert(id, hash);
        let ticket = Ticket::new(id, shard.last_serial);
        let due = self.next_due(copy.life);
        let label = Label::new(ticket, copy, due, clears, &self.usual_log);
        let stay = self.stay(weight, self.end_of(&label));
        // An equal key with another spelling has another id.
        let twin = insert(Some(label));
        then();
        drop(shard);

        self.forget(old);
        if let Some(ticket) = twin.as_ref().and_then(|twin| twin.ticket) {
            self.take_if(ticket, |_| true);
            self.forget(twin);
        }
        self.dismiss(self.residents.add(ticket, stay));
        true
    }

    fn stay(&self, weight: u32, ends: Tick) -> Stay {
        Stay { weight, ends: ends.earlier_by(self.parts.clock.added()) }
    }

    fn take(&self, shard: &mut Shard, id: CopyId) -> Option<Taken> {
        self.index().take(shard.hashes.remove(&id)?, id)
    }

    /// Takes the copy with this ticket, if `wanted`. A later copy of its key stays.
    fn take_if(&self, ticket: Ticket, mut wanted: impl FnMut(&Label) -> bool) -> Option<Taken> {
        let mut shard = self.shard(ticket.id()).lock();
        let hash = *shard.hashes.get(&ticket.id())?;
        // If a twin has replaced the copy, only its id is left to take.
        let mut takes = true;
        self.index().label(hash, ticket.id(), &mut |label| {
            takes = label.ticket == ticket && wanted(label);
        });
        if takes { self.take(&mut shard, ticket.id()) } else { None }
    }

    /// Frees a copy that has been taken out, and its place in moka.
    fn forget(&self, taken: Option<Taken>) {
        if let Some(ticket) = taken.and_then(|taken| taken.ticket) {
            self.residents.remove(ticket);
        }
    }

    fn report_displaced(&self, taken: Option<Taken>) {
        if let Some(taken) = taken {
            self.parts.telemetry.evicted(Cause::Capacity, || Some(taken.key.clone()));
        }
    }

    fn dismiss(&self, mut dismissed: Vec<Dismissal>) {
        while let Some(dismissal) = dismissed.pop() {
            match dismissal {
                Dismissal::Displaced(ticket) => {
                    self.report_displaced(self.take_if(ticket, |_| true))
                }
                Dismissal::Expired(ticket, Stay { weight, .. }) => {
                    // Under `idle_ttl`, a use has put its end off.
                    if let Some(ends) = self.remove_if_ended(ticket) {
                        dismissed.extend(self.residents.add(ticket, self.stay(weight, ends)));
                    }
                }
            }
        }
    }

    /// With a `cause`, a copy that was there is reported.
    pub(crate) fn remove(&self, id: u64, cause: Option<Cause>) {
        let id = CopyId::of(id);
        let taken = self.take(&mut self.shard(id).lock(), id);
        if let (Some(taken), Some(cause)) = (&taken, cause) {
            self.parts.telemetry.evicted(cause, || Some(taken.key.clone()));
        }
        self.forget(taken);
    }

    /// Removes a copy that has expired or is not current. Returns the end of one that stays.
    fn remove_if_ended(&self, ticket: Ticket) -> Option<Tick> {
        let now = self.parts.clock.now();
        let mut is_current = false;
        let mut stays_until = None;
        let taken = self.take_if(ticket, |label| {
            is_current = self.is_current(label);
            let ends = self.end_of(label);
            if is_current && now < ends {
                stays_until = Some(ends);
            }
            stays_until.is_none()
        });
        if let Some(taken) = &taken
            && is_current
        {
            self.parts.telemetry.record(Count::Expiries, EventKind::Expired, &taken.key);
        }
        self.forget(taken);
        stays_until
    }

    /// Frees the copies that have expired, or that a clear or a dependency has ended.
    pub(crate) fn sweep(&self) {
        let mut swept = self.swept.lock();
        swept.peak = swept.peak.max(self.len());
        if swept.peak == 0 && !self.residents.has_removed() {
            return;
        }
        self.dismiss(self.residents.expire());

        let clears = self.signals.clears.load(SeqCst);
        let alerts = alerts_so_far();
        let began = Tick::now();
        let dependency_written = alerts != swept.alerts
            && swept.next_scan <= began
            && self.shards.iter().any(|shard| shard.lock().has_had_watchlist);
        // moka cannot see a test's clock.
        let is_ahead = !self.parts.clock.added().is_zero();
        if clears != swept.clears || dependency_written || is_ahead {
            self.scan();
            swept.clears = clears;
            swept.alerts = alerts;
            swept.next_scan = began + began.elapsed() * SCAN_REST;
        }

        let len = self.len();
        if len < swept.peak / 4 {
            swept.peak = len.max(1);
            self.index().shrink();
            for shard in self.shards.iter() {
                shard.lock().hashes.shrink_to_fit();
            }
        }
    }

    fn scan(&self) {
        let now = self.parts.clock.now();
        for table in 0..TABLES {
            let mut ended = Vec::new();
            self.index().labels(table, &mut |label| {
                if self.end_of(label) <= now || !self.is_current(label) {
                    ended.push(label.ticket);
                }
            });
            for ticket in ended {
                self.remove_if_ended(ticket);
            }
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.shards.iter().map(|shard| shard.lock().hashes.len()).sum()
    }
}
