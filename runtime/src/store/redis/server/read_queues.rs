//! Chooses the queue for a read.
//!
//! The main queue runs on the library's thread. Going there and back costs about as much as a
//! nearby Redis does, so a tokio runtime that reads a lot gets a queue and a connection of its own.
//! Such a queue has no timers: if it stalls, for whatever reason, its reads move to the main queue,
//! which alone decides that Redis is out.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::Pipeline;
use thread_local::ThreadLocal;
use tokio::runtime::{self, Handle};
use tokio::sync::{Notify, oneshot};
use tokio::task::AbortHandle;

use super::command_connection::CommandConnection;
use super::dialer::Dialer;
use super::fetches::Fetches;
use super::read_queue::{Fetched, LoneRead, ReadQueue, Request};
use crate::background::{assert_same_process, sleep, within};
use crate::clock::Tick;
use crate::key::Target;
use crate::store::redis::connect::Failure;

/// How many reads earn a runtime its own queue.
const EARNED_AFTER: u32 = 256;
const MOST_QUEUES: usize = 256;
/// A queue that has answered nothing for this long is closed, and can be earned again.
const IDLE: Duration = Duration::from_secs(30);
const TIME_PER_KEY: Duration = Duration::from_micros(50);

pub(crate) struct ReadQueues {
    main: Arc<ReadQueue>,
    /// `None` once the session has ended.
    runtimes: Mutex<Option<Vec<ReadingRuntime>>>,
    queue_opened: Notify,
    /// The queue that each thread used last, which spares it the lock of `runtimes`.
    last_used: ThreadLocal<RefCell<Option<LastUsed>>>,
    dialer: Dialer,
    key_by_key: bool,
    fetches: Arc<Fetches>,
}

pub(crate) struct PendingRead {
    fetched: oneshot::Receiver<Fetched>,
    lone: Option<Box<LoneRead>>,
}

impl PendingRead {
    /// `None` if the session fails.
    pub(crate) async fn fetched(self) -> Option<Fetched> {
        match self.lone {
            Some(lone) => Box::pin(lone.send(self.fetched)).await,
            None => self.fetched.await.ok(),
        }
    }
}

struct LastUsed {
    runtime: runtime::Id,
    queue: Arc<ReadQueue>,
}

/// A runtime that has read from this session.
struct ReadingRuntime {
    id: runtime::Id,
    reads: u32,
    own: Option<OwnQueue>,
    /// When it was first seen, was given its queue, or last had a batch answered there.
    active_at: Tick,
}

struct OwnQueue {
    queue: Arc<ReadQueue>,
    task: AbortHandle,
    /// The queue's progress when it was last inspected.
    answered_batches: u64,
    had_work: bool,
}

impl Drop for OwnQueue {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Hands a queue's reads to the main queue when its connection or its runtime ends.
struct HandOverGuard {
    queue: Arc<ReadQueue>,
    main: Arc<ReadQueue>,
}

impl Drop for HandOverGuard {
    fn drop(&mut self) {
        self.main.take_over(self.queue.retire());
    }
}

/// Fails every read, now and later, when dropped.
pub(crate) struct CloseGuard<'a>(&'a ReadQueues);

impl Drop for CloseGuard<'_> {
    fn drop(&mut self) {
        let runtimes = self.0.runtimes.lock().take().unwrap_or_default();
        for own in runtimes.iter().filter_map(|runtime| runtime.own.as_ref()) {
            own.queue.retire();
        }
        self.0.main.retire();
    }
}

impl ReadQueues {
    pub(super) fn new(dialer: Dialer, key_by_key: bool) -> Self {
        let fetches = Arc::new(Fetches::default());
        let main = Arc::new(ReadQueue::new(key_by_key, fetches.clone()));
        main.open();
        Self {
            main,
            runtimes: Mutex::new(Some(Vec::new())),
            queue_opened: Notify::new(),
            last_used: ThreadLocal::new(),
            dialer,
            key_by_key,
            fetches,
        }
    }

    pub(crate) fn close_on_drop(&self) -> CloseGuard<'_> {
        CloseGuard(self)
    }

    pub(crate) fn request(&self, targets: Vec<Target>, asking: bool) -> PendingRead {
        let (caller, fetched) = oneshot::channel();
        let lone = self.offer_to_own_queue(Request { targets, asking, caller });
        let lone = lone.unwrap_or_else(|request| {
            assert_same_process();
            self.main.take_over([request]);
            None
        });
        PendingRead { fetched, lone }
    }

    fn offer_to_own_queue(&self, mut request: Request) -> Result<Option<Box<LoneRead>>, Request> {
        let Ok(handle) = Handle::try_current() else { return Err(request) };
        let last_used = self.last_used.get_or_default();
        if let Some(last) = &*last_used.borrow()
            && last.runtime == handle.id()
        {
            match last.queue.offer(request) {
                Ok(lone) => return Ok(lone),
                Err(refused) => request = refused,
            }
        }
        last_used.replace(None);
        let Some(queue) = self.own_queue(&handle) else { return Err(request) };
        let lone = queue.offer(request)?;
        last_used.replace(Some(LastUsed { runtime: handle.id(), queue }));
        Ok(lone)
    }

    /// The runtime's queue. If it has none, this counts a read towards earning one.
    fn own_queue(&self, handle: &Handle) -> Option<Arc<ReadQueue>> {
        let id = handle.id();
        let mut runtimes = self.runtimes.lock();
        let runtimes = runtimes.as_mut()?;
        let Some(runtime) = runtimes.iter_mut().find(|runtime| runtime.id == id) else {
            if runtimes.len() < MOST_QUEUES {
                runtimes.push(ReadingRuntime { id, reads: 1, own: None, active_at: Tick::now() });
            }
            return None;
        };
        if let Some(own) = &runtime.own {
            return Some(own.queue.clone());
        }
        runtime.reads += 1;
        if runtime.reads >= EARNED_AFTER {
            runtime.own = Some(self.start_queue(handle));
            runtime.active_at = Tick::now();
            self.queue_opened.notify_one();
        }
        None
    }

    fn start_queue(&self, handle: &Handle) -> OwnQueue {
        let queue = Arc::new(ReadQueue::new(self.key_by_key, self.fetches.clone()));
        let guard = HandOverGuard { queue: queue.clone(), main: self.main.clone() };
        let task = handle.spawn(drive_own_queue(guard, self.dialer.clone()));
        OwnQueue { queue, task: task.abort_handle(), answered_batches: 0, had_work: false }
    }

    /// Drives the main queue and watches the others, until the session fails.
    pub(crate) async fn run(&self, commands: &CommandConnection, timeout: Duration) -> Failure {
        let send = |pipeline: Pipeline, keys: usize| async move {
            let read = async {
                match commands.get().await?.send(&pipeline).await {
                    // The server may have closed the connection for being idle.
                    Err(Failure::Closed(_)) => commands.get().await?.send(&pipeline).await,
                    replies => replies,
                }
            };
            commands.in_turn(timeout, TIME_PER_KEY * keys as u32, read).await
        };
        let watch = async {
            let period = (timeout / 8).clamp(Duration::from_millis(2), Duration::from_millis(50));
            loop {
                if self.inspect() {
                    sleep(period).await;
                } else {
                    within(IDLE, self.queue_opened.notified()).await;
                }
            }
        };
        tokio::select! {
            failure = self.main.drive(send) => failure,
            never = watch => never,
        }
    }

    /// Rescues the reads of stalled queues and closes idle ones. Returns whether any is left.
    fn inspect(&self) -> bool {
        let mut runtimes = self.runtimes.lock();
        let Some(runtimes) = runtimes.as_mut() else { return false };
        runtimes.retain_mut(|runtime| runtime.inspect(&self.main));
        runtimes.iter().any(|runtime| runtime.own.is_some())
    }
}

impl ReadingRuntime {
    /// Returns whether the runtime is still worth remembering.
    fn inspect(&mut self, main: &ReadQueue) -> bool {
        let Some(own) = &mut self.own else { return self.active_at.elapsed() < IDLE };
        let progress = own.queue.progress();
        let has_answered = progress.answered_batches != own.answered_batches;
        if has_answered {
            self.active_at = Tick::now();
        }
        // The handle of a finished task would keep its runtime's descriptors open.
        if own.task.is_finished() || self.active_at.elapsed() >= IDLE {
            main.take_over(own.queue.retire());
            return false;
        }
        if own.had_work && progress.has_work && !has_answered {
            main.take_over(own.queue.evacuate());
        }
        own.answered_batches = progress.answered_batches;
        own.had_work = progress.has_work;
        true
    }
}

async fn drive_own_queue(guard: HandOverGuard, dialer: Dialer) {
    let Ok(connection) = dialer.open(drop).await else { return };
    guard.queue.share(connection.clone());
    let send = |pipeline: Pipeline, _| {
        let mut connection = connection.clone();
        async move { connection.send(&pipeline).await }
    };
    guard.queue.drive(send).await;
}
