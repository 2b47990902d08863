//! Deferring cache writes until a transaction has committed.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::base::context;
use crate::base::error::Error;
use crate::protocol::scope::{Callback, Ended, Ending, Scope, TRANSACTION, Unentered};

/// Collects the cache writes of one database transaction, and applies them when it commits.
///
/// It works with any database. For a supported library, [`begin`](crate::begin) does these steps.
/// A guard that is dropped before a commit discards what it collected.
///
/// ```
/// use aftercommit::{Cache, CommitGuard, cache_evict};
///
/// static COPIES: Cache<i64, u32> = Cache::new("copies");
///
/// #[cache_evict(COPIES, key = id, after_commit)]
/// async fn lend(id: i64) { /* UPDATE .. */ }
///
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let commit = async { std::io::Result::Ok(()) };
/// COPIES.put(&7, 3).await;
///
/// let guard = CommitGuard::new();
/// guard.scope(lend(7)).await;
/// assert_eq!(COPIES.get(&7).await, Some(3));
///
/// guard.commit(commit).await?;
/// assert_eq!(COPIES.get(&7).await, None);
/// # Ok(()) }
/// ```
#[must_use = "a guard that is dropped discards its cache writes"]
pub struct CommitGuard {
    handle: GuardHandle,
    unentered: Mutex<Option<Unentered>>,
    marked: AtomicBool,
    /// How it ends if it is dropped now; `None` once it has ended.
    ending: Option<Ending>,
}

/// A [`CommitGuard`] as seen from inside its scope, from [`CommitGuard::current`].
///
/// ```
/// use aftercommit::{Cache, CommitGuard};
///
/// static COPIES: Cache<i64, u32> = Cache::new("copies");
///
/// async fn lend() {
///     let guard = CommitGuard::current().expect("called in a transaction");
///     guard.on_commit(|| println!("lent"));
///     // A spawned task is outside the transaction unless it is carried in.
///     tokio::spawn(guard.scope(async { COPIES.after_commit().evict(&7).await })).await.unwrap();
/// }
///
/// # #[tokio::main] async fn main() {
/// let guard = CommitGuard::new();
/// guard.scope(lend()).await;
/// guard.commit(async { Ok::<_, ()>(()) }).await.unwrap();
/// # }
/// ```
#[derive(Clone)]
pub struct GuardHandle(pub(crate) Scope);

impl CommitGuard {
    /// A guard for a new transaction. It is independent of any guard around it.
    #[track_caller]
    pub fn new() -> Self {
        let guard = Self::of(Scope::new());
        *guard.unentered.lock() = Some(Unentered::new(guard.handle.0.clone()));
        guard
    }

    pub(crate) fn of(scope: Scope) -> Self {
        Self {
            handle: GuardHandle(scope),
            unentered: Mutex::default(),
            marked: AtomicBool::new(false),
            ending: Some(Ending::RolledBack),
        }
    }

    /// The guard whose scope the caller is in.
    pub fn current() -> Option<GuardHandle> {
        Scope::current().filter(|scope| !scope.is_over()).map(GuardHandle)
    }

    /// Runs `future` inside the transaction: its cache writes are collected, and what it loads is
    /// neither stored nor shared.
    ///
    /// A guard that ends without any scope evicts what its task wrote meanwhile, and its commit
    /// logs a warning.
    pub fn scope<F: IntoFuture>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        self.enter().scope(future)
    }

    /// A guard for a savepoint. Its `commit` passes what it collected to this guard, and dropping
    /// it discards that.
    pub fn savepoint(&self) -> Self {
        self.enter().savepoint()
    }

    /// Places the fences for what has been collected, ahead of the commit.
    ///
    /// # Errors
    ///
    /// Fails if Redis did not take them. Roll back then, rather than commit a write that other
    /// instances may not hear of.
    pub async fn prepare(&self) -> Result<(), Error> {
        self.handle.prepare().await
    }

    /// Runs `callback` once the transaction has committed; see [`GuardHandle::on_commit`].
    pub fn on_commit(&self, callback: impl FnOnce() + Send + 'static) {
        self.handle.on_commit(callback);
    }

    /// Fences the collected keys, awaits `commit`, applies the writes and returns its result.
    ///
    /// `Ok` is taken to mean committed. After `Err`, or if this future is dropped, the commit may
    /// still land, so the keys are evicted and stay uncached for one `lease`. A Redis failure
    /// never shows in the result: the evictions are kept and delivered later.
    pub fn commit<T, E>(
        self,
        commit: impl IntoFuture<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<T, E>> {
        self.commit_with(commit, |_| false)
    }

    /// As [`commit`](Self::commit), but if `is_refusal` says that an error means that the
    /// transaction will never land, its keys can be cached again at once.
    pub fn commit_with<T, E>(
        mut self,
        commit: impl IntoFuture<Output = Result<T, E>>,
        is_refusal: impl FnOnce(&E) -> bool,
    ) -> impl Future<Output = Result<T, E>> {
        // Before the first poll, since `commit` may be under way already.
        self.ending = Some(Ending::InDoubt);
        let commit = commit.into_future();
        async move {
            let mut span = tracing::Span::none();
            if !self.handle.0.is_savepoint() {
                let (plan, round) = self.handle.0.fence();
                let (writes, outcome) = (plan.writes().len(), tracing::field::Empty);
                span = tracing::info_span!("cache.commit", writes, outcome);
                drop(plan);
                round.send().await;
            }
            let result = commit.await;
            let (ending, outcome) = match &result {
                Ok(_) => (Ending::Committed, "committed"),
                Err(error) if is_refusal(error) => (Ending::Refused, "refused"),
                Err(_) => (Ending::InDoubt, "in doubt"),
            };
            span.record("outcome", outcome);
            let Ended { round, callbacks } = self.end(ending);
            let callbacks = Callbacks(callbacks);
            round.send().await;
            drop(callbacks);
            result
        }
    }

    /// Notes that the transaction was committed by other means. When the guard is dropped, its
    /// keys are evicted in the process, and the evictions are sent to Redis without waiting.
    ///
    /// Nothing is fenced unless [`prepare`](Self::prepare) was called, and puts become evictions.
    pub fn mark_committed(&self) {
        self.marked.store(true, Relaxed);
    }

    /// Declares that the transaction writes nothing; see [`GuardHandle::mark_read_only`].
    pub fn mark_read_only(&self) {
        self.handle.mark_read_only();
    }

    pub(crate) fn handle(&self) -> &GuardHandle {
        &self.handle
    }

    /// As dropping it, but waits for the evictions that outlive a rollback.
    pub(crate) async fn roll_back(mut self) {
        self.end(Ending::RolledBack).round.send().await;
    }

    fn enter(&self) -> &GuardHandle {
        if let Some(unentered) = self.unentered.lock().take() {
            unentered.enter();
        }
        &self.handle
    }

    fn end(&mut self, ending: Ending) -> Ended {
        self.ending = None;
        let unentered = self.unentered.get_mut().take();
        if let Some(unentered) = unentered.filter(|_| ending != Ending::RolledBack) {
            unentered.commit();
        }
        self.handle.0.end(ending)
    }
}

#[cfg(feature = "_outbox")]
impl CommitGuard {
    pub(crate) fn plan(&self) -> crate::protocol::write::Plan {
        self.handle.0.plan()
    }

    /// Calls `receipt` with whether Redis acknowledged everything, unless there is a rollback.
    pub(crate) fn on_delivered(&self, receipt: impl FnOnce(bool) + Send + 'static) {
        self.handle.0.on_delivered(Box::new(receipt));
    }
}

impl Default for CommitGuard {
    #[track_caller]
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for CommitGuard {
    fn drop(&mut self) {
        let ending = match self.ending {
            None => return,
            Some(Ending::RolledBack) if self.marked.load(Relaxed) => Ending::Marked,
            Some(ending) => ending,
        };
        let Ended { round, callbacks } = self.end(ending);
        drop(round.send());
        drop(Callbacks(callbacks));
    }
}

/// Runs them when dropped, so a commit that is cancelled after it has landed still does.
struct Callbacks(Vec<Callback>);

impl Drop for Callbacks {
    fn drop(&mut self) {
        for callback in self.0.drain(..) {
            // The transaction has committed, and its caller must learn that.
            if std::panic::catch_unwind(std::panic::AssertUnwindSafe(callback)).is_err() {
                tracing::error!("an `on_commit` callback panicked");
            }
        }
    }
}

impl GuardHandle {
    /// As [`CommitGuard::scope`]. Use it to carry the transaction into a spawned task.
    pub fn scope<F: IntoFuture>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        context::within(&TRANSACTION, Some(self.0.clone()), future.into_future())
    }

    /// As [`CommitGuard::savepoint`].
    pub fn savepoint(&self) -> CommitGuard {
        CommitGuard::of(self.0.savepoint())
    }

    /// As [`CommitGuard::prepare`].
    ///
    /// # Errors
    ///
    /// Fails if Redis did not take the fences.
    pub async fn prepare(&self) -> Result<(), Error> {
        let (plan, round) = self.0.fence();
        let replies = round.send().await;
        match plan.writes().iter().zip(replies).find(|(_, reply)| reply.is_none()) {
            Some((write, _)) => Err(write.core.engine().last_error()),
            None => Ok(()),
        }
    }

    /// Declares that the transaction writes nothing, so that what it loads from now on is stored.
    ///
    /// A value is stored only if nothing that it depends on was written after the guard was made.
    /// So make the guard before the transaction's first statement.
    pub fn mark_read_only(&self) {
        self.0.mark_read_only();
    }

    /// Runs `callback` after the transaction has committed and its cache writes are applied.
    ///
    /// It does not run after a rollback, of the transaction or of the savepoint that registered
    /// it, or a commit that fails. A panic in it is logged and does not reach the committer.
    pub fn on_commit(&self, callback: impl FnOnce() + Send + 'static) {
        self.0.on_commit(Box::new(callback));
    }
}

impl fmt::Debug for CommitGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommitGuard").finish_non_exhaustive()
    }
}

impl fmt::Debug for GuardHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GuardHandle").finish_non_exhaustive()
    }
}
