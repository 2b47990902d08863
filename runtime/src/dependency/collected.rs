//! The dependencies that come to light while a body runs.
//!
//! Their data may have been read already, so each is recorded on the condition that it has not
//! been written since then. What an inner load has recorded is not recorded again: if the token has
//! changed meanwhile, the entry that has it is never served.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use parking_lot::Mutex;

use super::list::Dependency;
use super::{Dependencies, Question, Source};
use crate::background::{Task, sleep};
use crate::clock::Tick;
use crate::key::Kind;
use crate::store::{Pending, Round};

const MOST_DEPENDENCIES: usize = 10_000;

/// Why a value's dependencies could not be recorded, so that it is not stored.
#[derive(Clone, Copy)]
pub(crate) enum Untrackable {
    TooMany,
    /// Redis may have forgotten a write or a fence that would tell against one.
    TooLate,
}

pub(super) struct Collected {
    /// How long the tokens must last.
    pub(super) token_life: Duration,
    /// Made for the first dependency, since most loads have none.
    state: Mutex<Option<Arc<Mutex<State>>>>,
}

#[derive(Default)]
struct State {
    /// Each with the earliest moment at which it may have been read.
    all: IndexMap<Source, Tick, RandomState>,
    /// Without the generations, which come with their keys.
    count: usize,
    unsent: Vec<(Source, Tick)>,
    sent: Vec<(Dependencies, Question, Pending)>,
    /// What inner loads have recorded, and when any of that was last written.
    offered: HashMap<Source, Dependency>,
    last_offered_write: Tick,
    /// Those of the offered that have served in place of a question.
    inherited: Vec<Dependency>,
    /// Sends the unsent ones of a slow load while Redis still remembers their writes.
    timer: Option<Task>,
    too_late: bool,
}

impl State {
    fn send(&mut self, token_life: Duration) {
        self.timer = None;
        let mut sources = Vec::new();
        for (source, since) in self.unsent.drain(..) {
            if let Some(offered) = self.offered.remove(&source)
                && offered.covers(since)
            {
                self.inherited.push(offered);
                continue;
            }
            self.too_late |= source.marks_last().is_some_and(|last| since.elapsed() > last / 2);
            sources.push((source, Some(since)));
        }
        if sources.is_empty() {
            return;
        }
        let dependencies = Dependencies::new(sources);
        let mut round = Round::default();
        let question = dependencies.record(&mut round, token_life);
        self.sent.push((dependencies, question, round.send()));
    }
}

impl Collected {
    pub(super) fn new(token_life: Duration) -> Self {
        Self { token_life, state: Mutex::new(None) }
    }

    /// What was read of `sources` was current at `since` or later.
    pub(super) fn add(&self, sources: &[Source], since: Tick) {
        let shared = self.state.lock().get_or_insert_default().clone();
        let mut state = shared.lock();
        for source in sources {
            let is_known = state.all.get(source).is_some_and(|known| *known <= since);
            if is_known || state.count > MOST_DEPENDENCIES {
                continue;
            }
            let is_new = state.all.insert(source.clone(), since).is_none();
            if is_new && source.target.kind != Kind::Generation {
                state.count += 1;
            }
            state.unsent.push((source.clone(), since));
            if let (None, Some(marks_last)) = (&state.timer, source.marks_last()) {
                state.timer = Some(self.send_at(since + marks_last / 4, &shared));
            }
        }
    }

    /// Takes what an inner load has recorded, with tokens that last as long as its own must.
    pub(super) fn offer(&self, recorded: &Dependencies) {
        let Some(state) = self.state.lock().clone() else { return };
        let mut state = state.lock();
        if state.count > MOST_DEPENDENCIES {
            return;
        }
        state.last_offered_write = state.last_offered_write.max(recorded.last_write());
        for dependency in &recorded.list {
            state.offered.entry(dependency.source.clone()).or_insert_with(|| dependency.clone());
        }
    }

    fn send_at(&self, due: Tick, state: &Arc<Mutex<State>>) -> Task {
        let state = Arc::downgrade(state);
        let token_life = self.token_life;
        Task::spawn(async move {
            sleep(due.remaining()).await;
            if let Some(state) = state.upgrade() {
                state.lock().send(token_life);
            }
        })
    }

    pub(super) fn sources(&self) -> Vec<Source> {
        match &*self.state.lock() {
            Some(state) => state.lock().all.keys().cloned().collect(),
            None => Vec::new(),
        }
    }

    /// Records what is left, in one round trip. The value's own key and generation are left out.
    pub(super) async fn finish(
        &self,
        is_own: impl Fn(&Source) -> bool,
    ) -> Result<Vec<Dependencies>, Untrackable> {
        let Some(state) = self.state.lock().clone() else { return Ok(Vec::new()) };
        let mut found = Vec::new();
        let sent = {
            let mut state = state.lock();
            if state.count > MOST_DEPENDENCIES {
                return Err(Untrackable::TooMany);
            }
            state.unsent.retain(|(source, _)| !is_own(source));
            state.send(self.token_life);
            if state.too_late {
                return Err(Untrackable::TooLate);
            }
            if !state.inherited.is_empty() {
                let inherited = std::mem::take(&mut state.inherited);
                found.push(Dependencies::inherited(inherited, state.last_offered_write));
            }
            std::mem::take(&mut state.sent)
        };
        for (mut dependencies, question, replies) in sent {
            dependencies.learn(&question, &replies.await);
            found.push(dependencies);
        }
        Ok(found)
    }
}
