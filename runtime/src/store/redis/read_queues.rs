//! Gathers concurrent reads into one command.
//!
//! The main queue runs on the background thread. Going there and back costs about as much as a
//! nearby Redis does, so a tokio runtime that reads a lot gets a queue and a connection of its own.
//! Such a queue has no timers: if it stalls, for whatever reason, its reads move to the main queue,
//! which alone decides that Redis is out.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{MaybeDone, maybe_done, try_join_all};
use parking_lot::Mutex;
use redis::{Pipeline, Value};
use thread_local::ThreadLocal;
use tokio::runtime::{self, Handle};
use tokio::sync::{Notify, oneshot};
use tokio::task::AbortHandle;

use super::Shared;
use super::connection::Failure;
use super::session::Session;
use crate::base::background::sleep;
use crate::base::clock::Tick;
use crate::base::key::{Kind, Target};

/// How many reads earn a runtime its own queue.
const EARNED_AFTER: u32 = 256;
const MOST_QUEUES: usize = 256;
/// A queue that has answered nothing for this long is closed, and can be earned again.
const IDLE: Duration = Duration::from_secs(30);
/// Reads that arrive while this many batches are out..
const FREELY_IN_FLIGHT: usize = 2;
/// ..or one with this many reads, form the next one..
const CROWDED: usize = 8;
/// ..which goes early once it has this many, so that Redis works while callers decode..
const FULL: usize = 20;
/// ..unless this many are out.
const MOST_IN_FLIGHT: usize = 8;
/// For one request, so that each answer is a sign of progress however large the values are.
const MOST_KEYS: usize = 32;
const TIME_PER_KEY: Duration = Duration::from_micros(50);

/// The targets, handed back, and a reply for each.
pub(super) type Fetched = (Vec<Target>, Vec<Value>);

struct Request {
    targets: Vec<Target>,
    asking: bool,
    caller: oneshot::Sender<Fetched>,
}

#[derive(Default)]
struct ReadQueue {
    requests: Mutex<Requests>,
    wake: Notify,
}

#[derive(Default)]
struct Requests {
    waiting: Vec<Request>,
    sent: VecDeque<Vec<Request>>,
    /// Whether the queue is connected and keeping up.
    open: bool,
    retired: bool,
    /// How many batches have been answered.
    progress: u64,
}

impl ReadQueue {
    fn add(&self, requests: impl IntoIterator<Item = Request>) {
        let mut state = self.requests.lock();
        if state.open {
            let before = state.waiting.len();
            state.waiting.extend(requests);
            let worth_a_look = before == 0 || before < FULL && state.waiting.len() >= FULL;
            drop(state);
            if worth_a_look {
                self.wake.notify_one();
            }
        }
    }

    /// Takes every request, and lets no more in until the queue has caught up.
    fn evacuate(&self) -> Vec<Request> {
        let mut state = self.requests.lock();
        state.open = false;
        let mut taken: Vec<_> = state.sent.iter_mut().flat_map(std::mem::take).collect();
        taken.append(&mut state.waiting);
        taken
    }

    /// Takes every request, and lets no more in.
    fn retire(&self) -> Vec<Request> {
        self.requests.lock().retired = true;
        self.evacuate()
    }

    async fn drive<F>(&self, split: bool, send: impl Fn(Pipeline, usize) -> F) -> Failure
    where
        F: Future<Output = Result<Vec<Value>, Failure>>,
    {
        let mut in_flight = VecDeque::new();
        loop {
            {
                let mut state = self.requests.lock();
                state.open |= in_flight.is_empty() && !state.retired;
                let is_busy = in_flight.len() >= FREELY_IN_FLIGHT
                    || state.sent.back().is_some_and(|batch| batch.len() >= CROWDED);
                let least = if is_busy { FULL } else { 1 };
                if state.waiting.len() >= least && in_flight.len() < MOST_IN_FLIGHT {
                    let batch = std::mem::take(&mut state.waiting);
                    let keys = batch.iter().map(|request| request.targets.len()).sum();
                    let parts = commands(&batch, split).into_iter().map(|part| send(part, keys));
                    in_flight.push_back(maybe_done(try_join_all(parts)));
                    state.sent.push_back(batch);
                }
            }
            tokio::select! {
                biased;
                replies = first_of(&mut in_flight) => match replies {
                    Ok(replies) => self.answer(replies, split),
                    Err(failure) => return failure,
                },
                () = self.wake.notified() => {}
            }
        }
    }

    fn answer(&self, parts: Vec<Vec<Value>>, split: bool) {
        let batch = {
            let mut state = self.requests.lock();
            state.progress += 1;
            state.sent.pop_front().unwrap_or_default()
        };
        let replies = parts.into_iter().flatten();
        let mut replies =
            if split { replies.collect() } else { spread(&batch, replies) }.into_iter();
        for Request { targets, asking, caller } in batch {
            let own = targets.iter().map_while(|_| replies.nth(usize::from(asking))).collect();
            // The caller may have gone.
            let _ = caller.send((targets, own));
        }
    }
}

/// Runs them all until the first is done. `FuturesOrdered` would yield after each new one, which
/// wakes another of the runtime's threads.
async fn first_of<F: Future + Unpin>(futures: &mut VecDeque<MaybeDone<F>>) -> F::Output {
    poll_fn(|cx| {
        futures.iter_mut().for_each(|future| _ = Pin::new(future).poll(cx));
        let output = futures.front_mut().and_then(|first| Pin::new(first).take_output());
        output.inspect(|_| drop(futures.pop_front())).map_or(Poll::Pending, Poll::Ready)
    })
    .await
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

fn commands(batch: &[Request], split: bool) -> Vec<Pipeline> {
    if !split {
        let unique = repeats(batch).filter(|(_, earlier)| earlier.is_none());
        let names: Vec<_> = unique.map(|(target, _)| target.name()).collect();
        let get = |names: &[&str]| {
            let bytes: usize = names.iter().map(|name| name.len()).sum();
            let mut command = redis::Cmd::with_capacity(names.len() + 1, bytes + 4);
            ["MGET"].iter().chain(names).for_each(|word| _ = command.arg(word));
            let mut pipeline = redis::pipe();
            pipeline.add_command(command);
            pipeline
        };
        return names.chunks(MOST_KEYS).map(get).collect();
    }
    let all = batch.iter().flat_map(|it| it.targets.iter().map(|target| (it.asking, target)));
    let get = |targets: &[(bool, &Target)]| {
        let mut pipeline = redis::pipe();
        for (asking, target) in targets {
            if *asking {
                pipeline.cmd("ASKING");
            }
            pipeline.cmd("GET").arg(target.name());
        }
        pipeline
    };
    Vec::from_iter(all).chunks(MOST_KEYS).map(get).collect()
}

/// Turns the replies to a batch's `MGET`s into one for each target.
fn spread(batch: &[Request], parts: impl Iterator<Item = Value>) -> Vec<Value> {
    let keys = batch.iter().map(|request| request.targets.len()).sum();
    let mut values = parts.flat_map(|part| match part {
        Value::Array(values) => values,
        refusal => vec![refusal; MOST_KEYS],
    });
    let mut replies: Vec<Value> = Vec::with_capacity(keys);
    for (_, earlier) in repeats(batch) {
        let Some(reply) = earlier.map(|at| replies[at].clone()).or_else(|| values.next()) else {
            break;
        };
        replies.push(reply);
    }
    replies
}

/// A runtime that has read from this session.
struct Reader {
    runtime: runtime::Id,
    reads: u32,
    queue: Option<(Arc<ReadQueue>, AbortHandle)>,
    /// The queue's progress at the last look, if it had work then.
    busy_at: Option<u64>,
    progress: (u64, Tick),
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.queue.iter().for_each(|(_, task)| task.abort());
    }
}

type Used = (runtime::Id, Arc<ReadQueue>);

pub(super) struct ReadQueues {
    main: Arc<ReadQueue>,
    /// `None` once the session has ended.
    readers: Mutex<Option<Vec<Reader>>>,
    opened: Notify,
    /// The queue that each thread used last, which spares it the lock of `readers`.
    last_used: ThreadLocal<RefCell<Option<Used>>>,
}

impl Default for ReadQueues {
    fn default() -> Self {
        let main = Arc::new(ReadQueue::default());
        main.requests.lock().open = true;
        Self {
            main,
            readers: Mutex::new(Some(Vec::new())),
            opened: Notify::new(),
            last_used: ThreadLocal::new(),
        }
    }
}

/// Fails every read, now and later, when dropped.
pub(super) struct Closing<'a>(pub(super) &'a ReadQueues);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        let readers = self.0.readers.lock().take();
        let queues = readers.iter().flatten().filter_map(|reader| Some(&reader.queue.as_ref()?.0));
        queues.chain([&self.0.main]).for_each(|queue| drop(queue.retire()));
    }
}

/// Queues a read. The receiver fails if the session does.
pub(super) fn request(
    session: &Session,
    targets: Vec<Target>,
    asking: bool,
) -> oneshot::Receiver<Fetched> {
    let (caller, fetched) = oneshot::channel();
    let mut request = Some(Request { targets, asking, caller });
    if let Ok(handle) = Handle::try_current() {
        let mut offer = |queue: &ReadQueue| {
            queue.add(std::iter::from_fn(|| request.take()));
            request.is_none()
        };
        let last = session.queues.last_used.get_or_default();
        let taken = last
            .borrow()
            .as_ref()
            .is_some_and(|(runtime, queue)| *runtime == handle.id() && offer(queue));
        if !taken {
            let own = own_queue(session, &handle).filter(|queue| offer(queue));
            last.replace(own.map(|queue| (handle.id(), queue)));
        }
    }
    if request.is_some() {
        session.queues.main.add(request);
    }
    fetched
}

fn own_queue(session: &Session, handle: &Handle) -> Option<Arc<ReadQueue>> {
    let (runtime, queues) = (handle.id(), &session.queues);
    let mut readers = queues.readers.lock();
    let readers = readers.as_mut()?;
    let Some(reader) = readers.iter_mut().find(|reader| reader.runtime == runtime) else {
        if readers.len() < MOST_QUEUES {
            let progress = (0, Tick::now());
            readers.push(Reader { runtime, reads: 1, queue: None, busy_at: None, progress });
        }
        return None;
    };
    if let Some((queue, _)) = &reader.queue {
        return Some(queue.clone());
    }
    reader.reads += 1;
    if reader.reads >= EARNED_AFTER {
        let queue = Arc::new(ReadQueue::default());
        let ending = Ending { queue: queue.clone(), main: queues.main.clone() };
        let (connect, split) = (session.another(), session.split.reads);
        let task = handle.spawn(async move {
            let ending = ending;
            let Ok(connection) = connect.await else { return };
            let send = |pipeline: Pipeline, _| {
                let mut connection = connection.clone();
                async move { connection.send(&pipeline).await }
            };
            ending.queue.drive(split, send).await;
        });
        reader.queue = Some((queue, task.abort_handle()));
        reader.progress.1 = Tick::now();
        queues.opened.notify_one();
    }
    None
}

/// Hands a queue's reads over when its connection or its runtime ends.
struct Ending {
    queue: Arc<ReadQueue>,
    main: Arc<ReadQueue>,
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.main.add(self.queue.retire());
    }
}

/// Drives the main queue and watches the others, until the session fails.
pub(super) async fn run(shared: &Shared, session: &Session) -> Failure {
    let send = |pipeline: Pipeline, keys: usize| async move {
        let read = async {
            match session.commands().await?.send(&pipeline).await {
                // It may have been closed for being idle.
                Err(Failure::Closed(_)) => session.commands().await?.send(&pipeline).await,
                replies => replies,
            }
        };
        session.in_turn(shared.timeout, TIME_PER_KEY * keys as u32, read).await
    };
    let queues = &session.queues;
    let watch = async {
        let period =
            (shared.timeout / 8).clamp(Duration::from_millis(2), Duration::from_millis(50));
        loop {
            if queues.inspect() {
                sleep(period).await;
            } else {
                crate::base::background::within(IDLE, queues.opened.notified()).await;
            }
        }
    };
    tokio::select! {
        failure = queues.main.drive(session.split.reads, send) => failure,
        never = watch => never,
    }
}

impl ReadQueues {
    /// Rescues the reads of stalled queues and closes idle ones. Returns whether any is left.
    fn inspect(&self) -> bool {
        let mut readers = self.readers.lock();
        let Some(readers) = readers.as_mut() else { return false };
        let now = Tick::now();
        readers.retain_mut(|reader| {
            let Some((queue, task)) = &reader.queue else { return now - reader.progress.1 < IDLE };
            let (busy, progress) = {
                let state = queue.requests.lock();
                (!state.waiting.is_empty() || !state.sent.is_empty(), state.progress)
            };
            if progress != reader.progress.0 {
                reader.progress = (progress, now);
            }
            // The handle of a task keeps its runtime's descriptors open.
            if task.is_finished() || now - reader.progress.1 >= IDLE {
                self.main.add(queue.retire());
                return false;
            }
            if busy && reader.busy_at == Some(progress) {
                self.main.add(queue.evacuate());
            }
            reader.busy_at = busy.then_some(progress);
            true
        });
        readers.iter().any(|reader| reader.queue.is_some())
    }
}
