//! A guard whose scope has yet to be entered.
//!
//! If it ends that way, its task's writes were meant for its transaction. So it keeps them as
//! evictions, and changes nothing else about a call, since the scope may still come.

use std::collections::BTreeSet;
use std::panic::Location;

use parking_lot::Mutex;

use super::{Listing, Scope, Write};

const NEVER_ENTERED: &str = "a `CommitGuard` was committed though nothing ran in its scope, so \
    its transaction's reads may have been cached and its evictions made too early; run the calls \
    in `guard.scope(..)`, or use `aftercommit::begin`";

pub(crate) struct Unentered {
    listing: Listing,
    made_at: &'static Location<'static>,
}

impl Unentered {
    #[track_caller]
    pub(crate) fn new(scope: Scope) -> Self {
        Self { listing: Listing::of_task(scope), made_at: Location::caller() }
    }

    /// Hands the running task's `writes`, which have been made, to each one that it has.
    pub(crate) fn tell(writes: &[Write]) {
        for scope in Scope::listed_for_task().iter().filter(|scope| !scope.is_attached()) {
            let evictions = writes.iter().cloned().map(Write::into_eviction);
            scope.root.state.lock().regardless.extend(evictions);
        }
    }

    /// Its user knows of scopes, and so meant the earlier writes to be outside.
    pub(crate) fn enter(self) {
        self.listing.scope().root.state.lock().regardless.clear();
    }

    pub(crate) fn commit(self) {
        static WARNED: Mutex<BTreeSet<&Location<'_>>> = Mutex::new(BTreeSet::new());
        let state = self.listing.scope().root.state.lock();
        let is_for_callbacks = !state.log.is_empty() && state.regardless.is_empty();
        drop(state);
        if !is_for_callbacks && WARNED.lock().insert(self.made_at) {
            tracing::warn!(made_at = %self.made_at, "{NEVER_ENTERED}");
        }
    }
}
