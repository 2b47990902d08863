//! What a transaction has collected.

mod open;
mod touched;
mod unentered;

use std::mem::take;
use std::sync::Arc;

use super::read::HeldBack;
use super::write::{Fences, Plan, Write};
use crate::base::clock::Tick;
use crate::base::context;
use crate::base::key::Target;
use crate::base::sync::Mutex;
use crate::state::Core;
use crate::store::{Holder, Round};
pub(crate) use open::Listing;
use touched::Touched;
pub(crate) use unentered::Unentered;

/// The most values that a transaction keeps for storing, in case it turns out to write nothing.
const MOST_HELD_BACK: usize = 1000;

tokio::task_local! {
    pub(crate) static TRANSACTION: Option<Scope>;
}

pub(crate) type Callback = Box<dyn FnOnce() + Send>;
type Receipt = Box<dyn FnOnce(bool) + Send>;

/// A transaction, or one of its savepoints.
#[derive(Clone)]
pub(crate) struct Scope {
    root: Arc<Root>,
    level: usize,
}

struct Root {
    holder: Holder,
    began: Tick,
    /// The transaction in whose scope this independent one began.
    around: Option<Scope>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The transaction first, then its savepoints.
    levels: Vec<Level>,
    /// With the level that made each. A rollback leaves `None`, so that places do not change.
    log: Vec<Option<(usize, Work)>>,
    /// A rollback leaves them touched.
    touched: Touched,
    /// Evictions that are due however it ends, since their writes may have been made outside it.
    regardless: Vec<Write>,
    /// Whether its connection is known.
    attached: bool,
    /// How many independent transactions inside it may have committed.
    inner_commits: u64,
    read_only: bool,
    held_back: Vec<HeldBack>,
    fences: Fences,
    receipts: Vec<Receipt>,
}

enum Work {
    Write(Write),
    Callback(Callback),
}

struct Level {
    parent: Option<usize>,
    /// Its first place in the log.
    start: usize,
    ending: Option<Ending>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Committed,
    /// Committed without a fence, so its puts may be out of date.
    Marked,
    /// The database refused the commit. Some statements may have committed by themselves.
    Refused,
    InDoubt,
    RolledBack,
}

impl PartialEq for Scope {
    fn eq(&self, other: &Self) -> bool {
        self.is_with(other) && self.level == other.level
    }
}

impl State {
    fn chain(&self, level: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(level), |level| self.levels[*level].parent)
    }

    fn is_over(&self) -> bool {
        self.levels[0].ending.is_some()
    }

    /// The writes so far. A put from a savepoint that was not released is an eviction.
    fn writes(&self) -> Vec<Write> {
        let write = |(level, work): &(usize, Work)| {
            let Work::Write(write) = work else { return None };
            let mut savepoints = self.chain(*level).filter(|level| *level > 0);
            let released = savepoints.all(|level| {
                matches!(self.levels[level].ending, Some(Ending::Committed | Ending::Marked))
            });
            Some(if released { write.clone() } else { write.clone().into_eviction() })
        };
        self.log.iter().flatten().filter_map(write).chain(self.regardless.clone()).collect()
    }

    /// The innermost level around `level` that has not ended.
    fn open_level(&self, level: usize) -> usize {
        let ended = self.chain(level).filter(|level| self.levels[*level].ending.is_some()).last();
        ended.map_or(level, |ended| self.levels[ended].parent.unwrap_or(0))
    }
}

fn outlives_rollback(write: &Write) -> bool {
    write.core.options().evict_on_rollback
}

/// What ending a transaction leaves to do.
#[derive(Default)]
pub(crate) struct Ended {
    pub(crate) round: Round,
    pub(crate) callbacks: Vec<Callback>,
}

impl Scope {
    pub(crate) fn new() -> Self {
        let state = State {
            levels: vec![Level { parent: None, start: 0, ending: None }],
            ..State::default()
        };
        let (holder, around) = (Holder::new(rand::random()), Self::current());
        let root = Root { holder, began: Tick::now(), around, state: Mutex::new(state) };
        Self { root: Arc::new(root), level: 0 }
    }

    /// The scope around the running call, unless its transaction has committed. A task that
    /// outlives a rollback may still hold uncommitted data.
    pub(crate) fn current() -> Option<Self> {
        context::current(&TRANSACTION).filter(|scope| {
            let ending = scope.root.state.lock().levels[0].ending;
            !matches!(ending, Some(Ending::Committed | Ending::Marked))
        })
    }

    pub(crate) fn is_over(&self) -> bool {
        self.root.state.lock().is_over()
    }

    pub(crate) fn is_savepoint(&self) -> bool {
        self.level > 0
    }

    pub(crate) fn savepoint(&self) -> Self {
        let mut state = self.root.state.lock();
        let level = Level {
            parent: Some(state.open_level(self.level)),
            start: state.log.len(),
            ending: None,
        };
        state.levels.push(level);
        Self { root: self.root.clone(), level: state.levels.len() - 1 }
    }

    pub(crate) fn touch(&self, core: &Core, target: &Target) {
        self.root.state.lock().touched.add(core, target);
    }

    /// Whether any of `slots`, or the whole of `core`, is touched.
    pub(crate) fn has_touched(&self, core: &Core, slots: &[(usize, u64)]) -> bool {
        self.root.state.lock().touched.has(core, slots)
    }

    /// Whether this transaction, or one around it, has touched anything in the cache.
    pub(crate) fn may_have_touched(&self, core: &Core) -> bool {
        self.outwards().any(|scope| scope.root.state.lock().touched.has_any_of(core))
    }

    fn outwards(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.root.around.as_ref())
    }

    /// Whether both are parts of one transaction.
    pub(crate) fn is_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.root, &other.root)
    }

    /// One for a transaction, and one more for each savepoint.
    pub(crate) fn depth(&self) -> usize {
        self.root.state.lock().chain(self.level).count()
    }

    fn attach(&self, roams: bool) {
        let mut state = self.root.state.lock();
        state.attached |= !self.is_savepoint();
        state.touched.roams |= roams;
    }

    pub(crate) fn is_attached(&self) -> bool {
        self.root.state.lock().attached
    }

    pub(crate) fn inner_commits(&self) -> u64 {
        self.root.state.lock().inner_commits
    }

    pub(crate) fn began(&self) -> Tick {
        self.root.began
    }

    pub(crate) fn mark_read_only(&self) {
        self.root.state.lock().read_only = true;
    }

    /// Whether it may yet be found to have written nothing.
    pub(crate) fn may_hold_back(&self) -> bool {
        let state = self.root.state.lock();
        (state.read_only || state.attached) && !state.is_over() && state.touched.is_empty()
    }

    /// Keeps loaded values for the commit, or hands them back if they may be stored now.
    pub(crate) fn hold_back(&self, values: HeldBack) -> Option<(HeldBack, Tick)> {
        if !self.may_hold_back() || values.len() == 0 {
            return None;
        }
        let mut state = self.root.state.lock();
        if state.read_only {
            return Some((values, self.root.began));
        }
        if state.held_back.iter().map(HeldBack::len).sum::<usize>() < MOST_HELD_BACK {
            state.held_back.push(values);
        }
        None
    }

    pub(crate) fn take_held_back(&self) -> Vec<HeldBack> {
        let held_back = take(&mut self.root.state.lock().held_back);
        if self.may_hold_back() { held_back } else { Vec::new() }
    }

    /// Keeps `evictions`, which have been made, for when the transaction ends in any way.
    pub(crate) fn repeat_at_end(&self, evictions: &[Write]) {
        let mut state = self.root.state.lock();
        for write in evictions {
            state.touched.add(&write.core, &write.target);
        }
        if !state.is_over() {
            state.regardless.extend_from_slice(evictions);
        }
    }

    /// Keeps `writes` for the commit. If the transaction has ended meanwhile, in another task,
    /// they are added to `round` as evictions.
    pub(crate) fn record(&self, writes: Vec<Write>, round: &mut Round) {
        let mut state = self.root.state.lock();
        if let Some(ending) = state.levels[0].ending {
            drop(state);
            let evictions: Vec<_> = writes.into_iter().map(Write::into_eviction).collect();
            let plan = Plan::new(self.root.holder, &evictions);
            return plan.deliver(round, ending == Ending::InDoubt);
        }
        let level = state.open_level(self.level);
        for write in writes {
            state.touched.add(&write.core, &write.target);
            let write = if level == self.level { write } else { write.into_eviction() };
            state.log.push(Some((level, Work::Write(write))));
        }
    }

    pub(crate) fn on_commit(&self, callback: Callback) {
        let mut state = self.root.state.lock();
        let endings = || state.chain(self.level).filter_map(|level| state.levels[level].ending);
        if endings().any(|ending| !matches!(ending, Ending::Committed | Ending::Marked)) {
            return;
        }
        if state.is_over() {
            drop(state);
            return callback();
        }
        state.log.push(Some((self.level, Work::Callback(callback))));
    }

    #[cfg(feature = "_outbox")]
    pub(crate) fn on_delivered(&self, receipt: Receipt) {
        self.root.state.lock().receipts.push(receipt);
    }

    #[cfg(feature = "_outbox")]
    pub(crate) fn plan(&self) -> Plan {
        Plan::new(self.root.holder, &self.root.state.lock().writes())
    }

    /// Starts fencing everything that the transaction has written so far.
    pub(crate) fn fence(&self) -> (Plan, Round) {
        let (mut state, mut round) = (self.root.state.lock(), Round::default());
        let plan = Plan::new(self.root.holder, &state.writes());
        plan.fence(&mut round, &mut state.fences);
        (plan, round)
    }

    pub(crate) fn end(&self, ending: Ending) -> Ended {
        let mut state = self.root.state.lock();
        let committed = matches!(ending, Ending::Committed | Ending::Marked);
        if self.is_savepoint() {
            state.levels[self.level].ending = Some(ending);
            let mut undone = Vec::new();
            for place in (state.levels[self.level].start..state.log.len()).filter(|_| !committed) {
                let is_undone = |(level, work): &(usize, Work)| {
                    (ending == Ending::RolledBack || matches!(work, Work::Callback(_)))
                        && state.chain(*level).any(|level| level == self.level)
                };
                if state.log[place].as_ref().is_some_and(is_undone) {
                    undone.push(state.log[place].take());
                }
            }
            let writes = undone.iter().flatten().filter_map(|(_, work)| match work {
                Work::Write(write) => Some(write.clone()).filter(outlives_rollback),
                Work::Callback(_) => None,
            });
            state.regardless.extend(writes.map(Write::into_eviction));
            // They hold users' values and closures, whose drop could come back here.
            drop(state);
            return Ended::default();
        }

        let mut writes = state.writes();
        state.levels[0].ending = Some(ending);
        let (log, mut fences) = (take(&mut state.log), take(&mut state.fences));
        let mut receipts = take(&mut state.receipts);
        receipts.retain(|_| ending != Ending::RolledBack);
        let (regardless, held_back) = (take(&mut state.regardless), take(&mut state.held_back));
        state.touched.end();
        drop((state, held_back));
        let mut ended = Ended::default();
        if ending == Ending::RolledBack {
            writes.retain(outlives_rollback);
            writes.extend(regardless);
        } else {
            self.outwards().skip(1).for_each(|outer| outer.root.state.lock().inner_commits += 1);
        }
        if ending != Ending::Committed {
            writes = writes.into_iter().map(Write::into_eviction).collect();
        }
        let plan = Plan::new(self.root.holder, &writes);
        fences.hand_over(&plan);
        plan.deliver(&mut ended.round, ending == Ending::InDoubt);
        ended.round.then(move |replies| {
            let delivered = ending != Ending::InDoubt && replies.iter().all(Option::is_some);
            receipts.into_iter().for_each(|receipt| receipt(delivered));
        });
        for (_, work) in log.into_iter().flatten() {
            if let (true, Work::Callback(callback)) = (committed, work) {
                ended.callbacks.push(callback);
            }
        }
        ended
    }
}
