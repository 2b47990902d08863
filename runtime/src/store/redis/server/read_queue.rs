//! Gathers concurrent reads into one command, and lets a lone read send its own.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::vec::IntoIter;

use futures_util::future::{MaybeDone, maybe_done, try_join_all};
use parking_lot::{Mutex, MutexGuard};
use redis::{Pipeline, Value};
use tokio::sync::{Notify, oneshot};

use super::fetches::{Fetch, Fetches};
use crate::key::{Kind, Target};
use crate::store::redis::connect::{Connection, Failure};
use crate::store::redis::script::record;

/// Reads gather while this many batches are out.
const FREELY_IN_FLIGHT: usize = 2;
/// They also gather while a batch of this many reads is out.
const CROWDED: usize = 8;
/// A batch of this many reads is sent early, so that Redis works while callers decode.
const FULL: usize = 20;
const MOST_IN_FLIGHT: usize = 8;
/// For one command, so that each answer is a sign of progress however large the values are.
const MOST_KEYS: usize = 32;

pub(super) struct Request {
    pub(super) targets: Vec<Target>,
    /// Whether each command must follow `ASKING`.
    pub(super) asking: bool,
    pub(super) caller: oneshot::Sender<Fetched>,
}

/// The answer to a request.
pub(crate) struct Fetched {
    pub(crate) targets: Vec<Target>,
    /// One for each target.
    pub(crate) replies: Vec<Value>,
    /// One for each reply whose entry is in pieces.
    pub(crate) fetches: Vec<Arc<Fetch>>,
}

pub(super) struct ReadQueue {
    state: Mutex<State>,
    wake: Notify,
    /// Whether `MGET` cannot be used, because it takes the keys of one slot only.
    key_by_key: bool,
    fetches: Arc<Fetches>,
}

#[derive(Default)]
struct State {
    waiting: Vec<Request>,
    sent: VecDeque<Vec<Request>>,
    /// For lone reads, if the queue runs on its callers' runtime.
    connection: Option<Connection>,
    /// Whether the last answer was for one read. After a stall it takes a new answer to say so.
    is_quiet: bool,
    /// The request whose caller is sending it. It is here to be rescued if that stalls.
    lone: Option<Request>,
    /// Counts those, and so names the last.
    lone_reads: u64,
    /// Whether the queue is connected and keeping up.
    open: bool,
    retired: bool,
    answered_batches: u64,
}

pub(super) struct Progress {
    pub(super) answered_batches: u64,
    pub(super) has_work: bool,
}

impl ReadQueue {
    /// It takes no request until it is opened or driven.
    pub(super) fn new(key_by_key: bool, fetches: Arc<Fetches>) -> Self {
        Self { state: Mutex::default(), wake: Notify::new(), key_by_key, fetches }
    }

    pub(super) fn open(&self) {
        self.state.lock().open = true;
    }

    /// Lets callers use `connection` themselves. Going through the queue's task would make tokio
    /// wake another of its threads, which takes about as long as a nearby Redis does.
    pub(super) fn share(&self, connection: Connection) {
        self.state.lock().connection = Some(connection);
    }

    /// Hands the request back if the queue is not open. If it returns a lone read, the caller must
    /// send that.
    pub(super) fn offer(
        self: &Arc<Self>,
        request: Request,
    ) -> Result<Option<Box<LoneRead>>, Request> {
        let mut state = self.state.lock();
        if !state.open {
            return Err(request);
        }
        if state.is_quiet
            && !state.has_work()
            && request.targets.len() <= MOST_KEYS
            && let Some(connection) = state.connection.clone()
            && let Some(commands) = self.commands(std::slice::from_ref(&request)).pop()
        {
            state.lone = Some(request);
            state.lone_reads += 1;
            let (queue, number) = (self.clone(), state.lone_reads);
            return Ok(Some(Box::new(LoneRead { queue, number, connection, commands })));
        }
        self.enqueue(state, request);
        Ok(None)
    }

    fn enqueue(&self, mut state: MutexGuard<'_, State>, request: Request) {
        state.waiting.push(request);
        let may_send = matches!(state.waiting.len(), 1 | FULL);
        drop(state);
        if may_send {
            self.wake.notify_one();
        }
    }

    /// Takes over another queue's requests. They fail if this one is not open.
    pub(super) fn take_over(&self, requests: impl IntoIterator<Item = Request>) {
        for request in requests {
            let state = self.state.lock();
            if state.open {
                self.enqueue(state, request);
            }
        }
    }

    /// Takes every request, and lets no more in until the queue has caught up.
    pub(super) fn evacuate(&self) -> Vec<Request> {
        let mut state = self.state.lock();
        state.open = false;
        state.is_quiet = false;
        let mut taken: Vec<_> = state.sent.iter_mut().flat_map(std::mem::take).collect();
        taken.append(&mut state.waiting);
        taken.extend(state.lone.take());
        // If only a lone read was out, no answer would come to open the queue again.
        self.wake.notify_one();
        taken
    }

    /// Takes every request, and lets no more in.
    pub(super) fn retire(&self) -> Vec<Request> {
        {
            let mut state = self.state.lock();
            state.retired = true;
            state.connection = None;
        }
        self.evacuate()
    }

    pub(super) fn progress(&self) -> Progress {
        let state = self.state.lock();
        Progress { answered_batches: state.answered_batches, has_work: state.has_work() }
    }

    /// Serves requests until `send` fails. That is also told how many keys the whole batch has.
    pub(super) async fn drive<F>(&self, send: impl Fn(Pipeline, usize) -> F) -> Failure
    where
        F: Future<Output = Result<Vec<Value>, Failure>>,
    {
        let mut in_flight = VecDeque::new();
        loop {
            {
                let mut state = self.state.lock();
                if in_flight.is_empty() && !state.retired {
                    state.open = true;
                }
                if state.should_send() {
                    let batch = std::mem::take(&mut state.waiting);
                    let keys = count_keys(&batch);
                    let parts = self.commands(&batch).into_iter().map(|part| send(part, keys));
                    in_flight.push_back(maybe_done(try_join_all(parts)));
                    state.sent.push_back(batch);
                }
            }
            tokio::select! {
                biased;
                replies = first_of(&mut in_flight) => match replies {
                    Ok(replies) => self.answer(replies),
                    Err(failure) => return failure,
                },
                () = self.wake.notified() => {}
            }
        }
    }

    fn commands(&self, batch: &[Request]) -> Vec<Pipeline> {
        if self.key_by_key { gets(batch) } else { mgets(batch) }
    }

    /// One reply for each target of a `batch`, and for each `ASKING`.
    fn replies(&self, batch: &[Request], parts: Vec<Vec<Value>>) -> IntoIter<Value> {
        let all = parts.into_iter().flatten();
        if self.key_by_key { Vec::from_iter(all) } else { spread(batch, all) }.into_iter()
    }

    /// Answers the oldest batch that is out.
    fn answer(&self, parts: Vec<Vec<Value>>) {
        let batch = {
            let mut state = self.state.lock();
            let batch = state.sent.pop_front().unwrap_or_default();
            state.answered_batches += 1;
            state.is_quiet = batch.len() == 1;
            batch
        };
        let mut replies = self.replies(&batch, parts);
        for Request { targets, asking, caller } in batch {
            // The caller may have gone.
            let _ = caller.send(self.fetched(targets, asking, &mut replies));
        }
    }

    fn fetched(&self, targets: Vec<Target>, asking: bool, all: &mut IntoIter<Value>) -> Fetched {
        // `nth(1)` passes over the reply to `ASKING`.
        let replies: Vec<_> = targets.iter().map_while(|_| all.nth(usize::from(asking))).collect();
        let fetches = replies.iter().filter_map(|reply| self.join_fetch(reply)).collect();
        Fetched { targets, replies, fetches }
    }

    fn join_fetch(&self, reply: &Value) -> Option<Arc<Fetch>> {
        let Value::BulkString(bytes) = reply else { return None };
        Some(self.fetches.join(record::piece_handle(bytes)?))
    }
}

/// A read that found the queue idle.
pub(super) struct LoneRead {
    queue: Arc<ReadQueue>,
    number: u64,
    connection: Connection,
    commands: Pipeline,
}

impl LoneRead {
    /// `rescued` is the request's receiver, which is answered if the queue takes the request back.
    pub(super) async fn send(mut self, mut rescued: oneshot::Receiver<Fetched>) -> Option<Fetched> {
        let replies = tokio::select! {
            biased;
            replies = self.connection.send(&self.commands) => replies,
            fetched = &mut rescued => return fetched.ok(),
        };
        let queue = &*self.queue;
        {
            let mut state = queue.state.lock();
            match (state.take_lone(self.number), replies) {
                (Some(request), Ok(replies)) => {
                    state.answered_batches += 1;
                    drop(state);
                    // Before the sender, whose drop would wake this task again.
                    drop(rescued);
                    let mut replies = queue.replies(std::slice::from_ref(&request), vec![replies]);
                    return Some(queue.fetched(request.targets, request.asking, &mut replies));
                }
                // The queue's task meets the same failure, and knows what to do.
                (Some(request), Err(_)) => queue.enqueue(state, request),
                (None, _) => {}
            }
        }
        rescued.await.ok()
    }
}

impl Drop for LoneRead {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        // It was cancelled, perhaps on a stalled connection, which the next read then has to show.
        if state.take_lone(self.number).is_some() {
            state.is_quiet = false;
        }
    }
}

impl State {
    fn take_lone(&mut self, number: u64) -> Option<Request> {
        if self.lone_reads == number { self.lone.take() } else { None }
    }

    fn has_work(&self) -> bool {
        !self.waiting.is_empty() || !self.sent.is_empty() || self.lone.is_some()
    }

    fn should_send(&self) -> bool {
        let is_busy = self.sent.len() >= FREELY_IN_FLIGHT
            || self.sent.back().is_some_and(|batch| batch.len() >= CROWDED);
        let least = if is_busy { FULL } else { 1 };
        self.waiting.len() >= least && self.sent.len() < MOST_IN_FLIGHT
    }
}

/// Runs them all until the first is done. `FuturesOrdered` would yield after each new one, which
/// wakes another of the runtime's threads.
async fn first_of<F: Future + Unpin>(futures: &mut VecDeque<MaybeDone<F>>) -> F::Output {
    poll_fn(|cx| {
        for future in futures.iter_mut() {
            let _ = Pin::new(future).poll(cx);
        }
        match futures.front_mut().and_then(|first| Pin::new(first).take_output()) {
            Some(output) => {
                futures.pop_front();
                Poll::Ready(output)
            }
            None => Poll::Pending,
        }
    })
    .await
}

fn count_keys(batch: &[Request]) -> usize {
    batch.iter().map(|request| request.targets.len()).sum()
}

/// Each target of a batch, with the place of an earlier one if that has the same reply. Every
/// read of a cache asks for its generation, and once is enough.
fn repeats(batch: &[Request]) -> impl Iterator<Item = (&Target, Option<usize>)> {
    let mut generations = Vec::new();
    batch.iter().flat_map(|request| &request.targets).enumerate().map(move |(place, target)| {
        if target.kind != Kind::Generation {
            return (target, None);
        }
        let earlier = generations.iter().find(|(known, _)| *known == target).map(|(_, at)| *at);
        if earlier.is_none() {
            generations.push((target, place));
        }
        (target, earlier)
    })
}

fn mgets(batch: &[Request]) -> Vec<Pipeline> {
    let unique = repeats(batch).filter(|(_, earlier)| earlier.is_none());
    let names: Vec<_> = unique.map(|(target, _)| target.name()).collect();
    let mget = |names: &[&str]| {
        let bytes: usize = names.iter().map(|name| name.len()).sum();
        let mut command = redis::Cmd::with_capacity(names.len() + 1, bytes + 4);
        command.arg("MGET").arg(names);
        let mut pipeline = redis::pipe();
        pipeline.add_command(command);
        pipeline
    };
    names.chunks(MOST_KEYS).map(mget).collect()
}

fn gets(batch: &[Request]) -> Vec<Pipeline> {
    let all = batch.iter().flat_map(|it| it.targets.iter().map(|target| (it.asking, target)));
    let get_each = |targets: &[(bool, &Target)]| {
        let mut pipeline = redis::pipe();
        for (asking, target) in targets {
            if *asking {
                pipeline.cmd("ASKING");
            }
            pipeline.cmd("GET").arg(target.name());
        }
        pipeline
    };
    Vec::from_iter(all).chunks(MOST_KEYS).map(get_each).collect()
}

/// Turns the replies to a batch's `MGET`s into one for each target.
fn spread(batch: &[Request], parts: impl Iterator<Item = Value>) -> Vec<Value> {
    let mut values = parts.flat_map(|part| match part {
        Value::Array(values) => values,
        refusal => vec![refusal; MOST_KEYS],
    });
    let mut replies: Vec<Value> = Vec::with_capacity(count_keys(batch));
    for (_, earlier) in repeats(batch) {
        let reply = match earlier {
            Some(place) => Some(replies[place].clone()),
            None => values.next(),
        };
        let Some(reply) = reply else { break };
        replies.push(reply);
    }
    replies
}
