//! All of a local copy but its key and value, laid out so that a hit reads little memory.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};
use std::sync::{Arc, OnceLock};

use super::policy::{CopyId, Ticket};
use super::{Held, Life, LocalCopy};
use crate::clock::Tick;
use crate::dependency::{FollowedLog, Limit, Watchlist, alerts_so_far};
use crate::key::Value;

pub(super) struct Label {
    pub(super) ticket: Ticket,
    /// When hits leave the fast path: for a reload, or under `idle_ttl` to note a use.
    due: AtomicU64,
    pub(super) fetched: Tick,
    /// How often its cache had been cleared when it was kept. A sweep frees it long before this
    /// count could come round again.
    clears: u32,
    rest: Option<Box<Rest>>,
    /// The count of alerts at which `rest` last let a plain reader pass. While that count stands
    /// still, a hit need not follow the pointer.
    passed_at: AtomicU64,
    /// Counts its hits, for [`Residents::wants_report`](super::policy::Residents::wants_report).
    pub(super) reports: AtomicU16,
    pub(super) is_put: bool,
    logs: Logs,
}

/// The first log that a cache's copies depend on, which is normally the only one. A hit reads it
/// here, and need not follow a copy's pointers.
pub(super) type UsualLog = OnceLock<Arc<FollowedLog>>;

/// Which databases' logs a copy depends on.
#[derive(Clone, Copy, PartialEq)]
enum Logs {
    None,
    Usual,
    Others,
}

/// What most copies do without.
struct Rest {
    life: Life,
    nodes: u64,
    variant: u64,
    watchlist: Option<Arc<Watchlist>>,
    limit: Limit,
    put_at: Option<Tick>,
}

impl Label {
    /// Ignores the value in `copy`.
    pub(super) fn new(
        ticket: Ticket,
        copy: LocalCopy,
        due: Tick,
        clears: u64,
        usual: &UsualLog,
    ) -> Self {
        let LocalCopy { held, life, fetched, nodes } = copy;
        let Held { variant, watchlist, limit, put_at, .. } = held;
        let is_plain = life == Life::until(due)
            && nodes == 1
            && variant == 0
            && watchlist.is_none()
            && limit == Limit::NONE
            && put_at.is_none_or(|put_at| put_at == fetched);
        let logs = match watchlist.as_deref().map_or(&[][..], Watchlist::logs) {
            [] => Logs::None,
            [log] if Arc::ptr_eq(log, usual.get_or_init(|| log.clone())) => Logs::Usual,
            _ => Logs::Others,
        };
        let rest = Rest { life, nodes, variant, watchlist, limit, put_at };
        Self {
            ticket,
            due: AtomicU64::new(due.0),
            fetched,
            clears: clears as u32,
            rest: if is_plain { None } else { Some(Box::new(rest)) },
            passed_at: AtomicU64::new(u64::MAX),
            reports: AtomicU16::new(0),
            is_put: put_at.is_some(),
            logs,
        }
    }

    #[inline]
    pub(super) fn id(&self) -> CopyId {
        self.ticket.id()
    }

    /// Whether its cache, which has had this many `clears`, has had none since it was kept.
    #[inline]
    pub(super) fn is_uncleared(&self, clears: u64) -> bool {
        self.clears == clears as u32
    }

    #[inline]
    pub(super) fn due(&self) -> Tick {
        Tick(self.due.load(Relaxed))
    }

    pub(super) fn put_off(&self, due: Tick) {
        self.due.fetch_max(due.0, Relaxed);
    }

    /// Whether it was made for this `variant`, and none of its dependencies is written or touched.
    #[inline(always)]
    pub(super) fn fits(&self, variant: u64) -> bool {
        match &self.rest {
            None => variant == 0,
            Some(_) if variant == 0 && self.passed_at.load(Relaxed) == alerts_so_far() => true,
            Some(rest) => self.rest_fits(rest, variant),
        }
    }

    fn rest_fits(&self, rest: &Rest, variant: u64) -> bool {
        let alerts = alerts_so_far();
        let fits =
            rest.variant == variant && rest.watchlist.as_deref().is_none_or(Watchlist::is_quiet);
        if fits && variant == 0 {
            self.passed_at.store(alerts, Relaxed);
        }
        fits
    }

    /// For a copy that [is a put's](Self::is_put).
    #[inline]
    pub(super) fn put_at(&self) -> Tick {
        self.rest.as_ref().and_then(|rest| rest.put_at).unwrap_or(self.fetched)
    }

    pub(super) fn is_tracked(&self) -> bool {
        self.logs != Logs::None
    }

    /// As [`Held::confirmed`].
    #[inline(always)]
    pub(super) fn confirmed(&self, usual: &UsualLog) -> Option<Tick> {
        match self.logs {
            Logs::None => None,
            Logs::Usual => usual.get().map(|log| log.confirmed()),
            Logs::Others => self.watchlist()?.confirmed(),
        }
    }

    pub(super) fn life(&self) -> Life {
        self.rest.as_ref().map_or(Life::until(self.due()), |rest| rest.life)
    }

    pub(super) fn watchlist(&self) -> Option<&Arc<Watchlist>> {
        self.rest.as_ref()?.watchlist.as_ref()
    }

    pub(super) fn nodes(&self) -> u64 {
        self.rest.as_ref().map_or(1, |rest| rest.nodes)
    }

    pub(super) fn held(&self, value: Value) -> Held {
        let rest = self.rest.as_deref();
        Held {
            value,
            variant: rest.map_or(0, |rest| rest.variant),
            watchlist: self.watchlist().cloned(),
            limit: rest.map_or(Limit::NONE, |rest| rest.limit),
            put_at: self.is_put.then(|| self.put_at()),
        }
    }
}
