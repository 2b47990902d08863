//! The steps of several callers in one list. Starting a script costs Redis more than a step does.

use super::pieces::MOST_WHOLE;
use super::readers::Debt;
use super::script::{MOST_STEPS, entry_size};
use crate::store::{Done, Op, Reply, Step};

pub(super) type Job = (Vec<Step>, Done);

/// Only the first few reads are looked for again, since most name one of a few generations.
const MOST_READS: usize = 16;

#[derive(Default)]
pub(super) struct Batch {
    steps: Vec<Step>,
    bytes: usize,
    /// The places of reads whose answer would still be the same.
    reads: Vec<usize>,
    callers: Callers,
}

/// Each with the places of its steps.
#[derive(Default)]
pub(super) struct Callers(Vec<(Done, Vec<usize>)>);

fn bytes(steps: &[Step]) -> usize {
    steps.iter().map(|step| entry_size(&step.op)).sum()
}

impl Batch {
    pub(super) fn is_empty(&self) -> bool {
        self.callers.0.is_empty()
    }

    pub(super) fn callers(&self) -> usize {
        self.callers.0.len()
    }

    /// An entry that goes in pieces thus holds up no other caller.
    pub(super) fn has_room_for(&self, (steps, _): &Job) -> bool {
        self.steps.len() + steps.len() <= MOST_STEPS && self.bytes + bytes(steps) <= MOST_WHOLE
    }

    pub(super) fn add(&mut self, (steps, done): Job) {
        self.bytes += bytes(&steps);
        let places = steps.into_iter().map(|step| self.place(step)).collect();
        self.callers.0.push((done, places));
    }

    fn place(&mut self, step: Step) -> usize {
        let Self { steps, reads, .. } = self;
        if matches!(step.op, Op::Check | Op::Watch { since: None, .. }) {
            let is_same =
                |at: &&usize| steps[**at].target == step.target && steps[**at].op == step.op;
            if let Some(earlier) = reads.iter().find(is_same) {
                return *earlier;
            }
            reads.extend((reads.len() < MOST_READS).then_some(steps.len()));
        } else {
            reads.retain(|at| steps[*at].target != step.target);
        }
        steps.push(step);
        steps.len() - 1
    }

    pub(super) fn into_parts(self) -> (Vec<Step>, Callers) {
        (self.steps, self.callers)
    }
}

impl Callers {
    /// Gives each its own replies and debts.
    pub(super) fn share_out(
        self,
        replies: Vec<Reply>,
        mut debts: Vec<(usize, Debt)>,
    ) -> impl Iterator<Item = (Done, Vec<Reply>, Vec<Debt>)> {
        debts.sort_by_key(|(place, _)| *place);
        let mut debts = debts.into_iter().peekable();
        self.0.into_iter().map(move |(done, places)| {
            // Only writes have debts, and no two callers share a write.
            let last = places.iter().max().copied();
            let own = std::iter::from_fn(|| debts.next_if(|(place, _)| Some(*place) <= last));
            let own = own.map(|(_, debt)| debt).collect();
            (done, places.iter().map(|place| replies[*place]).collect(), own)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::key::{Kind, Target};
    use crate::store::Holder;

    #[test]
    fn a_read_is_shared_until_its_target_is_written() {
        let step = |name, op| Step { target: Target::named(Kind::Tag, name), op };
        let (mut batch, write) = (Batch::default(), Op::Abandon(Holder::default()));
        let steps = [
            ("a", Op::Check),
            ("b", write.clone()),
            ("a", Op::Check),
            ("a", write),
            ("a", Op::Check),
        ];
        assert_eq!(steps.map(|(name, op)| batch.place(step(name, op))), [0, 1, 0, 2, 3]);
    }
}
