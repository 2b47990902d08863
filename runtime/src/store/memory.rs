//! The store of a cache that lives in the process. Its values are the local tier's, so this holds
//! only what protects them. `redis/script/steps.lua` has the same rules.

use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::BoxFuture;

use super::{Answer, Content, Done, Holder, IfHeld, Op, Step, Store, Stored, Verdict};
use crate::clock::{Clock, Tick};
use crate::key::{Kind, Target};
use crate::recent::Recent;
use crate::sync::Mutex;

/// At least this many of the latest writes have marks of their own.
const MARKS: usize = 2048;

pub(crate) struct MemoryStore {
    clock: Clock,
    lease: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    records: HashMap<u64, Record>,
    marks: Marks,
}

#[derive(Default)]
struct Marks {
    generation: Mark,
    recent: Recent<Mark, MARKS>,
    /// The latest that was forgotten. It stands for every key without a mark, which can only turn
    /// a put or a fill away.
    forgotten: Mark,
}

impl Marks {
    fn of(&self, target: &Target) -> Mark {
        match target.kind {
            Kind::Generation => self.generation,
            _ => *self.recent.get(target.id).unwrap_or(&self.forgotten),
        }
    }

    fn set(&mut self, target: &Target, mark: Mark) {
        if target.kind == Kind::Generation {
            self.generation = mark;
        } else if let Some(latest) = self.recent.insert(target.id, mark).max_by_key(|it| it.really)
        {
            self.forgotten = latest;
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Mark {
    written: Tick,
    /// The same moment, whatever a test has added to the clock.
    really: Tick,
    token: u64,
}

#[derive(Clone, Copy)]
struct Lease {
    holder: Holder,
    writer: bool,
    until: Tick,
}

#[derive(Default)]
struct Record {
    lease: Option<Lease>,
    fences: Vec<(Holder, Tick)>,
}

impl Record {
    /// Returns whether anything is left.
    fn expire(&mut self, now: Tick) -> bool {
        self.lease.take_if(|lease| lease.until <= now);
        self.fences.retain(|(_, until)| *until > now);
        self.lease.is_some() || !self.fences.is_empty()
    }

    fn holds(&self, holder: Holder) -> bool {
        self.lease.is_some_and(|lease| lease.holder == holder)
    }

    fn unfence(&mut self, holder: Holder) {
        self.fences.retain(|(fence, _)| *fence != holder);
    }

    fn fence(&mut self, holder: Holder, until: Tick) {
        match self.fences.iter_mut().find(|(fence, _)| *fence == holder) {
            Some((_, earlier)) => *earlier = until.max(*earlier),
            None => self.fences.push((holder, until)),
        }
    }
}

impl MemoryStore {
    pub(crate) fn new(clock: Clock, lease: Duration) -> Self {
        Self { clock, lease, state: Mutex::default() }
    }

    fn run(&self, state: &mut State, Step { target, op }: Step, really: Tick) -> Answer {
        let now = self.clock.at(really);
        let mut record = state.records.remove(&target.id).unwrap_or_default();
        record.expire(now);
        let mark = state.marks.of(&target);
        let mut write = |token| state.marks.set(&target, Mark { written: now, really, token });
        let unwritten = |since: Option<Tick>| since.is_none_or(|since| mark.really <= since);
        let until = now + self.lease;
        let fenced = !record.fences.is_empty();

        let lifted = match op {
            Op::Release { fence, .. } => {
                record.fences.iter().find(|it| it.0 == fence).map(|it| it.0)
            }
            _ => None,
        };
        let agreed = match op {
            Op::Acquire { lease: holder, if_held, .. } => match record.lease {
                lease if fenced || lease.is_some_and(|lease| lease.writer) => false,
                Some(_) if if_held != IfHeld::Wait => true,
                _ => {
                    record.lease = Some(Lease { holder, writer: false, until });
                    true
                }
            },
            Op::Fill { lease, .. } => record.lease.take_if(|held| held.holder == lease).is_some(),
            Op::Claim { lease: holder, since } => {
                if unwritten(since) {
                    record.lease = Some(Lease { holder, writer: true, until });
                }
                unwritten(since)
            }
            Op::Fence { fence, keep, .. } => {
                record.lease.take_if(|lease| lease.holder != keep);
                if keep == fence {
                    record.lease = Some(Lease { holder: fence, writer: true, until });
                }
                record.fence(fence, until);
                write(rand::random());
                true
            }
            Op::Release { fence, put, .. } => {
                record.unfence(fence);
                let put = put.filter(|(claim, _)| record.holds(*claim) && record.fences.is_empty());
                record.lease = None;
                write(match put.as_ref().map(|(_, payload)| &payload.content) {
                    Some(Content::Token(token)) => *token,
                    _ => rand::random(),
                });
                put.is_some()
            }
            Op::Doubt { fence, life, .. } => {
                record.unfence(fence);
                record.fence(Holder::DOUBT, now + life);
                record.lease = None;
                write(rand::random());
                true
            }
            Op::Abandon(holder) => {
                record.lease.take_if(|lease| lease.holder == holder);
                record.unfence(holder);
                true
            }
            Op::Renew(holder) => {
                if let Some(lease) = &mut record.lease
                    && lease.holder == holder
                {
                    lease.until = until;
                }
                if record.fences.iter().any(|(fence, _)| *fence == holder) {
                    record.fence(holder, until);
                }
                true
            }
            Op::Watch { since, .. } => !fenced && unwritten(since),
            Op::Check => !fenced,
            // The local tier has the values.
            Op::Extend { .. } => false,
        };
        let answer = Answer {
            verdict: if agreed { Verdict::Yes } else { Verdict::No },
            lease: record.lease.map(|lease| lease.holder).or(lifted).unwrap_or_default(),
            token: agreed.then_some(mark.token),
            written_ago: Some(now - mark.written),
            ..Answer::default()
        };
        if record.expire(now) {
            state.records.insert(target.id, record);
        }
        answer
    }
}

impl Store for MemoryStore {
    fn submit(&self, steps: Vec<Step>, done: Done) {
        let mut state = self.state.lock();
        let now = Tick::now();
        // `collect` would shrink the steps' allocation, and glibc would never reuse what is left.
        let mut replies = Vec::with_capacity(steps.len());
        for step in steps {
            replies.push(Some(self.run(&mut state, step, now)));
        }
        drop(state);
        done(replies);
    }

    fn read(&self, targets: Vec<Target>, _: usize) -> BoxFuture<'_, Vec<Option<Stored>>> {
        let now = self.clock.now();
        let mut state = self.state.lock();
        let read = |target: &Target| {
            let mut stored = Stored::default();
            if let Some(record) = state.records.get_mut(&target.id) {
                record.expire(now);
                (stored.leased, stored.fences) = (record.lease.is_some(), record.fences.len());
            }
            Some(stored)
        };
        Box::pin(std::future::ready(targets.iter().map(read).collect()))
    }

    fn sweep(&self) {
        let now = self.clock.now();
        self.state.lock().records.retain(|_, record| record.expire(now));
    }
}
