//! Taking the leases that let a load be stored, or waiting for the instance that has one.

use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;

use super::item::{Attempt, Item, Lease, Phase};
use super::lookup::{Lookup, Wanted};
use super::share::Patience;
use crate::background::within;
use crate::clock::Tick;
use crate::dependency::{Dependencies, Question};
use crate::flight::NO_WAITER;
use crate::instance::Core;
use crate::local::KeyStamp;
use crate::store::{Answer, Hold, Holder, IfHeld, Op, Reply, Round, Verdict};

/// The bus ends a wait. For a lost message or a lease that expires, a waiter also looks this
/// often in one `lease`, but no sooner than `SHORTEST_POLL`.
const POLLS: u32 = 50;
const SHORTEST_POLL: Duration = Duration::from_millis(200);
/// A value that keeps being replaced by ones that this caller cannot use is loaded anyway.
const MOST_CHANGES: u32 = 3;
/// A caller waits for a lease's holder, and for the one that takes over from it.
const MOST_HOLDERS: u32 = 2;

/// Takes the leases of the keys that the call leads. The result renews them while it is kept.
///
/// With `made_at`, the values exist already, and a key gets its lease only if it has not been
/// written since then.
pub(super) async fn acquire(
    lookup: &mut Lookup,
    patience: Patience,
    made_at: Option<Tick>,
) -> Hold {
    let core = lookup.core.clone();
    let hold = core.hold();
    let mut if_held = what_if_held(lookup, patience);
    let give_up = patience.deadline.min(Tick::now() + core.options().load_wait);
    let poll = SHORTEST_POLL.max(core.options().lease / POLLS);
    let mut last_holder = None;
    let mut holders = 0;
    let mut changes = 0;
    // Only a single key is ever told to wait or to look again.
    let first_id = lookup.items.first().map_or(0, |item| item.key.target.id);
    loop {
        let lease_ended = core.flights().lease_news(first_id);
        let Some(obstacle) = ask(lookup, &hold, if_held, made_at).await else { break };
        if obstacle.verdict == Verdict::Changed {
            changes += 1;
            if changes == MOST_CHANGES {
                if_held = IfHeld::Force;
            }
        } else if lookup.serve_old(0) {
            break;
        } else if let Phase::Leading(_) = &lookup.items[0].phase {
            if last_holder.replace(obstacle.lease) != Some(obstacle.lease) {
                holders += 1;
            }
            if holders > MOST_HOLDERS || give_up <= Tick::now() {
                // Loads keep failing or hang, and instances should not queue one by one.
                if_held = IfHeld::Join;
                continue;
            }
            within(poll.min(give_up.remaining()), lease_ended).await;
            lookup.items[0].count_miss(&core);
        }
        lookup.look(Wanted::ForWaiters(core.flights().next_ticket())).await;
    }
    hold
}

fn what_if_held(lookup: &Lookup, patience: Patience) -> IfHeld {
    let config = lookup.core.config();
    // Another instance's load would leave nothing to take.
    if !config.holds_values() || lookup.core.has_local_values() {
        return IfHeld::Force;
    }
    // A load that waited for another instance could be what that instance is waiting for.
    let may_wait = patience.may_wait && lookup.parent.is_none();
    match &lookup.items[..] {
        [Item { phase: Phase::Leading(leader), .. }] if may_wait && !leader.crowded => IfHeld::Wait,
        [_] => IfHeld::Join,
        // A batch would hold some leases while it waited for others.
        _ => IfHeld::Force,
    }
}

/// A generation that some of the keys have.
struct Generation {
    dependencies: Dependencies,
    /// Once the lease of one of its keys has been asked for.
    question: Option<Question>,
}

/// One key's part of a round.
struct Request {
    place: usize,
    stamp: KeyStamp,
    /// The place of its [`Generation`].
    generation: usize,
    in_doubt: bool,
    /// `None` if Redis cannot be asked, or may lack a write of ours.
    acquire_step: Option<usize>,
    /// The step that asks whether the key was written after `made_at`.
    unwritten_step: Option<usize>,
}

/// One round trip. Returns the answer that says why a key should not be loaded yet.
async fn ask(
    lookup: &mut Lookup,
    hold: &Hold,
    if_held: IfHeld,
    made_at: Option<Tick>,
) -> Option<Answer> {
    let core = lookup.core.clone();
    let mut generations = IndexMap::new();
    let mut requests = Vec::new();
    for place in lookup.open_places() {
        let key = &lookup.items[place].key.target;
        let entry = generations.entry(core.space().generation_of(key).id);
        requests.push(Request {
            place,
            stamp: core.local().stamp(key),
            generation: entry.index(),
            in_doubt: false,
            acquire_step: None,
            unwritten_step: None,
        });
        let dependencies = || Dependencies::of_key(core.space(), key, made_at);
        entry.or_insert_with(|| Generation { dependencies: dependencies(), question: None });
    }
    if requests.is_empty() {
        return None;
    }
    let ticket = core.flights().next_ticket();
    let began = Tick::now();
    // The last leader, or a put, may have stored a value since this call looked.
    lookup.look_locally(Wanted::ForWaiters(ticket));

    let holder = Holder::new(core.engine().instance);
    let mut round = Round::default();
    for request in &mut requests {
        let Item { key, serial, phase: Phase::Leading(leader), .. } = &lookup.items[request.place]
        else {
            continue;
        };
        let key = &key.target;
        let Generation { dependencies, question } = &mut generations[request.generation];
        leader.begin(ticket);
        request.in_doubt = core.outgoing().is_in_doubt(key, began);
        let Some(serial) = *serial else { continue };
        if core.space().is_undelivered(key) || core.space().is_bypassed() {
            continue;
        }
        hold.add(key, holder);
        let acquire = Op::Acquire { lease: holder, serial, if_held };
        request.acquire_step = Some(round.push(core.store(), key, acquire));
        question.get_or_insert_with(|| dependencies.record(&mut round, core.token_life()));
        if made_at.is_some() {
            let unwritten = Op::Watch { life: Duration::from_millis(1), since: made_at };
            request.unwritten_step = Some(round.push(core.store(), key, unwritten));
        }
    }
    let replies = round.send().await;

    hold.forget();
    let learn = |Generation { mut dependencies, question }| {
        if let Some(question) = question {
            dependencies.learn(&question, &replies);
        }
        Arc::new(dependencies)
    };
    let generations: Vec<_> = generations.into_values().map(learn).collect();
    for Request { place, stamp, generation, in_doubt, acquire_step, unwritten_step } in requests {
        let item = &mut lookup.items[place];
        if !matches!(item.phase, Phase::Leading(_)) {
            continue;
        }
        let generation = generations[generation].clone();
        let reply = acquire_step.and_then(|step| replies[step]);
        let lease = match reply {
            Some(Answer { verdict: Verdict::Held | Verdict::Changed, .. }) => return reply,
            Some(Answer { verdict: Verdict::No, .. }) => Lease::Refused,
            Some(Answer { verdict: Verdict::Yes, lease, origin, .. }) => {
                hold.add(&item.key.target, lease);
                if generation.is_answered() {
                    Lease::Granted(lease, origin)
                } else {
                    Lease::Unknown
                }
            }
            None => {
                // The lease may have been granted though no reply came.
                if acquire_step.is_some() {
                    hold.add(&item.key.target, holder);
                }
                Lease::Unknown
            }
        };
        let lags_until = lags_until(&core, began, reply, &generation);
        let mut attempt = Attempt { stamp, generation, ticket, began, lease, lags_until, in_doubt };
        let Phase::Leading(leader) = item.reopen() else { continue };
        if made_at.is_some() {
            // A value that was made earlier is good for nothing unless the store vouches for it.
            let answer = unwritten_step.and_then(|step| replies[step]);
            if answer.is_none_or(|answer| answer.verdict != Verdict::Yes) {
                continue;
            }
            // As when a write is in doubt, it gets no local copy unless the store accepts it.
            attempt = Attempt { ticket: NO_WAITER, in_doubt: true, ..attempt };
        }
        item.phase = Phase::Loading(leader, Box::new(attempt));
        // A reload that cannot be stored is not worth making.
        if let Lease::Refused = lease {
            lookup.serve_old(place);
        }
    }
    None
}

/// Until when a replica may lack the last write to a key, given the reply to the acquire that was
/// sent at `asked`. It counts from then, so that a slow reply does not keep an old value longer.
fn lags_until(core: &Core, asked: Tick, reply: Reply, generation: &Dependencies) -> Option<Tick> {
    let quiet_for = match reply {
        Some(answer) if answer.verdict == Verdict::Yes && generation.is_complete() => {
            let own = answer.written_ago.unwrap_or(Duration::MAX);
            // In a gap, Redis may have lost its marks.
            own.min(generation.last_write().elapsed()).min(core.last_gap().elapsed())
        }
        // A write that is under way can land at any moment of the load.
        _ => Duration::ZERO,
    };
    let lag = core.config().replica_lag.saturating_sub(quiet_for);
    (!lag.is_zero()).then(|| core.engine().clock.at(asked) + lag)
}
