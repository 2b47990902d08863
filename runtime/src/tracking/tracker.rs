//! Turns a load's statements into dependencies, and the log's names into evictions.
//!
//! Both are keys of one cache of the process, which holds no values.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::connection::{Connection, Failure, ask_for_json};
use super::plan::{self, Effect, Explanation, Reading, Refusal};
use super::probe::Probe;
use super::report::{Findings, Report};
use crate::cache::Cache;
use crate::clock::Tick;
use crate::config::Config;
use crate::database::TrackedValues;
use crate::delivery::relay;
use crate::dependency::{FollowedLog, Frame, LoggedWrite, Source};
use crate::instance::Core;
use crate::key::Target;
use crate::manager::CacheManager;
use crate::telemetry::TrackingStats;

/// Statements are remembered up to about this many bytes of their texts.
const MOST_TEXT: u64 = 16 << 20;
/// A statement counts for at least this many.
const LEAST_WEIGHT: usize = 1024;

pub(super) struct Tracker {
    names: Arc<Core>,
    log: Arc<FollowedLog>,
    known: ArcSwap<Known>,
    findings: Findings,
    /// Those of the connection that the last load used. Values made under any others have ended.
    settings: Mutex<Option<String>>,
    /// A statement of this instance may have changed the schema.
    doubts_schema: AtomicBool,
    /// With the last moment that the log confirmed.
    stats: Mutex<(TrackingStats, Tick)>,
}

/// What holds for one schema on one run of one server.
struct Known {
    server: String,
    statements: moka::sync::Cache<Arc<str>, Arc<Statement>>,
}

impl Known {
    fn new(server: &str) -> Arc<Self> {
        let weigh =
            |sql: &Arc<str>, _: &_| sql.len().max(LEAST_WEIGHT).try_into().unwrap_or(u32::MAX);
        let statements =
            moka::sync::Cache::builder().max_capacity(MOST_TEXT).weigher(weigh).build();
        Arc::new(Self { server: server.into(), statements })
    }
}

struct Statement {
    effect: Effect,
    probe: Result<Probe, Refusal>,
    /// The caches that it is in the report for.
    reported: Mutex<Vec<&'static str>>,
}

/// A statement that may write, until its evictions are delivered.
pub(super) struct Write {
    tracker: Arc<Tracker>,
    logged: LoggedWrite,
    effect: Effect,
}

impl Write {
    /// Call it once the database has answered, with an error or without.
    pub(super) async fn deliver(self) {
        if self.effect == Effect::MayChangeSchema {
            self.tracker.doubts_schema.store(true, SeqCst);
        }
        self.logged.deliver().await;
    }
}

impl Tracker {
    pub(super) fn new(manager: &CacheManager) -> Arc<Self> {
        let config = Config { ttl: Duration::ZERO, ..Config::DEFAULT };
        let names = Cache::<i64, ()>::local("tracking").build(manager, config).core;
        Arc::new(Self {
            log: names.space().follow_log(),
            names,
            known: ArcSwap::new(Known::new("")),
            findings: Findings::default(),
            settings: Mutex::default(),
            doubts_schema: AtomicBool::new(false),
            stats: Mutex::new((TrackingStats::default(), Tick::now())),
        })
    }

    /// What every tracked value depends on.
    fn everything(&self) -> Source {
        self.names.space().source(&self.names.generations()[0])
    }

    /// Runs before an application's statement, on its `connection`. In a load, it records what the
    /// statement depends on. That comes first because a caller may stop at the first row.
    pub(super) async fn before_statement(
        self: &Arc<Self>,
        sql: &str,
        parameters: usize,
        connection: &mut dyn Connection,
    ) -> Option<Write> {
        let frame = Frame::current();
        let known = self.known.load_full();
        let statement = known.statement(sql, parameters, connection).await;
        if let Some(frame) = &frame {
            let body = frame.note_tracked_pool();
            body.depend(&[self.everything()], body.began());
            // In `untracked`, the user says what the statement depends on.
            if Arc::ptr_eq(body, frame) {
                self.record(frame, &known, sql, &statement, connection).await;
            }
        }
        let effect = statement.effect;
        (effect != Effect::Reads).then(|| Write {
            tracker: self.clone(),
            logged: LoggedWrite::new(&self.log),
            effect,
        })
    }

    async fn record(
        &self,
        frame: &Arc<Frame>,
        known: &Known,
        sql: &str,
        statement: &Statement,
        connection: &mut dyn Connection,
    ) {
        let probe = match &statement.probe {
            Ok(probe) => probe,
            Err(refusal) => return self.refuse(frame, sql, refusal),
        };
        let refusal = match probe.run(connection).await {
            Err(failure) => Refusal::Unprobed(failure.summary()),
            Ok(found) if found.server != known.server => Refusal::OtherServer,
            Ok(found) if self.take_up_settings(&found.settings) => {
                known.statements.invalidate(sql);
                self.end_all_values("the pool's connections have other settings").await;
                Refusal::OtherSession
            }
            Ok(found) if !found.is_same_session => {
                known.statements.invalidate(sql);
                Refusal::OtherSession
            }
            Ok(found) => {
                let source = |name| self.names.space().source(&Target::unnamed(name));
                frame.depend(&found.names.iter().map(source).collect::<Vec<_>>(), frame.began());
                let mut reported = statement.reported.lock();
                if let Some(cache) = frame.cache()
                    && !reported.contains(&cache)
                {
                    reported.push(cache);
                    self.findings.note_stored(cache, sql, probe.tables());
                }
                return;
            }
        };
        statement.reported.lock().clear();
        self.refuse(frame, sql, &refusal);
    }

    /// Returns whether there were others before.
    fn take_up_settings(&self, settings: &str) -> bool {
        self.settings.lock().replace(settings.into()).is_some_and(|last| last != settings)
    }

    fn refuse(&self, frame: &Arc<Frame>, sql: &str, refusal: &Refusal) {
        frame.spoil();
        if let Some(cache) = frame.cache() {
            self.findings.note_refused(cache, sql, refusal);
        }
    }

    /// Keeps the running load, if there is one, from being stored: it is about to run statements
    /// that are not seen, by means of `call`.
    pub(super) fn note_unseen(&self, call: &str) {
        if let Some(frame) = Frame::current() {
            self.refuse(frame.note_tracked_pool(), call, &Refusal::Unseen);
        }
    }

    pub(super) fn before_transaction(&self) -> TrackedValues {
        self.note_unseen("begin()");
        TrackedValues(self.everything())
    }

    pub(super) fn report(&self) -> Report {
        self.findings.report()
    }

    pub(super) fn stats(&self) -> TrackingStats {
        let (stats, confirmed) = &*self.stats.lock();
        TrackingStats { lag: confirmed.elapsed(), ..stats.clone() }
    }
}

/// What the follower calls.
impl Tracker {
    pub(super) fn log(&self) -> &FollowedLog {
        &self.log
    }

    pub(super) fn take_schema_doubt(&self) -> bool {
        self.doubts_schema.swap(false, SeqCst)
    }

    pub(super) async fn evict(&self, mut names: Vec<i64>) {
        names.sort_unstable();
        names.dedup();
        self.stats.lock().0.evictions += names.len() as u64;
        self.deliver(names.iter().map(Target::unnamed).collect()).await;
    }

    /// Forgets every plan, and takes statements from `server` alone.
    pub(super) fn begin_on(&self, server: &str) {
        self.known.store(Known::new(server));
    }

    pub(super) async fn reset(&self, server: &str, reason: &str) {
        // The plans go first. A load that still gets an old one has then begun before the clear.
        self.begin_on(server);
        *self.settings.lock() = None;
        self.end_all_values(reason).await;
    }

    async fn end_all_values(&self, reason: &str) {
        tracing::info!(reason, "ending all tracked values");
        self.stats.lock().0.resets += 1;
        self.deliver(self.names.generations().to_vec()).await;
    }

    async fn deliver(&self, targets: Vec<Target>) {
        let evictions = targets.into_iter().map(|target| (self.names.clone(), target)).collect();
        // A store in the process always answers.
        relay(evictions, Tick::default()).await;
    }

    pub(super) fn note_answer(&self, asked: Tick, is_complete: bool) {
        if is_complete {
            self.stats.lock().1 = asked;
        }
        self.log.note_answer(asked, is_complete);
    }

    pub(super) fn note_log_size(&self, bytes: u64) {
        self.stats.lock().0.log_bytes = bytes;
    }

    pub(super) fn note_failure(&self, failure: &Failure) {
        self.stats.lock().0.last_error = Some(failure.to_string());
        self.log.note_failure();
    }
}

impl Known {
    /// What is known of `sql`, after explaining it if it is new.
    async fn statement(
        &self,
        sql: &str,
        parameters: usize,
        connection: &mut dyn Connection,
    ) -> Arc<Statement> {
        if let Some(statement) = self.statements.get(sql) {
            return statement;
        }
        let (effect, reading, is_lasting) = self.explain(sql, parameters, connection).await;
        let probe = reading.map(|reading| Probe::new(sql, parameters, reading));
        let statement = Arc::new(Statement { effect, probe, reported: Mutex::default() });
        if is_lasting {
            self.statements.insert(sql.into(), statement.clone());
        }
        statement
    }

    /// Also returns whether the outcome holds until the schema changes.
    async fn explain(
        &self,
        sql: &str,
        parameters: usize,
        connection: &mut dyn Connection,
    ) -> (Effect, Result<Reading, Refusal>, bool) {
        let query = match plan::Query::new(sql) {
            Ok(query) => query,
            Err((effect, refusal)) => return (effect, Err(refusal), true),
        };
        match ask_for_json::<Explanation>(connection, query.explain_sql(parameters).into()).await {
            Ok(explanation) if explanation.server != self.server => {
                (Effect::MayWrite, Err(Refusal::OtherServer), false)
            }
            Ok(explanation) => {
                let (effect, reading) = query.analyse(explanation);
                (effect, reading, true)
            }
            Err(failure) => {
                let refusal = Refusal::Unexplained(failure.summary());
                (Effect::MayWrite, Err(refusal), failure.is_lasting())
            }
        }
    }
}
