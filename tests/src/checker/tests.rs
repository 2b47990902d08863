//! The judge must convict, and excuse, exactly where it should.

use std::time::Duration;

use super::history::{Event, Injected, Read, Row, Step, Style, Table, Time};
use super::judge::Judge;
use super::stalls::Stalls;
use super::{Fault, Guarantee, Limit};

fn ms(ms: u64) -> Time {
    Duration::from_millis(ms)
}

/// Instance 0 raises a row from version 0 to 1, at about 10 s. Someone reads it.
struct Case {
    table: Table,
    style: Style,
    end: Option<Step>,
    committed: bool,
    fenced: bool,
    writer_ends: u64,
    outage: Option<(u64, u64)>,
    /// The fault, its instance, and when it began and was mended.
    fault: Option<(Fault, usize, u64, u64)>,
    stalls: &'static [(u64, u64)],
    reader: usize,
    version: i32,
    produced: u64,
}

const PLAIN: Case = Case {
    table: Table::Asking,
    style: Style::Commit,
    end: Some(Step::Finished),
    committed: true,
    fenced: false,
    writer_ends: 1_000_000,
    outage: None,
    fault: None,
    stalls: &[],
    reader: 1,
    version: 0,
    produced: 0,
};

const DIED: Case = Case { end: None, writer_ends: 10_005, ..PLAIN };

#[derive(Debug, PartialEq)]
enum Verdict {
    Fine,
    Excused(Limit),
    Broke(Guarantee),
}
use Verdict::*;

impl Case {
    fn read_at(&self, at: u64) -> Verdict {
        let (table, version) = (self.table, self.version);
        let written = Row { table, key: 0, version: 1, statement: 4, produced: ms(self.produced) };
        let row = Row { version, statement: 4 * i64::from(version), ..written };
        let (began, ended) = (ms(at), ms(at + 1));
        let read = Read {
            table,
            key: 0,
            began,
            ended,
            row,
            loaded: false,
            inside: None,
            own_version: None,
        };

        let stalls = self.stalls.iter().map(|&(began, ended)| (ms(began), ms(ended)));
        let mut judge = Judge::new(Stalls::of(stalls));
        judge.begin_life(0, ms(self.writer_ends));
        let steps = [
            (Some(Step::Began(self.style)), 9_990),
            (self.fenced.then_some(Step::Fenced), 9_992),
            (Some(Step::Committing), 9_995),
            (Some(Step::Landed), 9_999),
            (self.end, 10_000),
        ];
        for (step, at) in steps {
            step.into_iter().for_each(|step| judge.hear(Event::Write(1, step, ms(at))));
        }
        if let Some((lost, found)) = self.outage {
            judge.hear(Event::LostRedis(ms(lost), String::new()));
            judge.hear(Event::FoundRedis(ms(found)));
        }
        if self.reader != 0 {
            judge.begin_life(self.reader, ms(1_000_000));
        }
        judge.hear(Event::Read(read));

        let fault = self.fault.map(|(fault, instance, began, mended)| Injected {
            fault,
            instance,
            port: 0,
            began: ms(began),
            mending: ms(mended),
            mended: ms(mended),
        });
        let report =
            judge.verdict(Vec::from_iter(self.committed.then_some(written)), fault.as_slice());
        let broke = report.violations.into_keys().map(Broke);
        broke.chain(report.excused.into_keys().map(Excused)).next().unwrap_or(Fine)
    }
}

#[test]
fn a_value_is_seen_neither_before_its_commit_nor_after_a_rollback() {
    let new = Case { version: 1, ..PLAIN };
    assert_eq!(new.read_at(9_996), Fine);
    assert_eq!(new.read_at(9_991), Broke(Guarantee::G1));
    assert_eq!(Case { committed: false, ..new }.read_at(11_000), Broke(Guarantee::G1));
}

#[test]
fn a_read_is_stale_once_the_write_has_finished_and_max_staleness_has_passed() {
    assert_eq!(PLAIN.read_at(10_000), Fine);
    assert_eq!(PLAIN.read_at(10_001), Broke(Guarantee::G4));
    assert_eq!(Case { produced: 10_010, ..PLAIN }.read_at(10_020), Broke(Guarantee::G2));
    let relaxed = Case { table: Table::Relaxed, ..PLAIN };
    assert_eq!(relaxed.read_at(10_300), Fine);
    assert_eq!(relaxed.read_at(10_301), Broke(Guarantee::G4));
}

#[test]
fn a_strict_read_is_given_no_time_once_a_write_has_waited() {
    let strict = Case { table: Table::Strict, ..PLAIN };
    assert_eq!(strict.read_at(10_001), Broke(Guarantee::G4));
    assert_eq!(Case { style: Style::Mark, ..strict }.read_at(10_001), Fine);
    let frozen_reader = Some((Fault::FreezeInstance, 1, 9_000, 11_000));
    assert_eq!(Case { fault: frozen_reader, ..strict }.read_at(11_001), Broke(Guarantee::G4));
}

#[test]
fn a_frozen_writer_is_excused_only_for_a_write_that_it_did_not_wait_for() {
    let frozen = Case { fault: Some((Fault::FreezeInstance, 0, 10_001, 12_000)), ..PLAIN };
    assert_eq!(frozen.read_at(11_500), Broke(Guarantee::G4));
    assert_eq!(Case { style: Style::Mark, ..frozen }.read_at(11_500), Excused(Limit::CouldNotWait));
    assert_eq!(Case { style: Style::Mark, ..frozen }.read_at(13_000), Broke(Guarantee::G4));
}

#[test]
fn nothing_excuses_the_instance_that_wrote() {
    for fault in [Fault::CutLink, Fault::CrashFailover] {
        let (fault, outage) = (Some((fault, 0, 9_000, 11_000)), Some((9_000, 11_000)));
        let own = Case { table: Table::Relaxed, reader: 0, fault, outage, ..PLAIN };
        assert_eq!(own.read_at(10_001), Broke(Guarantee::G3));
    }
}

#[test]
fn a_call_that_was_still_running_at_its_death_does_not_bind_its_own_process() {
    let running = Case { style: Style::Autocommit, reader: 0, ..DIED };
    assert_eq!(running.read_at(10_002), Fine);
    for end in [Step::Finished, Step::Cancelled] {
        assert_eq!(Case { end: Some(end), ..running }.read_at(10_002), Broke(Guarantee::G3));
    }
}

#[test]
fn a_cut_link_excuses_only_its_own_writer_and_only_until_it_is_back() {
    let fault = Some((Fault::CutLink, 0, 9_000, 11_000));
    let cut = Case { fault, outage: Some((9_000, 11_500)), ..PLAIN };
    assert_eq!(cut.read_at(11_500), Excused(Limit::WriterCutOff));
    assert_eq!(cut.read_at(11_501), Broke(Guarantee::G6));

    let slow_to_return = Case { outage: Some((9_000, 20_000)), ..cut };
    assert_eq!(slow_to_return.read_at(13_001), Broke(Guarantee::G6));
    let others_link = Case { fault: Some((Fault::CutLink, 1, 9_000, 11_000)), ..cut };
    assert_eq!(others_link.read_at(10_500), Broke(Guarantee::G6));
    assert_eq!(Case { fault: None, ..cut }.read_at(10_500), Broke(Guarantee::G4));
    assert_eq!(Case { fenced: true, ..cut }.read_at(10_500), Broke(Guarantee::G6));
}

#[test]
fn an_outage_for_everyone_excuses_nothing_while_it_lasts() {
    let outage = Some((9_000, 11_500));
    let frozen = Case { fault: Some((Fault::FreezeRedis, 0, 9_000, 11_000)), outage, ..PLAIN };
    assert_eq!(frozen.read_at(10_500), Broke(Guarantee::G6));
    assert_eq!(frozen.read_at(11_200), Excused(Limit::WriterCutOff));
    let restarted = Case { fault: Some((Fault::RestartRedis, 0, 9_000, 11_000)), ..frozen };
    assert_eq!(restarted.read_at(11_200), Broke(Guarantee::G6));
}

#[test]
fn a_death_is_excused_only_without_a_fence() {
    assert_eq!(DIED.read_at(10_001), Broke(Guarantee::G5));
    let unfenced = Case { style: Style::Mark, ..DIED };
    assert_eq!(unfenced.read_at(20_000), Excused(Limit::DiedWithoutFence));
    assert_eq!(unfenced.read_at(80_000), Broke(Guarantee::G5));
}

#[test]
fn mark_committed_is_given_a_moment() {
    let marked = Case { style: Style::Mark, ..PLAIN };
    assert_eq!(marked.read_at(10_100), Excused(Limit::CouldNotWait));
    assert_eq!(marked.read_at(11_000), Broke(Guarantee::G4));

    let fault = Some((Fault::StallLink, 0, 10_010, 12_000));
    let stalled = Case { fault, outage: Some((10_815, 12_300)), ..marked };
    assert_eq!(stalled.read_at(11_000), Excused(Limit::WriterCutOff));
    let in_time = Case { outage: Some((11_700, 12_300)), ..stalled };
    assert_eq!(in_time.read_at(11_800), Broke(Guarantee::G6));
}

#[test]
fn a_failover_excuses_until_instances_have_had_time_to_learn_of_it() {
    let fault = Some((Fault::PlannedFailover, 0, 9_000, 11_000));
    assert_eq!(Case { fault, ..PLAIN }.read_at(13_000), Excused(Limit::Failover));
    assert_eq!(Case { fault, ..PLAIN }.read_at(13_001), Broke(Guarantee::G6));
    assert_eq!(Case { fault, ..DIED }.read_at(13_001), Excused(Limit::FenceLostInFailover));
    let later = Some((Fault::PlannedFailover, 0, 10_500, 11_000));
    assert_eq!(Case { fault: later, ..PLAIN }.read_at(10_700), Broke(Guarantee::G6));
}

#[test]
fn a_stall_excuses_only_a_writer_that_it_cut_off_and_only_until_it_is_back() {
    let stalled = Case { stalls: &[(9_000, 11_000)], outage: Some((9_000, 11_500)), ..PLAIN };
    assert_eq!(stalled.read_at(11_500), Excused(Limit::WriterCutOff));
    assert_eq!(stalled.read_at(11_501), Broke(Guarantee::G4));
    assert_eq!(Case { outage: None, ..stalled }.read_at(10_500), Broke(Guarantee::G4));
    assert_eq!(Case { fenced: true, ..stalled }.read_at(10_500), Broke(Guarantee::G4));
    assert_eq!(Case { reader: 0, ..stalled }.read_at(10_500), Broke(Guarantee::G3));
    let long_before = Case { stalls: &[(5_000, 7_000)], ..stalled };
    assert_eq!(long_before.read_at(10_500), Broke(Guarantee::G4));

    let slow_to_return = Case { outage: Some((9_000, 20_000)), ..stalled };
    assert_eq!(slow_to_return.read_at(13_001), Broke(Guarantee::G4));
    let again = Case { stalls: &[(9_000, 11_000), (12_000, 13_000)], ..slow_to_return };
    assert_eq!(again.read_at(14_000), Excused(Limit::WriterCutOff));
    assert_eq!(again.read_at(14_001), Broke(Guarantee::G4));
}
