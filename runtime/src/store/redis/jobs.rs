//! Takes the steps that callers submit. Small jobs share a script call, and a large one does not
//! hold up the others.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::{JoinSet, coop::unconstrained};

use super::batch::{Batch, Job};
use super::endpoint::Topology;
use super::pieces::{self, Handle, MOST_WHOLE};
use super::readers::Debt;
use super::{Shared, script, writes};
use crate::base::background::{self, sleep};
use crate::base::clock::Tick;
use crate::store::{Content, Done, Op, Reply, Step, Verdict};

/// A job with more steps is long..
const MOST_STEPS: usize = 2048;
/// ..and goes in slices of this many, one at a time. So does one with more than about these bytes.
const SLICE: usize = 512;
const MOST_BYTES: usize = 1 << 20;
/// Jobs that arrive while this many batches are out..
const FREELY_IN_FLIGHT: usize = 2;
/// ..or one with this many callers, form the next one..
const CROWDED: usize = 4;
/// ..which waits no longer than this.
const GATHERING: Duration = Duration::from_millis(1);

/// The batches that are out.
struct Running<'a> {
    shared: &'a Arc<Shared>,
    tasks: JoinSet<()>,
    /// How many callers the latest had.
    callers: usize,
    long_jobs: Arc<tokio::sync::Mutex<()>>,
}

/// Runs jobs until the store has been dropped and the last one is done.
pub(super) async fn run(shared: &Arc<Shared>, mut jobs: UnboundedReceiver<Job>) {
    let mut running =
        Running { shared, tasks: JoinSet::new(), callers: 0, long_jobs: Arc::default() };
    // A cluster takes one key in a call, and one shard's failure must not hold up another's steps.
    let gathers = shared.topology != Topology::Cluster;
    let (mut next, mut due) = (Batch::default(), Tick::NEVER);
    loop {
        tokio::select! {
            biased;
            Some(_) = running.tasks.join_next() => {}
            job = jobs.recv() => {
                let Some(job) = job else { break };
                if !next.has_room_for(&job) {
                    running.start(std::mem::take(&mut next));
                }
                if next.is_empty() {
                    due = Tick::now() + GATHERING;
                }
                next.add(job);
            }
            () = async { sleep(due.remaining()).await }, if !next.is_empty() => {}
        }
        let waits = !jobs.is_empty() || running.is_busy();
        if !(gathers && waits && Tick::now() < due) {
            running.start(std::mem::take(&mut next));
        }
    }
    running.start(next);
    while running.tasks.join_next().await.is_some() {}
}

impl Running<'_> {
    fn is_busy(&self) -> bool {
        self.tasks.len() >= if self.callers < CROWDED { FREELY_IN_FLIGHT } else { 1 }
    }

    fn start(&mut self, batch: Batch) {
        if batch.is_empty() {
            return;
        }
        self.callers = batch.callers();
        let (shared, long_jobs) = (self.shared.clone(), self.long_jobs.clone());
        let job = AssertUnwindSafe(async move {
            let (steps, callers) = batch.into_parts();
            let is_long = steps.len() > MOST_STEPS;
            // In turn, so that a commit's release does not overtake its own fences.
            let turn = if is_long { Some(long_jobs.lock().await) } else { None };
            let (replies, debts) = send(&shared, steps).await;
            drop(turn);
            for (done, replies, debts) in callers.share_out(replies, debts) {
                if debts.is_empty() && !is_long {
                    done(replies);
                } else {
                    background::spawn(finish(shared.clone(), done, replies, debts));
                }
            }
        });
        // The first poll queues its commands, so doing that here keeps short jobs in order.
        let mut job = Box::pin(unconstrained(job.catch_unwind().map(drop)));
        if (&mut job).now_or_never().is_none() {
            self.tasks.spawn(job);
        }
    }
}

async fn finish(shared: Arc<Shared>, done: Done, replies: Vec<Reply>, debts: Vec<Debt>) {
    let mut answered = true;
    for debt in debts {
        answered &= debt.pay().await;
    }
    if !answered && shared.warnings.allows() {
        tracing::warn!(
            namespace = shared.namespace,
            "an instance with a strict cache did not answer, so a write waited for its read lease"
        );
    }
    if replies.len() > MOST_STEPS {
        // Settling that many writes would hold up the heartbeat.
        tokio::task::spawn_blocking(move || done(replies));
    } else {
        done(replies);
    }
}

async fn send(shared: &Arc<Shared>, steps: Vec<Step>) -> (Vec<Reply>, Vec<(usize, Debt)>) {
    let (mut replies, mut debts, mut unwanted) =
        (Vec::with_capacity(steps.len()), Vec::new(), Vec::new());
    let most = if steps.len() > MOST_STEPS { SLICE } else { MOST_STEPS };
    let mut steps = steps.into_iter().peekable();
    while steps.peek().is_some() {
        let (mut slice, mut outcomes, mut bytes) = (Vec::new(), Vec::new(), 0);
        while let Some(mut step) = steps.next_if(|_| slice.len() < most && bytes < MOST_BYTES) {
            outcomes.push(match script::entry_size(&step.op) {
                ..=MOST_WHOLE => Sent::Whole,
                _ => Box::pin(break_up(shared, &mut step.op)).await,
            });
            bytes += script::entry_size(&step.op);
            slice.push(step);
        }
        let reads: Vec<_> =
            slice.iter().map(|it| matches!(it.op, Op::Watch { .. } | Op::Check)).collect();
        let (answers, owed) = writes::deliver(shared, slice).await;
        debts.extend(owed.into_iter().map(|(place, debt)| (replies.len() + place, debt)));
        for ((mut reply, sent), reads) in answers.into_iter().zip(outcomes).zip(reads) {
            if let Some(answer) = reply.as_mut().filter(|_| !reads) {
                // The script gives the handle of an entry that it has dropped.
                unwanted.extend(answer.token.take().map(Handle));
                match sent {
                    Sent::InPieces(handle) if answer.verdict != Verdict::Yes => {
                        unwanted.push(handle)
                    }
                    Sent::Without => answer.verdict = Verdict::No,
                    _ => {}
                }
            }
            replies.push(reply);
        }
    }
    if !unwanted.is_empty() {
        pieces::delete(shared, unwanted);
    }
    (replies, debts)
}

/// How a step's entry went.
enum Sent {
    Whole,
    InPieces(Handle),
    /// Its pieces could not be stored.
    Without,
}

async fn break_up(shared: &Arc<Shared>, op: &mut Op) -> Sent {
    if let Op::Fill { payload, .. } | Op::Release { put: Some((_, payload)), .. } = op
        && let Content::Entry(entry) = &mut payload.content
        && let Some(handle) = pieces::store(shared, entry, payload.life).await
    {
        *entry = handle.to_bytes();
        return Sent::InPieces(handle);
    }
    match op {
        Op::Fill { lease, .. } => *op = Op::Abandon(*lease),
        Op::Release { put, .. } => *put = None,
        _ => {}
    }
    Sent::Without
}
