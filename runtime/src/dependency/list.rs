//! The dependencies of one value on its way to the store: its generation, and whatever its load
//! read or named.
//!
//! Their tokens are recorded before the value is stored, and confirmed as it is stored.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::{CacheSpace, Source, Stamp, Watchlist};
use crate::clock::Tick;
use crate::codec::{Names, digest};
use crate::key::Target;
use crate::store::{Op, Origin, Reply, Round};

/// What a store said of a dependency.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Reading {
    pub(super) origin: Origin,
    /// `None` while it is fenced or gone.
    pub(super) token: Option<u64>,
}

impl Reading {
    fn of(reply: Reply) -> Option<Self> {
        reply.map(|answer| Self { origin: answer.origin, token: answer.token })
    }
}

#[derive(Clone)]
pub(super) struct Dependency {
    pub(super) source: Source,
    stamp: Stamp,
    /// If the value may have been made already: when that began.
    since: Option<Tick>,
    /// Whether this process knows of a write to it after `since`.
    written_here: bool,
    /// `None` until the store has answered.
    pub(super) reading: Option<Reading>,
}

impl Dependency {
    /// For one that was read together with an entry.
    pub(super) fn read(source: Source, stamp: Stamp, reading: Option<Reading>) -> Self {
        Self { source, stamp, since: None, written_here: false, reading }
    }

    /// Whether its token will also do for a value that was made from what was current at `since`.
    pub(super) fn covers(&self, since: Tick) -> bool {
        let has_token = self.reading.is_some_and(|reading| reading.token.is_some());
        has_token && self.since.is_some_and(|own| own <= since)
    }
}

/// An entry's list starts with its generation. The rows of a batch share one list.
#[derive(Default)]
pub(crate) struct Dependencies {
    pub(super) list: Vec<Dependency>,
    /// When any of them was last written, as far as the store has said.
    last_write: Tick,
    /// Whether inner loads have read the tokens.
    is_inherited: bool,
    watchlist: OnceLock<Arc<Watchlist>>,
    names: OnceLock<Vec<u8>>,
    summary: OnceLock<(Origin, Summary)>,
}

/// What an entry keeps of its dependencies' tokens.
#[derive(Clone, Copy)]
pub(crate) struct Summary {
    pub(crate) digest: u64,
    /// The primaries whose messages could end the entry, as bits.
    pub(crate) nodes: u64,
}

impl Summary {
    /// `None` if a token is missing. `origin` is that of the entry's own key.
    pub(super) fn of(
        origin: Origin,
        readings: impl Iterator<Item = Option<Reading>>,
    ) -> Option<Self> {
        let mut summary = Self { digest: origin.epoch, nodes: 1 << origin.node };
        for reading in readings {
            let Reading { origin, token } = reading?;
            summary.digest = digest(summary.digest, origin.epoch, token?);
            summary.nodes |= 1 << origin.node;
        }
        Some(summary)
    }
}

/// The places of a round's replies, one for each dependency.
pub(crate) struct Question {
    steps: Vec<usize>,
    asked: Tick,
}

impl Dependencies {
    /// Takes their stamps, which must come before any look at the backlog.
    pub(super) fn new(sources: impl IntoIterator<Item = (Source, Option<Tick>)>) -> Self {
        let stamped = |(source, since): (Source, Option<Tick>)| {
            let stamp = source.stamp();
            let written_here = since.is_some_and(|since| source.was_written_since(since));
            Dependency { source, stamp, since, written_here, reading: None }
        };
        Self::of(sources.into_iter().map(stamped).collect())
    }

    /// The one dependency that is known before the value is made: the key's generation.
    pub(crate) fn of_key(cache: &CacheSpace, key: &Target, since: Option<Tick>) -> Self {
        Self::new([(cache.source(cache.generation_of(key)), since)])
    }

    /// Asks their stores whether none of `sources` is being written, or was after `since`.
    pub(crate) async fn are_unwritten(
        sources: impl IntoIterator<Item = Source>,
        since: Tick,
        token_life: Duration,
    ) -> bool {
        let mut all = Self::new(sources.into_iter().map(|source| (source, Some(since))));
        if all.is_undelivered() {
            return false;
        }
        let mut round = Round::default();
        let question = all.record(&mut round, token_life);
        all.learn(&question, &round.send().await);
        all.is_complete() && !all.has_moved()
    }

    pub(super) fn of(list: Vec<Dependency>) -> Self {
        Self { list, ..Self::default() }
    }

    /// Those that inner loads have recorded, none of which was written after `last_write`.
    pub(super) fn inherited(list: Vec<Dependency>, last_write: Tick) -> Self {
        Self { last_write, is_inherited: true, ..Self::of(list) }
    }

    /// Adds the steps that read the tokens and make them last for `life`.
    pub(crate) fn record(&self, round: &mut Round, life: Duration) -> Question {
        self.ask(round, |since| Op::Watch { life, since })
    }

    /// Takes in the replies to `record`.
    pub(crate) fn learn(&mut self, question: &Question, replies: &[Reply]) {
        for (dependency, step) in self.list.iter_mut().zip(&question.steps) {
            dependency.reading = Reading::of(replies[*step]);
            // Without a reply it may have been written just now.
            let ago = replies[*step].map_or(Some(Duration::ZERO), |answer| answer.written_ago);
            if let Some(ago) = ago {
                self.last_write = self.last_write.max(question.asked.earlier_by(ago));
            }
            // A Redis that is short of memory drops marks, before any instance has noticed that.
            let marks_last = dependency.source.marks_last().unwrap_or(Duration::MAX);
            let lacks_mark = ago.is_none_or(|ago| ago > marks_last);
            if let Some(reading) = &mut dependency.reading
                && dependency.written_here
                && lacks_mark
            {
                reading.token = None;
            }
        }
    }

    /// Adds the steps that read the tokens again, in the round that stores the value.
    pub(crate) fn confirm(&self, round: &mut Round) -> Question {
        self.ask(round, |_| Op::Check)
    }

    pub(crate) fn is_confirmed(&self, question: &Question, replies: &[Reply]) -> bool {
        let again = question.steps.iter().map(|step| Reading::of(replies[*step]));
        self.readings().eq(again)
    }

    fn ask(&self, round: &mut Round, op: impl Fn(Option<Tick>) -> Op) -> Question {
        let ask = |Dependency { source, since, .. }: &Dependency| {
            round.push_once(&source.space.store, &source.target, op(*since))
        };
        Question { steps: self.list.iter().map(ask).collect(), asked: Tick::now() }
    }

    /// These, and those that the load found as it ran.
    pub(crate) fn and(&self, found: &[Self]) -> Self {
        let all = || [self].into_iter().chain(found);
        let list = all().flat_map(|part| &part.list).cloned().collect();
        let last_write = all().map(|part| part.last_write).max().unwrap_or_default();
        Self { last_write, ..Self::of(list) }
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.is_inherited
    }

    /// With the tokens that are about to be stored, whose stamps have moved for that very write.
    pub(crate) fn renewed(&self, next_token: impl Fn(&Source) -> Option<u64>) -> Self {
        let mut list = self.list.clone();
        for dependency in &mut list {
            if let Some(reading) = &mut dependency.reading
                && let Some(token) = next_token(&dependency.source)
            {
                reading.token = Some(token);
                dependency.stamp = dependency.source.stamp();
            }
        }
        Self::of(list)
    }

    pub(crate) fn sources(&self) -> impl ExactSizeIterator<Item = &Source> {
        self.list.iter().map(|dependency| &dependency.source)
    }

    pub(super) fn readings(&self) -> impl Iterator<Item = Option<Reading>> + Clone {
        self.list.iter().map(|dependency| dependency.reading)
    }

    /// When any of them was last written, on the real clock.
    pub(crate) fn last_write(&self) -> Tick {
        self.last_write
    }

    pub(crate) fn is_answered(&self) -> bool {
        self.readings().all(|reading| reading.is_some())
    }

    /// False if one of them was being written, or was written after its `since`.
    pub(crate) fn is_complete(&self) -> bool {
        self.readings().all(|reading| reading.is_some_and(|reading| reading.token.is_some()))
    }

    /// Whether this process has seen a write to one of them since its token was asked for.
    pub(crate) fn has_moved(&self) -> bool {
        self.list.iter().any(|dependency| dependency.stamp.has_moved())
    }

    /// Whether Redis may lack a write of ours to one of them.
    pub(crate) fn is_undelivered(&self) -> bool {
        self.sources().any(Source::is_undelivered)
    }

    /// In place of the store's answer: whether this process knows of a write after a `since`.
    pub(crate) fn is_written_here(&self) -> bool {
        self.list.iter().any(|dependency| {
            let is_in_doubt = |since| dependency.source.is_in_doubt(since);
            dependency.written_here || dependency.since.is_some_and(is_in_doubt)
        })
    }

    /// Whether other instances can tell when each of them is written.
    pub(crate) fn are_all_in(&self, cache: &CacheSpace) -> bool {
        self.sources().all(|source| cache.contains(source))
    }

    /// What a local copy must watch. It needs nothing for its generation alone.
    pub(crate) fn watchlist(&self) -> Option<Arc<Watchlist>> {
        if self.list.len() <= 1 {
            return None;
        }
        let watchlist = self.watchlist.get_or_init(|| {
            let stamps = self.list[1..].iter().map(|it| (it.source.clone(), it.stamp.clone()));
            Arc::new(Watchlist::new(stamps.collect()))
        });
        Some(watchlist.clone())
    }

    /// `None` unless they are complete.
    pub(crate) fn summary(&self, origin: Origin) -> Option<Summary> {
        if let Some((known, summary)) = self.summary.get()
            && *known == origin
        {
            return Some(*summary);
        }
        let summary = Summary::of(origin, self.readings())?;
        self.summary.get_or_init(|| (origin, summary));
        Some(summary)
    }

    /// As an entry of `cache` lists them. They must all be in its space.
    pub(crate) fn names(&self, cache: &CacheSpace) -> Names<'_> {
        Names(self.names.get_or_init(|| {
            let start = cache.namespace().len();
            Names::encode(self.list[1..].iter().map(|it| &it.source.target.name()[start..]))
        }))
    }
}
