//! The task that reads the triggers' log and delivers its names.
//!
//! Each question is one simple query and one transaction, so a pooler can put it on any server
//! connection.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use tokio::sync::oneshot;

use super::connection::{Connect, Connection, Failure, ask_for_json};
use super::tracker::Tracker;
use crate::background::{Task, sleep, within};
use crate::clock::Tick;

/// The version of the schema that this code reads.
const VERSION: u32 = 1;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const SCHEMA_INTERVAL: Duration = Duration::from_secs(1);
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A server tells its connections of new settings one by one, so a load that began after the
/// follower saw them may still have had the old ones. All values end once more after this long.
const RELOAD_TIME: Duration = Duration::from_secs(1);
/// A connection that has not answered for this long is replaced.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A serializable reader of the log could make the application's writes fail.
const READ_COMMITTED: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED";

const READINESS: &str = "SELECT CASE \
    WHEN pg_is_in_recovery() THEN 'replica' \
    WHEN to_regnamespace('aftercommit') IS NULL THEN 'missing' \
    WHEN NOT has_schema_privilege('aftercommit', 'USAGE') THEN 'forbidden' \
    WHEN to_regprocedure('aftercommit.version()') IS NULL THEN 'missing' \
    ELSE 'ready' END";

/// What `aftercommit.changes` returns.
#[derive(Deserialize)]
struct Changes {
    /// `None` after a restart, until an instance begins a new one.
    history: Option<String>,
    server: String,
    /// They change when the server reloads its configuration.
    settings: String,
    snapshot: String,
    /// Entries that this instance has not read were pruned, or time has gone back.
    has_gap: bool,
    /// Changes whenever a trigger leaves a write out, because no instance was running.
    skip: i64,
    /// Such a write has yet to commit.
    is_skipping: bool,
    schema: Option<String>,
    names: Vec<i64>,
}

struct Follower {
    tracker: Arc<Tracker>,
    connect: Connect,
    history: Option<String>,
    settings: String,
    /// When a change of `settings` will have reached every connection.
    reload_ends: Option<Tick>,
    /// What this shows has been delivered.
    snapshot: Option<String>,
    skip: Option<i64>,
    schema: Option<String>,
    /// The snapshot in which the schema was last hashed.
    schema_seen: Option<String>,
    next_schema_check: Tick,
    next_maintenance: Tick,
}

/// Returns once the log has been read for the first time.
pub(super) async fn start(tracker: Arc<Tracker>, connect: Connect) -> Result<Task, Failure> {
    let mut follower = Follower {
        tracker,
        connect,
        history: None,
        settings: String::new(),
        reload_ends: None,
        snapshot: None,
        skip: None,
        schema: None,
        schema_seen: None,
        next_schema_check: Tick::default(),
        next_maintenance: Tick::default(),
    };
    let (started, outcome) = oneshot::channel();
    // The connection is opened in the task, since it ends with the runtime that made it.
    let task = Task::spawn(async move {
        match follower.step(None).await {
            Ok(connection) => {
                let _ = started.send(Ok(()));
                follower.run(connection).await;
            }
            Err(failure) => drop(started.send(Err(failure))),
        }
    });
    outcome.await.unwrap_or_else(|_| Err(Failure::new("the log's reader has stopped")))?;
    Ok(task)
}

impl Follower {
    async fn run(mut self, connection: Box<dyn Connection>) {
        let mut connection = Some(connection);
        loop {
            let was_connected = connection.is_some();
            if was_connected {
                within(POLL_INTERVAL, self.tracker.log().wanted()).await;
            } else {
                sleep(RETRY_INTERVAL).await;
            }
            match self.step(connection.take()).await {
                Ok(working) => {
                    if !was_connected {
                        tracing::info!("the log of writes can be read again");
                    }
                    connection = Some(working);
                }
                Err(failure) => {
                    if was_connected {
                        tracing::warn!(
                            cause = %failure,
                            "the log of writes cannot be read, so tracked values are not served"
                        );
                    }
                    self.next_schema_check = Tick::default();
                    self.tracker.note_failure(&failure);
                }
            }
        }
    }

    /// Reads the log once, on a new connection if there is none.
    async fn step(
        &mut self,
        connection: Option<Box<dyn Connection>>,
    ) -> Result<Box<dyn Connection>, Failure> {
        let step = async {
            let mut connection = match connection {
                Some(connection) => connection,
                None => {
                    let mut connection = (self.connect)().await?;
                    check_database(&mut *connection).await?;
                    self.next_maintenance = Tick::default();
                    connection
                }
            };
            if self.next_maintenance <= Tick::now() {
                self.maintain(&mut *connection).await?;
            }
            self.read(&mut *connection).await?;
            Ok(connection)
        };
        let timed_out = || Err(Failure::new("the database has not answered in time"));
        within(TIMEOUT, step).await.unwrap_or_else(timed_out)
    }

    async fn maintain(&mut self, connection: &mut dyn Connection) -> Result<(), Failure> {
        let sql = format!("{READ_COMMITTED}; SELECT aftercommit.maintain()::text");
        self.tracker.note_log_size(ask_for_json(connection, sql.into()).await?);
        self.next_maintenance = Tick::now() + MAINTENANCE_INTERVAL;
        Ok(())
    }

    async fn read(&mut self, connection: &mut dyn Connection) -> Result<(), Failure> {
        let asked = Tick::now();
        let checks_schema = self.tracker.take_schema_doubt() || self.next_schema_check <= asked;
        let sql = format!(
            "{READ_COMMITTED}; SELECT aftercommit.changes({}, {}, {checks_schema}, {})",
            literal(self.snapshot.as_ref()),
            literal(self.skip),
            literal(self.schema_seen.as_ref()),
        );
        let changes: Changes = ask_for_json(connection, sql.into()).await?;
        if checks_schema {
            self.next_schema_check = asked + SCHEMA_INTERVAL;
        }
        if changes.history.is_none() {
            self.next_maintenance = Tick::default();
        }

        let has_reloaded = self.reload_ends.take_if(|ends| *ends <= asked).is_some();
        if self.snapshot.is_some() && changes.settings != self.settings {
            self.reload_ends = Some(Tick::now() + RELOAD_TIME);
        }
        match self.reason_to_reset(&changes, has_reloaded) {
            Some(reason) if self.snapshot.is_some() => {
                self.tracker.reset(&changes.server, reason).await
            }
            Some(_) => self.tracker.begin_on(&changes.server),
            None => self.tracker.evict(changes.names).await,
        }
        let is_complete = changes.history.is_some() && !changes.is_skipping;
        if changes.schema.is_some() {
            self.schema = changes.schema;
            self.schema_seen = Some(changes.snapshot.clone());
        }
        if !changes.is_skipping {
            self.skip = Some(changes.skip);
        }
        self.history = changes.history;
        self.settings = changes.settings;
        self.snapshot = Some(changes.snapshot);
        self.tracker.note_answer(asked, is_complete);
        Ok(())
    }

    fn reason_to_reset(&self, changes: &Changes, has_reloaded: bool) -> Option<&'static str> {
        if changes.history != self.history {
            Some("the database has restarted or been replaced")
        } else if changes.has_gap {
            Some("this instance's place in the log is gone")
        } else if self.skip != Some(changes.skip) && !changes.is_skipping {
            Some("writes were made while no instance followed the log")
        } else if changes.schema.is_some() && changes.schema != self.schema {
            Some("the schema has changed")
        } else if changes.settings != self.settings || has_reloaded {
            Some("the server's settings have changed")
        } else {
            None
        }
    }
}

/// For a snapshot or a number from the database, which has no character that needs escaping.
fn literal(value: Option<impl std::fmt::Display>) -> String {
    value.map_or_else(|| "NULL".into(), |value| format!("'{value}'"))
}

async fn check_database(connection: &mut dyn Connection) -> Result<(), Failure> {
    const INSTALL: &str = "run `aftercommit::tracking::INSTALL_SQL` and then \
        `SELECT aftercommit.track_all()` in a migration";
    let problem = match &*connection.ask(READINESS.into()).await? {
        "replica" => "the database is a replica; connect the `TrackedPool` to the primary".into(),
        "missing" => format!("the database lacks the schema `aftercommit`; {INSTALL}"),
        "forbidden" => "this role may not use the schema `aftercommit`; run \
            `GRANT USAGE ON SCHEMA aftercommit TO` it"
            .into(),
        _ => match ask_for_json(connection, "SELECT aftercommit.version()::text".into()).await? {
            VERSION => return Ok(()),
            found => format!(
                "the schema `aftercommit` has version {found}, and this build needs {VERSION}; \
                 use the release of the library that installed it"
            ),
        },
    };
    Err(Failure::new(problem))
}
