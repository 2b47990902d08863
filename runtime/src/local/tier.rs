//! What a cache holds in the process: its local copies and its Bloom filter.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::filter::Filter;
use super::{Copies, Held, KeyStamp, LocalCopy, PutCheck, Puts, TouchedKeys};
use crate::clock::Tick;
use crate::config::Config;
use crate::dependency::{CacheSpace, Stamps};
use crate::key::{Key, Kind, Target};
use crate::telemetry::Cause;

pub(crate) struct LocalTier {
    stamps: Arc<Stamps>,
    copies: Arc<Copies>,
    keeps_copies: bool,
    /// Also where every read asks Redis, since a tracked value has no entry there.
    keeps_tracked: bool,
    filter: Option<Filter>,
}

impl LocalTier {
    pub(crate) fn new(
        config: &Config,
        space: &CacheSpace,
        lease: Duration,
        copies: Arc<Copies>,
    ) -> Self {
        let always_asks_redis = space.is_shared() && config.max_staleness.is_zero();
        let has_room = config.holds_values() && config.capacity > 0;
        let filter = match config.filter {
            Some(filter) if config.enabled => {
                Some(Filter::new(filter, (lease * 2).max(config.replica_lag)))
            }
            _ => None,
        };
        Self {
            stamps: space.stamps().clone(),
            copies,
            keeps_copies: has_room && !always_asks_redis,
            keeps_tracked: has_room,
            filter,
        }
    }

    pub(crate) fn copies(&self) -> &Copies {
        &self.copies
    }

    /// Whether values are kept in the process at all.
    pub(crate) fn keeps_copies(&self) -> bool {
        self.keeps_copies
    }

    /// Asks for a strict cache's read lease, which then arrives while its first value loads.
    pub(crate) fn expect_copies(&self) {
        if self.keeps_copies {
            self.copies.parts.trust.cover(None);
        }
    }

    pub(crate) fn clears(&self) -> u64 {
        self.copies.signals.clears.load(SeqCst)
    }

    pub(crate) fn stamp(&self, key: &Target) -> KeyStamp {
        KeyStamp { clears: self.clears(), key: self.stamps.stamp(key.id) }
    }

    pub(crate) fn has_moved(&self, stamp: &KeyStamp) -> bool {
        stamp.clears != self.clears() || stamp.key.has_moved()
    }

    /// Keeps a copy, if values are kept and no stamp has moved.
    pub(crate) fn keep(&self, key: &Key, copy: LocalCopy, stamp: KeyStamp) {
        if self.keeps_copies || self.keeps_tracked && copy.held.confirmed().is_some() {
            self.copies.keep(key, copy, stamp, &|| {});
        }
    }

    /// As `keep`, for a write: no load that began before can replace the copy.
    pub(crate) fn put(&self, key: &Key, copy: LocalCopy, stamp: KeyStamp) -> bool {
        self.keeps_copies
            && self.copies.keep(key, copy, stamp, &|| self.stamps.advance(key.target.id))
    }

    /// Sends the reads of a key, or without an `id` of all keys, down the slow path.
    pub(crate) fn touch(&self, id: Option<u64>) -> TouchedKeys {
        self.copies.signals.touch(id)
    }

    pub(crate) fn puts(&self) -> &PutCheck {
        &self.copies.parts.puts
    }

    /// False for a put's value that is not among those that are `wanted`, and for a value that
    /// nothing would end in a cache whose loads are tracked.
    pub(crate) fn admits(&self, held: &Held, wanted: Puts) -> bool {
        if self.puts().loads_are_tracked() && held.confirmed().is_none() {
            return false;
        }
        held.put_at.is_none_or(|at| self.puts().admits(wanted, at, &self.copies.parts.trust))
    }

    pub(crate) fn filter(&self) -> Option<&Filter> {
        self.filter.as_ref()
    }

    pub(crate) fn filter_bytes(&self) -> u64 {
        self.filter().map_or(0, |filter| filter.bytes(self.clears()))
    }

    /// Whether the Bloom filter knows that the row does not exist.
    pub(crate) fn rules_out(&self, key: &Target) -> bool {
        let Some(filter) = &self.filter else { return false };
        // A database's log names no keys, so the filter would not learn of new rows.
        if self.puts().loads_are_tracked() {
            return false;
        }
        let trust = &self.copies.parts.trust;
        trust.cover(None);
        Tick::now() < trust.until(trust.heard(), Tick::default())
            && filter.rules_out(self.clears(), key.id)
    }

    /// Drops what is held for a target. With a `cause`, a key's copy that was there is reported.
    pub(crate) fn invalidate(&self, kind: Kind, id: u64, cause: Option<Cause>) {
        if kind == Kind::Generation {
            // The stamp moves before the count for puts, which compare it with their claim's, and
            // after it for dependents, which may have read a copy that the count was about to end.
            self.stamps.advance(id);
            self.copies.signals.clears.fetch_add(1, SeqCst);
        } else if let Some(filter) = &self.filter {
            filter.learn(id);
        }
        self.stamps.advance(id);
        if kind == Kind::Key {
            self.copies.remove(id, cause);
        }
    }
}
