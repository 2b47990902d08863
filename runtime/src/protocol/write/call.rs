//! The puts and evictions of one call: what happens before its body, and however that ends.

use std::sync::Arc;

use super::claim::{Asked, Claim};
use super::{Fences, Plan, Put, Write};
use crate::base::clock::Tick;
use crate::base::key::{Key, Kind, Target, Value};
use crate::protocol::frame::Frame;
use crate::protocol::placement::{Parameters, Placement};
use crate::protocol::scope::Unentered;
use crate::state::{Core, Dependencies, Prepared, Source, Tallied};
use crate::store::{Holder, Op, Pending, Round};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum When {
    /// After a body that succeeds, and again at the commit.
    Late,
    /// After a body that succeeds, or in a transaction at its commit.
    AfterCommit,
    /// Before the body too, and after it whatever its outcome.
    Early { after_commit: bool },
}

impl When {
    fn is_early(self) -> bool {
        matches!(self, Self::Early { .. })
    }

    fn waits_for_commit(self) -> bool {
        matches!(self, Self::AfterCommit | Self::Early { after_commit: true })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The body has not begun.
    Declared,
    /// The body may have written, and nothing has been done about it.
    Running,
    Succeeded,
    Failed,
}

pub(crate) struct Call {
    phase: Phase,
    function: &'static str,
    placement: Placement,
    /// How many independent transactions had committed inside its own when it began.
    inner_commits: u64,
    holder: Holder,
    evictions: Vec<(Write, When)>,
    puts: Vec<Putting>,
    /// What the body of a put runs in.
    frame: Option<Arc<Frame>>,
    /// On the tokens that are evicted early, so that the puts survive their second eviction.
    token_claims: Fences,
    /// Tells an audit that a difference has a write on its way.
    running: Vec<Tallied>,
}

struct Putting {
    core: Arc<Core>,
    key: Option<Key>,
    tags: Vec<Target>,
    /// For a key made from the result: when the body began.
    late: Option<Tick>,
    claim: Option<Claim>,
    value: Value,
    /// One of a list, whose other rows may have been made from its old value.
    is_row: bool,
}

impl Call {
    pub(crate) fn new(parameters: &Parameters) -> Self {
        let (evictions, puts, frame, token_claims, running) = Default::default();
        let (placement, holder) = (Placement::of(parameters, true), Holder::new(rand::random()));
        let (phase, inner_commits) = (Phase::Declared, inner_commits(&placement));
        let function = parameters.function();
        Self {
            phase,
            function,
            placement,
            inner_commits,
            holder,
            evictions,
            puts,
            frame,
            token_claims,
            running,
        }
    }

    pub(crate) fn evict(&mut self, write: Write, when: When) {
        self.touch(&write.core, &write.target);
        self.evictions.push((write, when));
    }

    fn touch(&mut self, core: &Core, target: &Target) {
        self.placement.scopes().iter().for_each(|scope| scope.touch(core, target));
        self.announce(core, std::slice::from_ref(target));
    }

    /// For a write whose key comes from the result, and so could be any.
    pub(crate) fn expect_any_key(&mut self, core: &Core) {
        self.announce(core, core.generations());
    }

    fn announce(&mut self, core: &Core, targets: &[Target]) {
        if self.phase != Phase::Declared {
            return;
        }
        self.placement.deny_unguarded(core, self.function);
        // A transaction shows nothing before its commit, which has a fence.
        if !matches!(self.placement, Placement::Inside { .. }) {
            self.running.extend(targets.iter().map(|target| core.source(target).begin_write()));
        }
    }

    /// Returns the put's place. One that is given no value evicts.
    pub(crate) fn put(&mut self, core: Arc<Core>) -> usize {
        let (key, tags, late, claim, value) = Default::default();
        self.puts.push(Putting { core, key, tags, late, claim, value, is_row: false });
        self.puts.len() - 1
    }

    /// One more row for a put whose keys come from the result.
    pub(crate) fn put_like(&mut self, first: usize) -> usize {
        let Putting { core, tags, late, .. } = &self.puts[first];
        let (core, tags, late) = (core.clone(), tags.clone(), *late);
        let (key, claim, value) = Default::default();
        self.puts.push(Putting { core, key, tags, late, claim, value, is_row: true });
        self.puts.len() - 1
    }

    pub(crate) fn set_key(&mut self, put: usize, key: Key) {
        self.touch(&self.puts[put].core.clone(), &key.target);
        self.puts[put].key = Some(key);
    }

    pub(crate) fn set_value(&mut self, put: usize, value: Value) {
        self.puts[put].value = value;
    }

    pub(crate) fn tag(&mut self, put: usize, tags: Vec<Target>) {
        self.puts[put].tags.extend(tags);
    }

    /// From now on, dropping the call leaves its targets in doubt.
    pub(crate) fn begin(&mut self) {
        self.phase = Phase::Running;
    }

    pub(crate) fn acts_before(&self) -> bool {
        !self.puts.is_empty() || self.evictions.iter().any(|(_, when)| when.is_early())
    }

    /// Evicts early, and claims the keys that are known.
    pub(crate) async fn before(&mut self) {
        let mut round = Round::default();
        let early = self.evictions(|when| when.is_early() && self.acts_now(when));
        Plan::new(self.holder, &early).deliver(&mut round, false);
        // In a transaction, the fence claims them.
        for Write { core, target, .. } in early.iter().filter(|_| self.placement.is_outside()) {
            let has_put = self.puts.iter().any(|put| Arc::ptr_eq(&put.core, core));
            if target.kind != Kind::Key && has_put {
                self.token_claims.hold(core, target, self.holder);
                round.push(core.store(), target, Op::Claim { lease: self.holder, since: None });
            }
        }
        self.claim(round, |_| true).await;
        for put in self.puts.iter_mut().filter(|put| put.key.is_none()) {
            put.late = Some(Tick::now());
        }
    }

    /// For the body of a put. In it, the cached values of the keys being put are out of date.
    pub(crate) fn frame(&mut self) -> Option<Arc<Frame>> {
        let making =
            |put: &Putting| (put.core.identity(), put.key.as_ref().map(|key| key.target.id));
        let making = self.puts.iter().map(making).collect();
        let longest = self.puts.iter().map(|put| &put.core).max_by_key(|core| core.token_life())?;
        Some(
            self.frame
                .insert(Frame::new(Frame::current(), Some(longest.clone()), making, true))
                .clone(),
        )
    }

    pub(crate) async fn after(&mut self, succeeded: bool) {
        self.look_around_again();
        if succeeded {
            let is_late = |put: &Putting| put.late.is_some() && put.value.is_some();
            if self.puts.iter().any(is_late) {
                self.claim(Round::default(), is_late).await;
            }
            self.add_late_dependencies().await;
        }
        self.end(if succeeded { Phase::Succeeded } else { Phase::Failed }).await;
    }

    /// The body may have taken up a transaction from another task, or committed one of its own.
    fn look_around_again(&mut self) {
        let is_inside = matches!(self.placement, Placement::Inside { .. });
        if !is_inside || inner_commits(&self.placement) != self.inner_commits {
            self.placement.widen();
        }
    }

    async fn add_late_dependencies(&mut self) {
        let wanted = self.puts.iter().any(|put| put.claim.is_some() && put.value.is_some());
        let Some(frame) = self.frame.take().filter(|_| wanted) else { return };
        let own = |source: &Source| self.puts.iter().any(|put| put.is_own(source));
        let declared = self.puts.iter().map(|put| put.tags.len()).max().unwrap_or(0);
        let late = frame.finish(declared, own).await.filter(|_| frame.cap() == Tick::NEVER);
        for put in &mut self.puts {
            put.add(late.as_deref());
        }
    }

    /// Applies the writes, or leaves them to the transaction. With `Running`, the body was
    /// cancelled or panicked, so it may have written or its write may still land.
    fn end(&mut self, reached: Phase) -> Pending {
        let (in_doubt, may_have_written) = (reached == Phase::Running, reached != Phase::Failed);
        let publishes = !in_doubt && self.may_publish();
        let mut writes = self.evictions(When::is_early);
        if may_have_written {
            writes.extend(self.puts.iter_mut().filter_map(|put| put.write(publishes)));
            writes.extend(self.evictions(|when| !when.is_early()));
        }
        let mut round = Round::default();
        if let Placement::Inside { scope, .. } = &self.placement {
            let now =
                self.evictions(|when| self.acts_now(when) && (may_have_written || when.is_early()));
            Plan::new(self.holder, &now).deliver(&mut round, in_doubt);
            scope.record(writes, &mut round);
        } else {
            self.placement.scopes().iter().for_each(|scope| scope.repeat_at_end(&writes));
            Unentered::tell(&writes);
            let unguarded = matches!(self.placement, Placement::Unsure { unguarded: true, .. });
            let plan = Plan::new(self.holder, &writes);
            self.token_claims.hand_over(&plan);
            plan.deliver(&mut round, in_doubt || unguarded);
        }
        let pending = round.send();
        self.phase = reached;
        self.puts.clear();
        pending
    }

    fn may_publish(&self) -> bool {
        matches!(self.placement, Placement::Outside | Placement::Inside { exact: true, .. })
    }

    fn evictions(&self, wanted: impl Fn(When) -> bool) -> Vec<Write> {
        self.evictions.iter().filter(|(_, when)| wanted(*when)).map(|it| it.0.clone()).collect()
    }

    fn acts_now(&self, when: When) -> bool {
        !matches!(self.placement, Placement::Inside { .. }) || !when.waits_for_commit()
    }

    async fn claim(&mut self, mut round: Round, wanted: impl Fn(&Putting) -> bool) {
        let ask = |put: &Putting| {
            let storable = |key: &&Key| key.usable && put.core.config().holds_values();
            let key =
                put.key.as_ref().filter(storable).filter(|_| wanted(put) && self.may_publish())?;
            // A transaction still holds its row locks.
            let since = put.late.filter(|_| self.placement.is_outside());
            Some(Asked::new(&mut round, &put.core, &key.target, &put.tags, since))
        };
        let claims: Vec<_> = self.puts.iter().map(ask).collect();
        let replies = round.send().await;
        for (put, claim) in self.puts.iter_mut().zip(claims) {
            put.claim = claim.map_or(put.claim.take(), |claim| claim.granted(&replies));
        }
    }
}

fn inner_commits(placement: &Placement) -> u64 {
    placement.scopes().iter().map(|scope| scope.inner_commits()).sum()
}

impl Putting {
    fn is_own(&self, source: &Source) -> bool {
        let own =
            self.key.iter().flat_map(|key| [&key.target, self.core.generation_of(&key.target)]);
        own.skip(usize::from(self.is_row))
            .map(|target| self.core.slot(target))
            .any(|slot| slot == source.slot())
    }

    /// Without `late`, something that went into the value must not be stored.
    fn add(&mut self, late: Option<&[Dependencies]>) {
        match (&mut self.claim, late) {
            (Some(claim), Some(late)) => {
                claim.dependencies = claim.dependencies.and(&self.core, late)
            }
            _ => self.value = None,
        }
    }

    /// An eviction, unless the value is `wanted` and can be stored.
    fn write(&mut self, wanted: bool) -> Option<Write> {
        let key = self.key.as_ref()?;
        let put = self.claim.take_if(|_| wanted && self.value.is_some()).and_then(|claim| {
            if claim.needs_dependencies && claim.dependencies.sources().len() == 1 {
                return None;
            }
            let prepared = Prepared::new(&self.core, key, &self.value, 0)?;
            Some(Arc::new(Put { key: key.clone(), claim, prepared }))
        });
        Some(Write { put, ..Write::of_key(&self.core, key) })
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.phase == Phase::Running {
            self.look_around_again();
            drop(self.end(Phase::Running));
        }
    }
}
