//! The history checker, on the library and on a cache that is known to be wrong.

use aftercommit_tests::Topology;
use aftercommit_tests::checker::{Fault, Guarantee, Plan, Report, check};
use tokio::sync::Mutex;

/// A run keeps three instances busy. Several at once would starve each other past their deadlines.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

async fn run(plan: &Plan) -> Report {
    let _turn = ONE_AT_A_TIME.lock().await;
    let report = check(env!("CARGO_BIN_EXE_checker").as_ref(), plan).await.unwrap();
    println!("{plan:?}\n{report}");
    report
}

async fn holds(plan: Plan) {
    let report = run(&plan).await;
    assert!(report.violations.is_empty(), "{report}");
    assert_eq!(report.faults.len(), plan.kinds.len());
    assert!(report.asking_hits.min(report.strict_hits).min(report.relaxed_hits) > 0, "{report}");
}

/// The short runs share the kinds of fault out between them.
fn short(topology: Topology, kinds: &[Fault]) -> Plan {
    Plan { kinds: kinds.to_vec(), faults: kinds.len(), ..Plan::new(topology, 1) }
}

#[tokio::test]
async fn the_guarantees_hold_on_a_single_server() {
    use Fault::*;
    holds(short(Topology::Single, &[KillWriter, CutLink, StallLink, RestartRedis])).await;
}

#[tokio::test]
async fn the_guarantees_hold_under_sentinel() {
    use Fault::*;
    holds(short(Topology::Sentinel, &[PlannedFailover, SilenceLink, DelayLink])).await;
}

#[tokio::test]
async fn the_guarantees_hold_in_a_cluster() {
    use Fault::*;
    holds(short(Topology::Cluster, &[CrashFailover, MigrateSlots, FreezeRedis])).await;
}

#[cfg(feature = "slow-clocks")]
#[tokio::test]
async fn the_guarantees_hold_with_clocks_of_different_speeds() {
    use Fault::*;
    let plan = short(Topology::Single, &[FreezeInstance, SilenceLink, DelayLink]);
    holds(Plan { slow_clocks: true, ..plan }).await;
}

#[tokio::test]
async fn no_fault_gives_the_audit_a_finding() {
    holds(Plan { audit: true, ..Plan::new(Topology::Single, 1) }).await;
}

#[tokio::test]
async fn plain_evict_after_commit_is_found_out() {
    let report = run(&Plan { operations: 5000, ..Plan::evict_after_commit(1) }).await;
    assert!(report.violations.contains_key(&Guarantee::G3), "{report}");
    assert!(!report.violations.contains_key(&Guarantee::G1), "{report}");
}

#[cfg(feature = "long-history")]
#[tokio::test]
async fn the_guarantees_hold_through_a_long_run() {
    let slow_clocks = cfg!(feature = "slow-clocks");
    for topology in [Topology::Single, Topology::Sentinel, Topology::Cluster] {
        holds(Plan { faults: 70, operations: 3_400_000, slow_clocks, ..Plan::new(topology, 2) })
            .await;
        holds(Plan { audit: true, ..Plan::new(topology, 2) }).await;
    }
}
