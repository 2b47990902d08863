//! Runs the history checker, and is the program of the instances that it and other tests start.

mod peer;

use std::process::ExitCode;

use aftercommit_tests::checker::{self, Fault, Plan};
use aftercommit_tests::{Binary, Topology};
use clap::{Args, Parser};

#[derive(Parser)]
enum Command {
    /// Runs instances against PostgreSQL and Redis under faults, and checks what they saw
    Run(Run),
    #[command(hide = true)]
    Instance { settings: String },
    #[command(hide = true)]
    Peer { redis: String },
}

#[derive(Args)]
struct Run {
    /// How Redis is arranged
    #[arg(long, value_enum, default_value = "single")]
    topology: Topology,
    /// Which server to run
    #[arg(long, value_parser = ["system", "redis8", "valkey"], default_value = "system")]
    server: String,
    /// Decides the faults and the operations
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The least number of faults [default: one of each kind]
    #[arg(long)]
    faults: Option<usize>,
    /// Inject only this kind of fault
    #[arg(long, value_enum)]
    only: Option<Fault>,
    /// The least number of operations
    #[arg(long, default_value_t = 0)]
    operations: u64,
    /// Check plain evict-after-commit instead of the library; this is expected to fail
    #[arg(long, conflicts_with = "topology")]
    evict_after_commit: bool,
    /// Audit every hit too, which must find nothing
    #[arg(long)]
    audit: bool,
    /// Run the instances' clocks at different speeds; needs the feature `slow-clocks`
    #[arg(long)]
    slow_clocks: bool,
}

impl Run {
    fn plan(&self) -> anyhow::Result<Plan> {
        let mut plan = if self.evict_after_commit {
            Plan::evict_after_commit(self.seed)
        } else {
            Plan::new(self.topology, self.seed)
        };
        plan.kinds.retain(|kind| self.only.is_none_or(|only| only == *kind));
        anyhow::ensure!(!plan.kinds.is_empty(), "this run cannot have that kind of fault");
        let binary = match &*self.server {
            "redis8" => Binary::Redis8,
            "valkey" => Binary::Valkey,
            _ => Binary::System,
        };
        let faults = self.faults.unwrap_or(plan.faults);
        let Self { operations, audit, slow_clocks, .. } = *self;
        Ok(Plan { binary, faults, operations, audit, slow_clocks, ..plan })
    }
}

#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<ExitCode> {
    match Command::parse() {
        Command::Run(run) => {
            let report = checker::check(&std::env::current_exe()?, &run.plan()?).await?;
            print!("{report}");
            if !report.violations.is_empty() {
                return Ok(ExitCode::FAILURE);
            }
        }
        Command::Instance { settings } => checker::serve(&settings).await?,
        Command::Peer { redis } => peer::serve(&redis).await?,
    }
    Ok(ExitCode::SUCCESS)
}
