//! Plain reads, from whichever primaries hold the keys.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::join_all;
use redis::Value;

use super::pieces;
use crate::clock::Tick;
use crate::key::Target;
use crate::store::redis::connect::reply::{error_code, text};
use crate::store::redis::connect::{Failure, in_time};
use crate::store::redis::script::{Offset, record};
use crate::store::redis::server::{Fetch, Fetched, PendingRead};
use crate::store::redis::topology::{Node, Primaries, Redirect, State};
use crate::store::{Origin, Stored};

const MOST_ROUNDS: usize = 3;
/// Of a `SCAN` on one primary, at a thousand keys a page.
const MOST_PAGES: usize = 50;

/// As `Store::read`.
pub(crate) async fn read(
    primaries: &Arc<Primaries>,
    targets: Vec<Target>,
    entries: usize,
) -> Vec<Option<Stored>> {
    let mut found = vec![None; targets.len()];
    let fetches = if primaries.context.is_cluster() {
        Box::pin(read_cluster(primaries, targets, &mut found)).await
    } else {
        read_single(primaries, targets, &mut found).await
    };
    if !fetches.is_empty() {
        Box::pin(pieces::assemble(primaries, &mut found[..entries], fetches)).await;
    }
    found
}

async fn read_single(
    primaries: &Primaries,
    targets: Vec<Target>,
    found: &mut [Option<Stored>],
) -> Vec<Arc<Fetch>> {
    let queued =
        primaries.map.load().nodes.first().and_then(|node| QueuedRead::new(node, targets, false));
    let Some(queued) = queued else { return Vec::new() };
    let on_reply = |place: usize, result| match result {
        Ok(stored) => found[place] = Some(stored),
        Err(reply) => {
            if let Some(node) = primaries.map.load().nodes.first() {
                handle_refusal(primaries, node, &reply);
            }
        }
    };
    queued.collect(on_reply).await
}

/// The targets that one request to a cluster's primary asks for.
struct Group<'a> {
    node: &'a Arc<Node>,
    asking: bool,
    places: Vec<usize>,
}

/// What came of a group. Each result has the place of its target.
#[derive(Default)]
struct GroupOutcome {
    found: Vec<(usize, Stored)>,
    redirected: Vec<(usize, Option<Redirect>)>,
    fetches: Vec<Arc<Fetch>>,
}

async fn read_cluster(
    primaries: &Primaries,
    targets: Vec<Target>,
    found: &mut [Option<Stored>],
) -> Vec<Arc<Fetch>> {
    let mut fetches = Vec::new();
    let mut wanted: Vec<(usize, Option<Redirect>)> =
        (0..targets.len()).map(|place| (place, None)).collect();
    for _ in 0..MOST_ROUNDS {
        let map = primaries.map.load_full();
        let mut groups: Vec<Group<'_>> = Vec::new();
        for (place, redirect) in wanted.drain(..) {
            let (node, asking) = match redirect {
                Some(redirect) => (map.named(&redirect.to.name), redirect.asking),
                None => (map.holder(targets[place].name()), false),
            };
            let Some(node) = node else { continue };
            match groups.iter_mut().find(|it| Arc::ptr_eq(it.node, node) && it.asking == asking) {
                Some(group) => group.places.push(place),
                None => groups.push(Group { node, asking, places: vec![place] }),
            }
        }
        let reads: Vec<_> = groups.iter().map(|it| read_group(primaries, &targets, it)).collect();
        for outcome in join_all(reads).await {
            for (place, stored) in outcome.found {
                found[place] = Some(stored);
            }
            wanted.extend(outcome.redirected);
            fetches.extend(outcome.fetches);
        }
        if wanted.is_empty() {
            break;
        }
    }
    fetches
}

async fn read_group(primaries: &Primaries, targets: &[Target], group: &Group<'_>) -> GroupOutcome {
    let mut outcome = GroupOutcome::default();
    let targets = group.places.iter().map(|place| targets[*place].clone()).collect();
    let Some(queued) = QueuedRead::new(group.node, targets, group.asking) else { return outcome };
    let on_reply = |index: usize, result| match result {
        Ok(stored) => outcome.found.push((group.places[index], stored)),
        Err(reply) => {
            if let Some(redirect) = handle_refusal(primaries, group.node, &reply) {
                outcome.redirected.push((group.places[index], Some(redirect)));
            }
        }
    };
    outcome.fetches = queued.collect(on_reply).await;
    outcome
}

/// Returns where a redirection points, and logs any other refusal.
fn handle_refusal(primaries: &Primaries, node: &Node, reply: &Value) -> Option<Redirect> {
    if let Some(session) = node.session() {
        primaries.note_resharding(node, &session, reply);
    }
    let redirect = primaries.redirect(&node.address, reply);
    if redirect.is_none() {
        primaries.context.log_failure(&node.address.name, &Failure::unexpected(reply));
    }
    redirect
}

/// It holds no reference count that other threads' reads would contend for.
struct QueuedRead {
    pending: PendingRead,
    origin: Origin,
    clock: Offset,
}

impl QueuedRead {
    /// `None` if the primary cannot be read just now.
    fn new(node: &Node, targets: Vec<Target>, asking: bool) -> Option<Self> {
        let State::Up(session) = &*node.state.borrow() else { return None };
        session.note_use();
        if targets.is_empty() || node.suspect.load(SeqCst) || !session.is_readable() {
            return None;
        }
        // Before the request, so that an old record is never paired with a newer epoch.
        let origin = session.origin();
        let clock = session.clock.offset();
        Some(Self { pending: session.reads.request(targets, asking), origin, clock })
    }

    /// Calls `on_reply` with the index of every target that got a record or a refusal. Returns
    /// the fetches of the entries that are in pieces.
    async fn collect(
        self,
        mut on_reply: impl FnMut(usize, Result<Stored, Value>),
    ) -> Vec<Arc<Fetch>> {
        let Some(Fetched { targets, replies, fetches }) = self.pending.fetched().await else {
            return Vec::new();
        };
        let now = Tick::now();
        for (index, (target, reply)) in targets.iter().zip(replies).enumerate() {
            let bytes = match reply {
                Value::BulkString(bytes) => Ok(bytes),
                Value::Nil => Ok(Vec::new()),
                _ if error_code(&reply) == Some("WRONGTYPE") => Ok(Vec::new()),
                _ => Err(reply),
            };
            let read = |bytes| record::read(bytes, target.kind, self.origin, self.clock, now);
            on_reply(index, bytes.map(read));
        }
        fetches
    }
}

/// Some of the keys that match `pattern`: the search is bounded, and the user may lack `SCAN`.
pub(crate) async fn sample(primaries: &Primaries, pattern: &str) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let sessions: Vec<_> = primaries.map.load().sessions().collect();
    for session in sessions {
        let mut cursor = "0".to_owned();
        for _ in 0..MOST_PAGES {
            let mut scan = redis::cmd("SCAN");
            scan.arg(&cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(1000);
            let page = async { session.commands.get().await?.ask(&scan).await };
            let Ok(Value::Array(page)) = in_time(primaries.context.timeout, page).await else {
                break;
            };
            let [next, Value::Array(keys)] = &page[..] else { break };
            names.extend(keys.iter().filter_map(text).map(str::to_owned));
            cursor = text(next).unwrap_or("0").to_owned();
            if cursor == "0" {
                break;
            }
        }
    }
    names
}
