//! A read from its first look until its load has been stored.

use std::sync::Arc;

use super::audit::Audit;
use super::item::{Item, Phase};
use super::lookup::{Lookup, Wanted};
use super::share::Patience;
use super::{Caller, Mode, fill, held_back, lease, share, tracked};
use crate::background::assert_same_process;
use crate::clock::{Tick, nanos};
use crate::dependency::{Frame, Replica, Watchlist, serve_stand_in};
use crate::flight::Setback;
use crate::instance::Core;
use crate::key::{Key, Value};
use crate::store::Hold;
use crate::telemetry::Count;
use crate::transaction::{Scope, open_in_task};

pub(crate) struct Read {
    lookup: Lookup,
    /// Orders the caller against other callers' loads.
    ticket: u64,
    audit: Audit,
    /// While the caller runs its body.
    load: Option<Load>,
}

struct Load {
    frame: Arc<Frame>,
    span: tracing::Span,
    /// Its leases.
    hold: Option<Hold>,
}

impl Drop for Load {
    fn drop(&mut self) {
        self.frame.end();
    }
}

impl Read {
    pub(crate) fn new(
        core: Arc<Core>,
        keys: impl IntoIterator<Item = Key>,
        caller: Caller,
    ) -> Self {
        let ticket = core.flights().ticket();
        Self {
            lookup: Lookup::new(core, keys, caller),
            ticket,
            audit: Audit::default(),
            load: None,
        }
    }

    /// Whether the running call may take a local copy of any key without the checks made here.
    pub(crate) fn may_skip(core: &Core) -> bool {
        Frame::current().is_none()
            && Scope::current().is_none_or(|scope| !scope.may_have_touched(core))
    }

    /// Answers from the tiers alone.
    pub(crate) async fn get(&mut self) {
        self.lookup.caller.mode = Mode::Get;
        let began = self.begin();
        self.lookup.look(Wanted::Fresh).await;
        self.lookup.tell_parent_of_answers(began);
        self.lookup.count_misses();
    }

    /// Answers what the tiers and other callers can, and starts the load of the rest. The caller
    /// then runs its body in [`frame`](Self::frame), and ends with `fill` or `fail`.
    ///
    /// Returns a value to serve while a single key is reloaded in the background.
    pub(crate) async fn resolve(&mut self) -> Option<Value> {
        let began = self.begin();
        let mut audited = Vec::new();
        let mut hold = None;
        if self.lookup.placement.is_outside() {
            self.lookup.look(Wanted::NotDue).await;
            audited = Audit::choose(&self.lookup);
            if self.lookup.items.iter().any(Item::is_open) {
                hold = Box::pin(self.contend()).await;
            }
        } else {
            // A transaction may see uncommitted rows, or an old snapshot, so it shares no load.
            self.lookup.look(Wanted::Fresh).await;
        }
        self.lookup.tell_parent_of_answers(began);
        self.audit.set_aside(&mut self.lookup, audited);
        if self.is_answered() {
            return None;
        }
        let meanwhile = self.value_for_meanwhile();
        self.lookup.count_misses();
        self.start_load(hold);
        meanwhile
    }

    /// Returns the time, if the call is in another's body.
    fn begin(&mut self) -> Tick {
        self.lookup.screen();
        let now = if self.lookup.parent.is_some() { Tick::now() } else { Tick::default() };
        self.lookup.tell_parent_of_keys(now);
        now
    }

    /// Waits for those who are loading the open keys, here or elsewhere, or takes their leases.
    async fn contend(&mut self) -> Option<Hold> {
        assert_same_process();
        let lookup = &mut self.lookup;
        let mut patience = Patience::new(lookup, lookup.caller.mode != Mode::Blocking);
        share::heed_setbacks(lookup, &mut patience);
        share::wait_or_lead(lookup, self.ticket, patience).await;
        share::heed_setbacks(lookup, &mut patience);
        if !lookup.items.iter().any(Item::is_open) {
            return None;
        }
        Some(lease::acquire(lookup, patience, None).await)
    }

    fn value_for_meanwhile(&mut self) -> Option<Value> {
        let lookup = &mut self.lookup;
        if lookup.caller.mode != Mode::Background || !lookup.placement.is_outside() {
            return None;
        }
        let now = lookup.core.now();
        let old = lookup.take_old(0, now)?;
        lookup.items[0].count_hit(&lookup.core, &old, now);
        Some(old.held.value)
    }

    fn start_load(&mut self, hold: Option<Hold>) {
        let Lookup { core, parent, .. } = &self.lookup;
        let making = |item: &Item| (core.identity(), Some(item.key.target.id));
        let making: Vec<_> = self.lookup.missing().map(making).collect();
        let outcome = tracing::field::Empty;
        // Not entered: the body's events belong to the caller's span.
        let span =
            tracing::info_span!("cache.load", cache = core.name(), keys = making.len(), outcome);
        if !self.only_audits() {
            core.telemetry().add(Count::Loads, 1);
        }
        let frame = Frame::new(parent.clone(), making, core.token_life(), self.replica());
        frame.name_cache(core.name());
        self.load = Some(Load { frame, span, hold });
    }

    fn replica(&self) -> Replica {
        let core = &self.lookup.core;
        let mut replica = Replica { lag: core.config().replica_lag, ..Replica::default() };
        if !core.config().has_replicas() {
            return replica;
        }
        let former = core.former_dependencies.lock();
        let mut watchlists = Vec::new();
        for item in self.lookup.missing() {
            let is_caught_up =
                matches!(&item.phase, Phase::Loading(_, it) if it.lags_until.is_none());
            replica.lacks_key |= !is_caught_up;
            watchlists.extend(former.get(item.key.target.id));
        }
        replica.former_sources = Watchlist::sources_of(watchlists);
        replica
    }

    /// What the load's body runs in.
    pub(crate) fn frame(&self) -> Option<Arc<Frame>> {
        self.load.as_ref().map(|load| load.frame.clone())
    }

    /// Ends the load with a value for each missing key in turn, or `None` if that is not to be stored.
    pub(crate) async fn fill(&mut self, mut values: Vec<Option<Value>>) {
        let Some((frame, hold)) = self.stop_load("loaded") else { return };
        let lookup = &mut self.lookup;
        tracked::judge_load(lookup, &frame);
        if let Some(parent) = &lookup.parent {
            for value in values.iter().flatten() {
                parent.inherit(lookup.core.own_limit(value));
            }
        }
        if !lookup.placement.is_outside() {
            return Box::pin(held_back::leave_to_transaction(lookup, &frame, values)).await;
        }
        // The body may have taken up a transaction that began in another task.
        if lookup.caller.parameters.could_hold_a_transaction() && !open_in_task().is_empty() {
            values.fill(None);
        }
        fill::store(lookup, hold, &frame, values).await;
        if !self.audit.is_empty() {
            Box::pin(self.audit.judge(lookup, &frame)).await;
        }
    }

    /// Ends a load whose body has returned an error. Returns as [`rescue`](Self::rescue) does.
    pub(crate) async fn fail(&mut self) -> bool {
        let only_audits = self.only_audits();
        let frame = self.frame();
        self.give_up();
        if let (true, Some(frame)) = (only_audits, frame) {
            self.audit.note_failure(&self.lookup);
            Box::pin(self.audit.judge(&mut self.lookup, &frame)).await;
        }
        self.rescue().await
    }

    /// Ends the load without a value, and lets the waiters try for themselves.
    pub(crate) fn give_up(&mut self) {
        let only_audits = self.only_audits();
        if self.stop_load("failed").is_some() && !only_audits {
            self.lookup.core.telemetry().add(Count::FailedLoads, 1);
        }
        let Lookup { core, items, .. } = &mut self.lookup;
        for item in items.iter_mut().filter(|item| matches!(item.phase, Phase::Loading(..))) {
            if let Phase::Loading(leader, _) = item.reopen() {
                core.setbacks().note(item.key.target.id, Setback::Failed, core.now());
                leader.fail();
            }
        }
    }

    /// After `give_up`, answers every key from its audited hit or its old entry, if each has one
    /// that may be served. Returns whether it did.
    pub(crate) async fn rescue(&mut self) -> bool {
        self.audit.restore_hits(&mut self.lookup);
        if self.is_answered() {
            return true;
        }
        let lookup = &mut self.lookup;
        if !lookup.placement.is_outside() || lookup.missing().any(|item| item.old.is_none()) {
            return false;
        }
        // An old entry may have been evicted during the load.
        for item in &mut lookup.items {
            item.old = None;
        }
        lookup.look(Wanted::Fresh).await;
        for place in lookup.open_places() {
            lookup.serve_after_failure(place);
        }
        let is_rescued = self.is_answered();
        if is_rescued {
            serve_stand_in();
        }
        is_rescued
    }

    fn stop_load(&mut self, outcome: &'static str) -> Option<(Arc<Frame>, Option<Hold>)> {
        let mut load = self.load.take()?;
        self.lookup.tell_parent_of_snapshot(&load.frame);
        if self.only_audits() {
            load.span.record("outcome", "audited");
        } else {
            load.span.record("outcome", outcome);
            let core = &self.lookup.core;
            let took = load.frame.began().elapsed();
            core.telemetry().add(Count::LoadNanos, nanos(took));
            #[cfg(feature = "metrics")]
            if let Some(manager) = core.engine().label.get() {
                crate::telemetry::export::load_finished(manager, core.name(), took);
            }
        }
        Some((load.frame.clone(), load.hold.take()))
    }

    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.lookup.core
    }

    pub(crate) fn caller(&mut self) -> &mut Caller {
        &mut self.lookup.caller
    }

    /// For each key, its value if it needs no load.
    pub(crate) fn answers(&self) -> impl Iterator<Item = Option<&Value>> {
        self.lookup.items.iter().map(Item::answer)
    }

    /// The answer for a single key.
    pub(crate) fn into_answer(mut self) -> Option<Value> {
        match self.lookup.items.pop()?.phase {
            Phase::Answered(held, _) => Some(held.value),
            _ => None,
        }
    }

    pub(crate) fn is_answered(&self) -> bool {
        self.lookup.missing().next().is_none()
    }

    pub(crate) fn is_leading(&self) -> bool {
        self.lookup.items.iter().any(|item| matches!(item.phase, Phase::Loading(..)))
    }

    /// False if `fill` has no use for the values, which then need not be copied.
    pub(crate) fn wants_values(&self) -> bool {
        let limits_parent =
            self.lookup.parent.is_some() && self.lookup.core.typed().has_own_lives();
        self.is_leading() || limits_parent || held_back::scope_of(&self.lookup).is_some()
    }

    pub(crate) fn is_audited(&self) -> bool {
        !self.audit.is_empty()
    }

    /// Whether the body runs for nothing but an audit.
    pub(crate) fn only_audits(&self) -> bool {
        self.is_audited() && self.audit.len() == self.lookup.missing().count()
    }

    /// Shows an audit what a run of the body gave for each key. Returns whether it wants another.
    pub(crate) fn compare(&mut self, value_of: &mut dyn FnMut(&Key) -> Value) -> bool {
        self.audit.compare(&self.lookup, value_of)
    }

    /// As `compare`, for a run that failed.
    pub(crate) fn retries_audit(&mut self) -> bool {
        self.only_audits() && self.audit.retries(&self.lookup)
    }
}
