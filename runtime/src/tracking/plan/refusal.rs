//! Why a load is not stored.

use std::fmt;

use super::reading::{Following, TableReport};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Refusal {
    /// The load reaches the database past the `TrackedPool`'s executor.
    Unseen,
    NotAQuery,
    Unreadable,
    Unexplained(String),
    Unprobed(String),
    OtherServer,
    OtherSession,
    /// A node of the plan.
    UnknownStep(String),
    LocksRows,
    /// A word or a built-in function that reads the clock, chance or the session.
    Unrepeatable(String),
    /// A function, operator or cast of the application's.
    MayReadTables(String),
    NoTriggers(String),
    RowSecurity(String),
    /// With what it is instead.
    NotATable(String, &'static str),
}

impl Refusal {
    pub(crate) fn table_report(&self) -> Option<TableReport> {
        let (Self::NoTriggers(table) | Self::RowSecurity(table) | Self::NotATable(table, _)) = self
        else {
            return None;
        };
        let reason = self.to_string();
        Some(TableReport { table: table.clone(), following: Following::NotAtAll, reason })
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const BY_HAND: &str = "run it in `untracked(..)` and name its dependencies by hand";
        match self {
            Self::Unseen => f.write_str(
                "it uses the plain pool or a transaction, whose statements are not seen; run them \
                 on the `TrackedPool` itself",
            ),
            Self::NotAQuery => {
                f.write_str("a statement writes, or is not one query; move it out of the load")
            }
            Self::Unreadable => write!(f, "a statement or its plan cannot be read; {BY_HAND}"),
            Self::Unexplained(cause) => {
                write!(f, "PostgreSQL did not explain a statement ({cause}); {BY_HAND}")
            }
            Self::Unprobed(cause) => {
                write!(f, "PostgreSQL did not say which rows a statement reads ({cause})")
            }
            Self::OtherServer => f.write_str(
                "a statement ran on another server than the one whose log is followed; unless the \
                 database has just restarted, connect the pool to the primary alone",
            ),
            Self::OtherSession => f.write_str(
                "the pool's connections differ in role, search path or a setting such as the time \
                 zone; give each such setting a pool and caches of its own",
            ),
            Self::UnknownStep(step) => write!(f, "a plan has the step `{step}`; {BY_HAND}"),
            Self::LocksRows => f.write_str("a statement locks rows; move it out of the load"),
            Self::Unrepeatable(name) => write!(
                f,
                "`{name}` depends on the clock, chance or the session; pass its value as an \
                 argument that is part of the key"
            ),
            Self::MayReadTables(name) => write!(
                f,
                "`{name}` may read tables; declare it IMMUTABLE if it does not, or write its \
                 query into the statement"
            ),
            Self::NoTriggers(table) => write!(
                f,
                "{table} or one of its partitions lacks the triggers; run \
                 `SELECT aftercommit.track('{}')`",
                table.replace('\'', "''")
            ),
            Self::RowSecurity(table) => write!(f, "{table} is under row security; {BY_HAND}"),
            Self::NotATable(name, kind) => write!(f, "{name} is {kind}; {BY_HAND}"),
        }
    }
}
