//! The library's own thread.
//!
//! Heartbeats and deliveries must go on when the caller's runtime is idle, blocked or gone, and
//! deadlines must pass when its clock is paused.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;
use tokio::time::{Instant, Sleep};

use crate::error::Error;

/// Past this many values that wait to be dropped, the library's thread drops them itself.
const MOST_DISCARDED: usize = 16_384;

thread_local! {
    static IS_LIBRARY: Cell<bool> = const { Cell::new(false) };
}

/// The process that has the thread.
static OWNER: OnceLock<u32> = OnceLock::new();

static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    OWNER.get_or_init(std::process::id);
    let runtime = Builder::new_current_thread()
        .enable_all()
        .thread_name("aftercommit-pool")
        .build()
        .expect("cannot start the cache's background runtime");
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("aftercommit".into())
        .spawn(move || {
            IS_LIBRARY.set(true);
            runtime.block_on(std::future::pending::<()>());
        })
        .expect("cannot start the cache's background thread");
    handle
});

/// Fails in a child that was forked after the thread had started. It takes a system call, so a
/// hit must not ask.
///
/// A new thread would not save the child: it has its parent's sockets, its random numbers, from
/// which leases are made, and any lock that was held at the fork.
pub(crate) fn check_process() -> Result<(), Error> {
    match OWNER.get() {
        Some(owner) if *owner != std::process::id() => Err(Error::Forked),
        _ => Ok(()),
    }
}

/// For work that would otherwise wait for ever, or lose an eviction in silence.
pub(crate) fn assert_same_process() {
    // A second panic, from a drop, would abort.
    if let Err(error) = check_process()
        && !std::thread::panicking()
    {
        panic!("{error}");
    }
}

pub(crate) fn spawn(task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
    assert_same_process();
    RUNTIME.spawn(task).abort_handle()
}

/// Whether the caller runs on the library's thread, which must never block.
pub(crate) fn is_current() -> bool {
    IS_LIBRARY.get()
}

/// Drops a user's value, but not on the library's thread, where a slow drop would stall heartbeats.
pub(crate) fn discard(value: impl Send + 'static) {
    static DISCARDED: LazyLock<SyncSender<Box<dyn Send>>> = LazyLock::new(|| {
        let (sender, values) = sync_channel(MOST_DISCARDED);
        let drop_one = |value| _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
        let thread = std::thread::Builder::new().name("aftercommit-drop".into());
        // Without the thread, sending fails and the value is dropped here.
        let _ = thread.spawn(move || values.into_iter().for_each(drop_one));
        sender
    });
    if IS_LIBRARY.get() {
        let _ = DISCARDED.try_send(Box::new(value));
    }
}

/// A timer that works on any executor.
pub(crate) fn sleep(duration: Duration) -> Sleep {
    assert_same_process();
    let _entered = RUNTIME.enter();
    tokio::time::sleep_until(Instant::now() + duration.min(crate::clock::LONGEST))
}

/// `None` if `future` takes longer than `limit`.
pub(crate) async fn within<F: Future>(limit: Duration, future: F) -> Option<F::Output> {
    tokio::select! {
        biased;
        output = future => Some(output),
        () = sleep(limit) => None,
    }
}

/// A background task that ends when this is dropped.
pub(crate) struct Task(AbortHandle);

impl Task {
    pub(crate) fn spawn(task: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(spawn(task))
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
