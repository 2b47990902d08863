//! One application process: its workers, and the orders it takes on standard input.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aftercommit::{BusState, CacheManager};
use anyhow::{bail, ensure};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::clocks;
use super::database::Session;
use super::history::{AUDITING, Event, Recorder, now};
use super::judge::HANG;
use super::subject::{LEASE, Subject, TIMEOUT};
use super::worker::{Shared, Worker};
use crate::Endpoint;

const READERS: u64 = 4;
const WRITERS: u64 = 2;

#[derive(Serialize, Deserialize)]
pub(super) struct Settings {
    pub redis: Endpoint,
    pub database: String,
    pub history: PathBuf,
    /// Differs for every process of a run, and is never zero.
    pub serial: u32,
    pub seed: u64,
    pub evict_after_commit: bool,
    pub audit: bool,
    pub clock_rate: f64,
    /// It takes the place of a writer that was killed.
    pub is_successor: bool,
}

/// The body of an instance's process. `settings` comes from the process that runs the check.
pub async fn serve(settings: &str) -> anyhow::Result<()> {
    let settings: Settings = serde_json::from_str(settings)?;
    let builder = settings.redis.builder().namespace("checker").timeout(TIMEOUT).lease(LEASE);
    AUDITING.store(settings.audit, Relaxed);
    let manager = builder.audit(settings.audit.into()).connect_lazily().build().await?.install()?;
    let subject = match &settings.redis {
        Endpoint::Single(url) if settings.evict_after_commit => {
            let config = redis::AsyncConnectionConfig::new().set_response_timeout(Some(HANG));
            let client = redis::Client::open(&**url)?;
            let redis = client.get_multiplexed_async_connection_with_config(&config).await?;
            Subject::EvictAfterCommit(redis)
        }
        _ => Subject::Aftercommit,
    };
    let shared = Arc::new(Shared {
        subject,
        recorder: Recorder::create(&settings.history)?,
        next_write: (i64::from(settings.serial) << 32).into(),
        operations: 0.into(),
        stopping: false.into(),
        doomed: false.into(),
    });
    record_panics(shared.clone());
    let rate = clocks::own_rate();
    ensure!(
        (rate - settings.clock_rate).abs() < 0.02,
        "the clock runs at {rate:.2}; build with the feature `slow-clocks`"
    );
    shared.recorder.record(&Event::ClockRate(settings.clock_rate));
    while manager.stats().bus != BusState::Connected {
        sleep(Duration::from_millis(10)).await;
    }
    tokio::spawn(record_outages(manager.clone(), shared.clone()));
    // A killed writer can really lose an eviction, and its successor never heard of that writer.
    if settings.audit && !settings.is_successor {
        tokio::spawn(record_findings(manager.clone(), shared.clone()));
    }

    let worker = async |number: u64| -> sqlx::Result<Worker> {
        let seed = settings.seed ^ (u64::from(settings.serial) << 40) ^ (number << 32);
        let session = Session::connect(&settings.database).await?;
        Ok(Worker { shared: shared.clone(), session, random: StdRng::seed_from_u64(seed) })
    };
    let mut workers = JoinSet::new();
    for number in 0..READERS {
        workers.spawn(worker(number).await?.keep_reading());
    }
    for number in READERS..READERS + WRITERS {
        workers.spawn(worker(number).await?.keep_writing());
    }
    workers.spawn(worker(READERS + WRITERS).await?.keep_watching());
    println!("ready");

    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    while let Some(order) = orders.next_line().await? {
        match &*order {
            "count" => println!("{}", shared.operations.load(Relaxed)),
            "healthy?" => {
                let stats = manager.stats();
                let (errors, last) = (stats.store_errors, stats.last_store_error);
                println!("{:?} after {errors} errors, the last {last:?}", stats.bus);
            }
            "die" => shared.doomed.store(true, Relaxed),
            "stop" => {
                stop(&mut workers, &shared).await;
                if settings.audit && manager.stats().caches.iter().all(|it| it.audited == 0) {
                    shared.recorder.record(&Event::Failure("nothing was audited".into()));
                }
                println!("stopped");
            }
            "sweep" => println!("{}", worker(READERS + WRITERS).await?.sweep().await?),
            "close" => shared.recorder.close("closed"),
            _ => bail!("unknown order {order:?}"),
        }
    }
    Ok(())
}

async fn stop(workers: &mut JoinSet<anyhow::Result<()>>, shared: &Shared) {
    shared.stopping.store(true, Relaxed);
    let fail = |why: String| shared.recorder.record(&Event::Failure(why));
    loop {
        match timeout(HANG, workers.join_next()).await {
            Ok(None) => return,
            Ok(Some(Ok(Err(error)))) => fail(format!("a call failed: {error:#}")),
            // A panic is on record already.
            Ok(Some(_)) => {}
            Err(_) => return fail(format!("{} calls never returned", workers.len())),
        }
    }
}

fn record_panics(shared: Arc<Shared>) {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        shared.recorder.record(&Event::Failure(panic.to_string()));
    }));
}

async fn record_findings(manager: CacheManager, shared: Arc<Shared>) {
    loop {
        if let Some(cache) = manager.stats().caches.iter().find(|cache| cache.stale > 0) {
            let finding = format!("the audit has a finding in {}", cache.name);
            return shared.recorder.record(&Event::Failure(finding));
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// Notes when the manager says that it is cut off. The judge uses this only to narrow the time
/// that an injected fault excuses, so a manager gains nothing by claiming an outage.
async fn record_outages(manager: CacheManager, shared: Arc<Shared>) {
    let (mut errors, mut last_good, mut lost) = (manager.stats().store_errors, now(), false);
    loop {
        let (sampled, stats) = (now(), manager.stats());
        let good = stats.bus == BusState::Connected && stats.store_errors == errors;
        errors = stats.store_errors;
        if !lost && !good {
            let why = stats.last_store_error.unwrap_or_default();
            shared.recorder.record(&Event::LostRedis(last_good, why));
            lost = true;
        } else if lost && good && stats.undelivered_writes == 0 {
            shared.recorder.record(&Event::FoundRedis(now()));
            lost = false;
        }
        if !lost {
            last_good = sampled;
        }
        sleep(Duration::from_millis(10)).await;
    }
}
