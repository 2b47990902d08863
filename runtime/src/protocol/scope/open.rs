//! Finds an open transaction by its connection, or by a task that has used it.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{self, ThreadId};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::task;

use super::Scope;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum User {
    /// By its address.
    Connection(usize),
    Task(task::Id),
    /// Under `block_on`.
    Thread(ThreadId),
}

impl User {
    fn running() -> Self {
        task::try_id().map_or_else(|| Self::Thread(thread::current().id()), Self::Task)
    }
}

/// A savepoint comes after its transaction.
static OPEN: LazyLock<Mutex<HashMap<User, Vec<Scope>>>> = LazyLock::new(Mutex::default);
/// How many listings there are, and how many name a task. They spare most calls the lock.
static LISTINGS: AtomicUsize = AtomicUsize::new(0);
static ROAMING: AtomicUsize = AtomicUsize::new(0);

/// Keeps a scope findable until it is dropped.
pub(crate) struct Listing {
    scope: Scope,
    users: Mutex<Vec<User>>,
    roams: bool,
}

impl Listing {
    /// One that `roams` has no closure to mark its scope.
    pub(crate) fn new(scope: Scope, connection: usize, roams: bool) -> Self {
        scope.attach(roams);
        let listing = Self::open(scope, roams);
        listing.add(User::Connection(connection));
        listing
    }

    pub(super) fn of_task(scope: Scope) -> Self {
        Self::open(scope, true)
    }

    fn open(scope: Scope, roams: bool) -> Self {
        LISTINGS.fetch_add(1, SeqCst);
        ROAMING.fetch_add(usize::from(roams), SeqCst);
        let listing = Self { scope, users: Mutex::default(), roams };
        listing.add_running_task();
        listing
    }

    pub(super) fn scope(&self) -> &Scope {
        &self.scope
    }

    pub(crate) fn add_running_task(&self) {
        if self.roams {
            self.add(User::running());
        }
    }

    fn add(&self, user: User) {
        let mut users = self.users.lock();
        if !users.iter().rev().any(|known| *known == user) {
            users.push(user);
            OPEN.lock().entry(user).or_default().push(self.scope.clone());
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut open = OPEN.lock();
        for user in self.users.get_mut().drain(..) {
            let mut scopes = open.remove(&user).unwrap_or_default();
            scopes.retain(|scope| *scope != self.scope);
            if !scopes.is_empty() {
                open.insert(user, scopes);
            }
        }
        LISTINGS.fetch_sub(1, SeqCst);
        ROAMING.fetch_sub(usize::from(self.roams), SeqCst);
    }
}

impl Scope {
    /// The innermost that is open on a connection, or a savepoint of it that the caller is in.
    pub(crate) fn on(connection: usize) -> Option<Self> {
        if LISTINGS.load(SeqCst) == 0 {
            return None;
        }
        let listed = OPEN.lock().get(&User::Connection(connection))?.last()?.clone();
        let deeper = |around: &Self| around.is_with(&listed) && around.level > listed.level;
        Some(Self::current().filter(deeper).unwrap_or(listed))
    }

    /// Those from `begin` that the running task has used.
    pub(crate) fn of_running_task() -> Vec<Self> {
        let mut scopes = Self::listed_for_task();
        scopes.retain(Self::is_attached);
        scopes
    }

    pub(super) fn listed_for_task() -> Vec<Self> {
        if ROAMING.load(SeqCst) == 0 {
            return Vec::new();
        }
        OPEN.lock().get(&User::running()).cloned().unwrap_or_default()
    }
}
