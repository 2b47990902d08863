//! Which copies stay. moka decides that by capacity, weight, use and age.
//!
//! moka holds a ticket for each copy and not the value, because it frees what it removes only
//! later. It hears of few hits, because recording one takes it longer than a whole hit takes us.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use foldhash::quality::RandomState;
use moka::Expiry;
use moka::notification::RemovalCause;
use moka::policy::EvictionPolicy;
use parking_lot::Mutex;

use crate::clock::Tick;
use crate::config::{Config, Policy};

const WIDEST_WINDOW: u64 = 1024;
/// In a cache that is nearly full, each copy reports this many hits in a period. A period lasts
/// until a sixteenth of the capacity has been stored, so hits alone soon report nothing.
const REPORTS: u16 = 3;
const PERIODS: u64 = 16;
/// How often moka is made to settle while it fills.
const SETTLINGS: u64 = 256;
/// Bounds what storing one copy pays for earlier evictions.
const REMOVALS_PER_COPY: usize = 1024;

/// The lower 48 bits of a key's id. Two keys that share them only displace each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct CopyId(pub(super) u64);

impl CopyId {
    const BITS: u32 = 48;

    #[inline]
    pub(super) fn of(id: u64) -> Self {
        Self(id & ((1 << Self::BITS) - 1))
    }
}

/// Names one copy, by its id and a serial number that its key's later copies do not have. As one
/// word, it takes the smallest allocation in moka.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Ticket(u64);

impl Ticket {
    pub(super) fn new(id: CopyId, serial: u16) -> Self {
        Self(u64::from(serial) << CopyId::BITS | id.0)
    }

    #[inline]
    pub(super) fn id(self) -> CopyId {
        CopyId::of(self.0)
    }
}

/// By the id alone, so that moka counts the uses of a key and not of one copy.
impl Hash for Ticket {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

#[derive(Clone, Copy)]
pub(super) struct Stay {
    pub(super) weight: u32,
    /// On the real clock.
    pub(super) ends: Tick,
}

struct UntilItEnds;

impl Expiry<Ticket, Stay> for UntilItEnds {
    fn expire_after_create(&self, _: &Ticket, stay: &Stay, _: Instant) -> Option<Duration> {
        Some(stay.ends.remaining())
    }
}

/// A copy that has to go.
pub(super) enum Dismissal {
    Displaced(Ticket),
    Expired(Ticket, Stay),
}

/// The newest copies, which moka has yet to judge. TinyLFU would refuse one that has not been read.
#[derive(Default)]
struct Window {
    by_age: BTreeMap<u64, (Ticket, Stay)>,
    ages: HashMap<Ticket, u64>,
    next_age: u64,
    weight: u64,
}

impl Window {
    fn push(&mut self, ticket: Ticket, stay: Stay) {
        self.remove(ticket);
        self.next_age += 1;
        self.ages.insert(ticket, self.next_age);
        self.by_age.insert(self.next_age, (ticket, stay));
        self.weight += u64::from(stay.weight);
    }

    fn remove(&mut self, ticket: Ticket) -> Option<(Ticket, Stay)> {
        let (ticket, stay) = self.by_age.remove(&self.ages.remove(&ticket)?)?;
        self.weight -= u64::from(stay.weight);
        Some((ticket, stay))
    }

    /// Takes the oldest if there are too many. The newest stays, whatever it weighs.
    fn pop_overflow(&mut self, room: u64) -> Option<(Ticket, Stay)> {
        let count = self.by_age.len() as u64;
        if count <= 1 || self.weight <= room && count <= WIDEST_WINDOW {
            return None;
        }
        let (_, (oldest, _)) = self.by_age.first_key_value()?;
        self.remove(*oldest)
    }
}

pub(super) struct Residents {
    /// A copy reports its hits until its count has reached this. Both wrap round.
    report_until: AtomicU16,
    /// Boxed, since its writes would push the field above out of the readers' caches.
    inner: Box<Inner>,
}

struct Inner {
    moka: moka::sync::Cache<Ticket, Stay, RandomState>,
    policy: Policy,
    capacity: u64,
    /// The part of the capacity that the window has. Zero if there is none.
    window_room: u64,
    window: Mutex<Window>,
    dismissed: Arc<Mutex<Vec<Dismissal>>>,
    /// Copies that have gone, which moka is told of before it takes a new one, or by the next
    /// sweep. Telling it takes longer than all the rest of an eviction.
    removed: Mutex<Vec<Ticket>>,
    /// The weight that moka has been given since it last made room.
    unsettled: AtomicU64,
    /// Whether it is nearly full. Otherwise no copy has to go, and uses are not worth counting.
    is_crowded: AtomicBool,
    stored_in_period: AtomicU64,
}

impl Residents {
    pub(super) fn new(config: &Config, is_weighed: bool) -> Self {
        let capacity = config.capacity;
        let (eviction, window_room) = match config.policy {
            Policy::Lfu if capacity > 1 => {
                let room =
                    if is_weighed { capacity / 100 } else { WIDEST_WINDOW.min(capacity / 10) };
                (EvictionPolicy::tiny_lfu(), room.max(1))
            }
            _ => (EvictionPolicy::lru(), 0),
        };
        let dismissed = Arc::<Mutex<Vec<Dismissal>>>::default();
        let heard = dismissed.clone();
        let listener = move |ticket: Arc<Ticket>, stay, cause| match cause {
            RemovalCause::Size => heard.lock().push(Dismissal::Displaced(*ticket)),
            RemovalCause::Expired => heard.lock().push(Dismissal::Expired(*ticket, stay)),
            RemovalCause::Explicit | RemovalCause::Replaced => {}
        };
        let mut builder = moka::sync::Cache::builder()
            .max_capacity(capacity - window_room)
            .eviction_policy(eviction)
            .expire_after(UntilItEnds)
            .eviction_listener(listener);
        // With a weigher, moka makes its table of uses a quarter as large, which costs hits.
        if is_weighed {
            builder = builder.weigher(|_, stay: &Stay| stay.weight);
        }
        let moka = builder.build_with_hasher(RandomState::default());
        let inner = Inner {
            moka,
            policy: config.policy,
            capacity,
            window_room,
            window: Mutex::default(),
            dismissed,
            removed: Mutex::default(),
            unsettled: AtomicU64::new(0),
            is_crowded: AtomicBool::new(false),
            stored_in_period: AtomicU64::new(0),
        };
        Self { report_until: AtomicU16::new(0), inner: Box::new(inner) }
    }

    pub(super) fn could_hold(&self, weight: u32) -> bool {
        u64::from(weight) <= self.inner.capacity
    }

    /// Whether moka should hear of a hit on the copy that has this count of `reports`.
    #[inline(always)]
    pub(super) fn wants_report(&self, reports: &AtomicU16) -> bool {
        reports.load(Relaxed) != self.report_until.load(Relaxed)
    }

    #[cold]
    pub(super) fn report_hit(&self, ticket: Ticket, reports: &AtomicU16) {
        let limit = self.report_until.load(Relaxed);
        let left = limit.wrapping_sub(reports.load(Relaxed)).clamp(1, REPORTS);
        reports.store(limit.wrapping_sub(left - 1), Relaxed);
        self.inner.moka.get(&ticket);
    }

    /// Takes a new copy in, and returns those that have to go.
    pub(super) fn add(&self, ticket: Ticket, stay: Stay) -> Vec<Dismissal> {
        let inner = &*self.inner;
        if inner.window_room == 0 {
            self.hand_to_moka(ticket, stay);
        } else {
            // A key that is loaded again and again earns its place.
            if inner.is_crowded.load(Relaxed) {
                inner.moka.get(&ticket);
            }
            inner.window.lock().push(ticket, stay);
            loop {
                let overflow = inner.window.lock().pop_overflow(inner.window_room);
                let Some((oldest, stay)) = overflow else { break };
                self.hand_to_moka(oldest, stay);
            }
        }
        self.count_towards_period(stay.weight);
        std::mem::take(&mut inner.dismissed.lock())
    }

    /// Left to itself, moka would run over its capacity for a while, and would count hits before
    /// the new copies that they were on. Settling for every copy would fragment the heap.
    fn hand_to_moka(&self, ticket: Ticket, stay: Stay) {
        let Inner { moka, unsettled, is_crowded, .. } = &*self.inner;
        let weight = u64::from(stay.weight);
        let waiting = unsettled.fetch_add(weight, Relaxed) + weight;
        let room = self.inner.capacity - self.inner.window_room;
        let at_most = moka.weighted_size() + waiting;
        self.report_removed(REMOVALS_PER_COPY);
        moka.insert(ticket, stay);
        if at_most >= room || waiting > room / SETTLINGS {
            unsettled.store(0, Relaxed);
            moka.run_pending_tasks();
            let is_nearly_full = moka.weighted_size() >= room - room / 8;
            is_crowded.store(at_most >= room || is_nearly_full, Relaxed);
        }
    }

    fn count_towards_period(&self, weight: u32) {
        let Inner { policy, capacity, is_crowded, stored_in_period, .. } = &*self.inner;
        if *policy == Policy::Fifo || !is_crowded.load(Relaxed) {
            return;
        }
        let stored = stored_in_period.fetch_add(weight.into(), Relaxed) + u64::from(weight);
        if stored >= capacity / PERIODS {
            stored_in_period.store(0, Relaxed);
            self.report_until.fetch_add(REPORTS, Relaxed);
        }
    }

    pub(super) fn remove(&self, ticket: Ticket) {
        if self.inner.window.lock().remove(ticket).is_none() {
            self.inner.removed.lock().push(ticket);
        }
    }

    pub(super) fn has_removed(&self) -> bool {
        !self.inner.removed.lock().is_empty()
    }

    /// The latest first. One key's tickets share a hash, so they must not pile up in moka.
    fn report_removed(&self, most: usize) {
        let removed = {
            let mut all = self.inner.removed.lock();
            match all.len().checked_sub(most) {
                Some(rest) => all.split_off(rest),
                None => std::mem::take(&mut *all),
            }
        };
        for ticket in removed {
            self.inner.moka.invalidate(&ticket);
        }
    }

    /// Returns the copies that have expired, and any others that have to go.
    pub(super) fn expire(&self) -> Vec<Dismissal> {
        self.report_removed(usize::MAX);
        self.inner.moka.run_pending_tasks();
        let mut dismissed = std::mem::take(&mut *self.inner.dismissed.lock());
        let now = Tick::now();
        let mut window = self.inner.window.lock();
        let expired = window.by_age.values().filter(|(_, stay)| stay.ends <= now);
        for (ticket, stay) in expired.copied().collect::<Vec<_>>() {
            window.remove(ticket);
            dismissed.push(Dismissal::Expired(ticket, stay));
        }
        dismissed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tickets_of_a_key_that_is_written_often_do_not_pile_up() {
        let config = Config { policy: Policy::Lru, capacity: 100_000, ..Config::DEFAULT };
        let residents = Residents::new(&config, false);
        for serial in 0..1000 {
            let ticket = Ticket::new(CopyId(1), serial);
            residents.add(ticket, Stay { weight: 1, ends: Tick::now() + Duration::from_secs(600) });
            residents.remove(ticket);
        }
        assert_eq!(residents.inner.moka.iter().count(), 1);
    }
}
