//! The end of a load: storing its values, keeping local copies, and answering those who wait.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::Mode;
use super::item::{Attempt, Lease, Phase};
use super::lookup::Lookup;
use crate::clock::Tick;
use crate::codec::Flags;
use crate::dependency::{Dependencies, Frame, Limit, Question, Source};
use crate::flight::{Leader, Setback};
use crate::instance::{Core, Prepared};
use crate::key::{Key, Value};
use crate::local::{Held, Life, LocalCopy};
use crate::store::{Hold, Op, Payload, Reply, Round, Verdict};
use crate::telemetry::{Count, EventKind};

/// How long Redis remembers that a cache's loads have dependencies, past its last entry.
const SIGN_LIFE: Duration = Duration::from_secs(7 * 24 * 3600);

/// All that the keys of one generation depend on.
struct Group {
    dependencies: Arc<Dependencies>,
    /// Whether Redis has all of our writes to them.
    is_delivered: bool,
    /// If not, the value is known to be current only when its load began.
    confirms: bool,
    /// Once one of the keys is being filled.
    confirmation: Option<Question>,
    is_confirmed: bool,
}

/// A loaded value that waits for the store's reply.
struct Loaded {
    place: usize,
    leader: Leader,
    attempt: Box<Attempt>,
    held: Held,
    prepared: Option<Prepared>,
    /// The key of its [`Group`].
    group: usize,
    fill_step: Option<usize>,
    /// What to keep if the fill is accepted.
    copy: Option<LocalCopy>,
}

/// Stores what a load made in `frame`. `values` has one for each missing key in turn, or `None` if
/// that is not to be stored.
pub(super) async fn store(
    lookup: &mut Lookup,
    hold: Option<Hold>,
    frame: &Frame,
    values: Vec<Option<Value>>,
) {
    let core = lookup.core.clone();
    let found = record_dependencies(lookup, frame, &values).await;
    let limit = frame.limit().and(replica_limit(&core, frame, found.as_deref()));

    // In the middle of a chain of loads, each level would confirm the tokens of all below it. Those
    // who came too late to take an unconfirmed value find it in Redis.
    let is_mid_chain =
        lookup.parent.is_some() && found.iter().flatten().any(Dependencies::is_inherited);
    let confirms = !(is_mid_chain && core.shares_values());

    let mut round = Round::default();
    let mut groups = HashMap::<usize, Group>::default();
    let mut all_loaded = Vec::with_capacity(values.len());
    // Whether the steps below use up every lease that `hold` may have.
    let mut uses_up_leases = true;
    let missing = lookup.items.iter_mut().enumerate().filter(|(_, item)| item.is_missing());
    for ((place, item), value) in missing.zip(values) {
        let was_open = item.is_open();
        let Phase::Loading(leader, attempt) = item.reopen() else {
            uses_up_leases &= !was_open;
            continue;
        };
        uses_up_leases &= !matches!(attempt.lease, Lease::Unknown);
        let key = &item.key;
        let mut limit = limit;
        if let Some(lags_until) = attempt.lags_until
            && !frame.has_read_primary()
        {
            limit = limit.and(Limit::until(lags_until));
        }
        if let Some(parent) = &lookup.parent {
            parent.inherit(limit);
        }

        let (Some(value), Some(found)) = (&value, &found) else {
            abandon(&core, &mut round, key, &attempt);
            if value.is_some() {
                // It has a stand-in in it, or dependencies that a waiter would not learn of.
                leader.fail();
            } else {
                core.setbacks().note(key.target.id, Setback::Refused, core.now());
                leader.refuse();
            }
            continue;
        };
        core.setbacks().forget(key.target.id);
        let group_key = Arc::as_ptr(&attempt.generation).addr();
        let group =
            groups.entry(group_key).or_insert_with(|| Group::new(&attempt, found, confirms));
        let variant = lookup.caller.reader.variant;
        let held = Held {
            value: value.clone(),
            variant,
            watchlist: group.dependencies.watchlist(),
            limit: limit.and(core.own_limit(value)),
            put_at: None,
        };
        if let Some(watchlist) = &held.watchlist
            && core.config().has_replicas()
        {
            let forgotten =
                core.former_dependencies.lock().insert(key.target.id, watchlist.clone());
            drop(forgotten);
        }
        let prepared = Prepared::new(&core, key, value, variant, limit);
        let mut loaded = Loaded {
            place,
            leader,
            attempt,
            held,
            prepared,
            group: group_key,
            fill_step: None,
            copy: None,
        };
        loaded.send(&core, &mut round, key, group);
        all_loaded.push(loaded);
    }
    if let Some(found) = &found {
        note_dependencies(lookup, &mut round, found, &all_loaded);
    }

    // Taken before the fill is sent: whoever begins later may have seen a write that follows it.
    let ticket = core.flights().next_ticket();
    let replies = round.send();
    // Otherwise dropping the hold abandons all of its leases.
    if let Some(hold) = hold
        && uses_up_leases
    {
        hold.forget();
    }
    let replies = replies.await;

    for group in groups.values_mut() {
        if let Some(question) = &group.confirmation {
            group.is_confirmed = group.dependencies.is_confirmed(question, &replies);
        }
    }
    for loaded in all_loaded {
        let (key, group) = (&lookup.items[loaded.place].key, &groups[&loaded.group]);
        loaded.land(&core, key, group, &replies, ticket);
    }
}

/// What the body turned out to depend on. `None` if its values cannot be stored or shared.
async fn record_dependencies(
    lookup: &Lookup,
    frame: &Frame,
    values: &[Option<Value>],
) -> Option<Vec<Dependencies>> {
    let is_loading = lookup.items.iter().any(|item| matches!(item.phase, Phase::Loading(..)));
    if !is_loading || values.iter().all(Option::is_none) || frame.is_spoiled() {
        return None;
    }
    let needs_redis = || frame.sources().iter().any(|source| source.marks_last().is_some());
    if lookup.caller.mode == Mode::Blocking && needs_redis() {
        return None;
    }
    let is_own = |source: &Source| match &lookup.items[..] {
        [item] => lookup.core.space().sources_of(&item.key.target).contains(source),
        _ => false,
    };
    match frame.record(is_own).await {
        Ok(found) => Some(found),
        Err(why) => {
            lookup.core.local().puts().note_load(true);
            lookup.core.warn_of_untrackable(why);
            None
        }
    }
}

/// A value that may have come from a replica is kept only until that has the last write to each of
/// the dependencies that were `found`.
fn replica_limit(core: &Core, frame: &Frame, found: Option<&[Dependencies]>) -> Limit {
    if !core.config().has_replicas() || frame.has_read_primary() {
        return Limit::NONE;
    }
    let last_write = found.into_iter().flatten().map(Dependencies::last_write).max();
    match last_write.map(|written| written + core.config().replica_lag) {
        Some(caught_up) if frame.began() < caught_up => {
            Limit::until(core.engine().clock.at(caught_up))
        }
        _ => Limit::NONE,
    }
}

/// Tells this instance's readers, and all instances' puts, whether the cache's loads have
/// dependencies.
fn note_dependencies(
    lookup: &Lookup,
    round: &mut Round,
    found: &[Dependencies],
    loaded: &[Loaded],
) {
    let core = &lookup.core;
    // Each further cache of a stacked function adds two, its key and its generation. Those hold
    // the same value, so they do not count.
    let count: usize = found.iter().map(|found| found.sources().len()).sum();
    if count > 2 * lookup.caller.caches_below {
        core.local().puts().note_load(true);
        if core.is_shared() && !round.is_empty() {
            let op = Op::Watch { life: core.token_life() + SIGN_LIFE, since: None };
            round.push(core.store(), &core.dependent_sign(), op);
        }
    } else if loaded.iter().any(|loaded| loaded.held.value.is_some()) {
        // A load that finds no row may return before it gets to its dependencies.
        core.local().puts().note_load(false);
    }
}

fn abandon(core: &Core, round: &mut Round, key: &Key, attempt: &Attempt) {
    if let Lease::Granted(lease, _) = attempt.lease {
        round.push(core.store(), &key.target, Op::Abandon(lease));
    }
}

impl Group {
    fn new(attempt: &Attempt, found: &[Dependencies], confirms: bool) -> Self {
        let dependencies = match found {
            [] => attempt.generation.clone(),
            _ => Arc::new(attempt.generation.and(found)),
        };
        let is_delivered = !dependencies.is_undelivered();
        Self { dependencies, is_delivered, confirms, confirmation: None, is_confirmed: false }
    }
}

impl Loaded {
    /// Adds the step that uses up the key's lease: a fill if possible, and otherwise an abandon.
    fn send(&mut self, core: &Core, round: &mut Round, key: &Key, group: &mut Group) {
        let Lease::Granted(lease, origin) = self.attempt.lease else { return };
        let dependencies = &group.dependencies;
        if !group.is_delivered
            || core.space().is_undelivered(&key.target)
            || !dependencies.is_complete()
        {
            return abandon(core, round, key, &self.attempt);
        }
        let payload = match &self.prepared {
            Some(prepared) => match prepared.seal(core, origin, dependencies, Flags::default()) {
                Some((payload, copy)) => {
                    self.copy = Some(copy);
                    payload
                }
                None => return abandon(core, round, key, &self.attempt),
            },
            // The value is not to be stored. An empty fill still tells whether the key was written
            // during the load, and so whether those who began to wait meanwhile may take the value.
            None => Payload::NOTHING,
        };
        self.fill_step = Some(round.push(core.store(), &key.target, Op::Fill { lease, payload }));
        if group.confirms {
            group.confirmation.get_or_insert_with(|| dependencies.confirm(round));
        }
    }

    /// Keeps a local copy if it may, and gives the value to the waiters. If the store accepted it,
    /// that is all who came before `fill_ticket`, and otherwise those who came before the load.
    fn land(self, core: &Core, key: &Key, group: &Group, replies: &[Reply], fill_ticket: u64) {
        let Self { leader, attempt, held, prepared, fill_step, copy, .. } = self;
        let Attempt { stamp, mut ticket, began, lease, in_doubt, .. } = *attempt;
        let reply = fill_step.and_then(|step| replies[step]);
        if let (Lease::Granted(_, origin), Some(answer)) = (lease, reply) {
            let is_accepted = answer.verdict == Verdict::Yes && answer.origin == origin;
            if is_accepted && (group.is_confirmed || !group.confirms) {
                let oldest = Tick::now().earlier_by(core.config().unvouched_life());
                let is_behind = held.confirmed().is_some_and(|confirmed| confirmed <= oldest);
                let dependency_moved = held.watchlist.as_ref().is_some_and(|it| it.has_moved());
                let has_moved = core.local().has_moved(&stamp) || dependency_moved;
                if group.is_confirmed && !has_moved && !is_behind {
                    ticket = fill_ticket;
                }
                if let Some(mut copy) = copy {
                    if !group.is_confirmed {
                        copy.fetched = began;
                    }
                    core.local().keep(key, copy, stamp);
                    core.telemetry().events.emit(EventKind::Written, || Some(key.typed.clone()));
                }
            } else {
                core.telemetry().add(Count::RejectedFills, 1);
            }
            return leader.land(held, ticket);
        }

        let is_outage = match lease {
            Lease::Granted(..) => fill_step.is_some() || !group.dependencies.is_answered(),
            Lease::Unknown => true,
            Lease::Refused => false,
        };
        if is_outage
            && !in_doubt
            && !group.dependencies.is_written_here()
            && let Some(life) = prepared.and_then(|prepared| prepared.life(core, core.now()))
        {
            // Without Redis, a value is known to be current only when its load began.
            let ends =
                life.fresh.min(core.engine().clock.at(began) + core.config().unvouched_life());
            if core.now() < ends {
                let copy = LocalCopy {
                    held: held.clone(),
                    life: Life::until(ends),
                    fetched: began,
                    nodes: 1,
                };
                core.local().keep(key, copy, stamp);
            }
        }
        leader.land(held, ticket);
    }
}
