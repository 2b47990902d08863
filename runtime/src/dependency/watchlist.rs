//! A local copy's dependencies, in a form that a hit checks in constant time.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use super::stamps::{Alerts, Stamp};
use super::{FollowedLog, Source};
use crate::clock::Tick;
use crate::key::Target;
use crate::sync::AtomicU64;

pub(crate) struct Watchlist {
    alerts: Alerts,
    /// The count of alerts when every stamp was last found quiet.
    quiet_at: AtomicU64,
    stamps: Box<[(Source, Stamp)]>,
    prefixes: OnceLock<Box<[String]>>,
    /// The databases' logs that name writes to its sources.
    logs: Box<[Arc<FollowedLog>]>,
}

impl Watchlist {
    pub(super) fn new(stamps: Box<[(Source, Stamp)]>) -> Self {
        let alerts = Alerts::default();
        let mut logs = Vec::new();
        for (source, stamp) in &stamps {
            stamp.follow(&alerts);
            if let Some(log) = source.log()
                && !logs.iter().any(|known| Arc::ptr_eq(known, log))
            {
                logs.push(log.clone());
            }
        }
        let quiet_at = AtomicU64::new(u64::MAX);
        Self { alerts, quiet_at, stamps, prefixes: OnceLock::new(), logs: logs.into() }
    }

    /// The rows of a batch share one watchlist, whose sources this gives once.
    pub(crate) fn sources_of(mut watchlists: Vec<&Arc<Self>>) -> Vec<Source> {
        watchlists.dedup_by(|one, other| Arc::ptr_eq(one, other));
        watchlists.into_iter().flat_map(|watchlist| watchlist.sources()).cloned().collect()
    }

    pub(crate) fn logs(&self) -> &[Arc<FollowedLog>] {
        &self.logs
    }

    /// Up to when all of its logs have been delivered. `None` if it has none.
    #[inline]
    pub(crate) fn confirmed(&self) -> Option<Tick> {
        self.logs.iter().map(|log| log.confirmed()).min()
    }

    /// Whether nothing here has been written, or touched by an open transaction.
    #[inline]
    pub(crate) fn is_quiet(&self) -> bool {
        let count = self.alerts.count();
        count == self.quiet_at.load(SeqCst) || self.look(count)
    }

    #[inline(never)]
    fn look(&self, count: u64) -> bool {
        let quiet = !self.stamps.iter().any(|(_, stamp)| stamp.has_moved() || stamp.is_touched());
        if quiet {
            self.quiet_at.store(count, SeqCst);
        }
        quiet
    }

    pub(crate) fn has_moved(&self) -> bool {
        !self.is_quiet() && self.stamps.iter().any(|(_, stamp)| stamp.has_moved())
    }

    /// The prefixes of the caches in Redis that its sources are in.
    pub(crate) fn prefixes(&self) -> &[String] {
        self.prefixes.get_or_init(|| {
            let shared = self.sources().filter(|source| source.marks_last().is_some());
            let all = shared.filter_map(|it| Some(Target::split(it.target.name())?.0));
            BTreeSet::from_iter(all).into_iter().map(str::to_owned).collect()
        })
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = &Source> {
        self.stamps.iter().map(|(source, _)| source)
    }
}
