//! The one further statement of a miss, in which PostgreSQL computes the names of the rows that an
//! application's statement can read.
//!
//! Its snapshot is not the statement's. That is safe because it applies only the narrowing
//! equalities: if the rows that pass them differ between the two, a write to one of the names came
//! after the load began.

use std::fmt::Write;
use std::sync::Arc;

use super::connection::{Connection, Failure, ask_for_json};
use super::plan::{Dependence, Reading, Session, ValueSet, Values, parameter_types};
use super::report::TableReport;

/// A scan that is narrowed to more values than this is followed as a whole.
const MOST_VALUES: usize = 1000;
/// The same for values that come from another scan's rows, since each miss fetches them.
const MOST_JOINED_VALUES: usize = 200;

pub(super) struct Probe {
    sql: Arc<str>,
    reading: Reading,
}

pub(super) struct Found {
    pub(super) server: String,
    /// The connection's role, search path and settings.
    pub(super) settings: String,
    /// Whether those and the arguments' types are the ones that the plan was made for.
    pub(super) is_same_session: bool,
    pub(super) names: Vec<i64>,
}

impl Probe {
    pub(super) fn new(statement: &str, parameters: usize, reading: Reading) -> Self {
        // sqlx finds a prepared statement by its text alone, whatever the arguments' types are.
        let mut sql = format!("/* {:x} */ ", xxhash_rust::xxh3::xxh3_64(statement.as_bytes()));
        let mut hashes = Vec::new();
        for (place, set) in reading.sets.iter().enumerate() {
            let start = if place == 0 { "WITH" } else { "," };
            let (rows, limit) = (rows_of(set), MOST_VALUES + 1);
            let _ = write!(sql, "{start} set{place}(v) AS MATERIALIZED ({rows} LIMIT {limit}) ");
            hashes.push(format!(
                "pg_catalog.to_json(ARRAY(SELECT pg_catalog.hash_array_extended(ARRAY[v], {}) \
                 FROM set{place}))",
                set.seed
            ));
        }
        let _ = write!(
            sql,
            "SELECT pg_catalog.json_build_array(aftercommit.server(), \
             ARRAY[aftercommit.session(), {}::text], ARRAY[{}]::json[])::text",
            parameter_types(parameters),
            hashes.join(", ")
        );
        Self { sql: sql.into(), reading }
    }

    pub(super) fn tables(&self) -> &[TableReport] {
        &self.reading.tables
    }

    pub(super) async fn run(&self, connection: &mut dyn Connection) -> Result<Found, Failure> {
        let (server, session, hashes): (String, Session, Vec<Vec<i64>>) =
            ask_for_json(connection, self.sql.clone()).await?;
        if hashes.len() != self.reading.sets.len() {
            return Err(Failure::new("the answer has an unknown form"));
        }

        let mut names = Vec::new();
        let mut is_narrow = Vec::new();
        for (set, mut hashes) in self.reading.sets.iter().zip(hashes) {
            let mut fits = hashes.len() <= MOST_VALUES;
            hashes.sort_unstable();
            hashes.dedup();
            if let Values::Joined { set: outer, .. } = set.values {
                fits = fits && is_narrow[outer] && hashes.len() <= MOST_JOINED_VALUES;
            }
            is_narrow.push(fits);
            if fits {
                names.extend(hashes);
            }
        }
        for Dependence { table, set, whole } in &self.reading.scans {
            names.push(*table);
            if !set.is_some_and(|set| is_narrow[set]) {
                names.extend(whole);
            }
        }
        let is_same_session = session == self.reading.session;
        Ok(Found { server, settings: session.0, is_same_session, names })
    }
}

/// A query for the set's values, in the type and collation that the trigger hashes them in.
fn rows_of(ValueSet { values, cast, .. }: &ValueSet) -> String {
    match values {
        Values::Given { array } => format!("SELECT v::{cast} FROM pg_catalog.unnest({array}) u(v)"),
        Values::Joined { table, column, key, set } => format!(
            "SELECT r.{column}::{cast} FROM ONLY {table} r \
             WHERE r.{key} = ANY (ARRAY(SELECT v FROM set{set}))"
        ),
    }
}
