use std::time::Duration;

use aftercommit::tracking::{INSTALL_SQL, TrackedPool};
use serde_json::json;
use sqlx::postgres::PgPoolOptions;

use crate::output::{Exit, Output};

const STATUS: &str = "
    SELECT relation::text, state, cardinality(followed) > 0, missing, relrowsecurity
    FROM aftercommit.status() JOIN pg_class ON oid = relation ORDER BY 1";

pub fn print_install_sql(output: &Output) -> Exit {
    let lines: Vec<_> = INSTALL_SQL.lines().map(str::to_owned).collect();
    output.show(json!({ "sql": INSTALL_SQL }), &lines);
    Exit::Done
}

/// What `doctor` has to say of the database at `url`.
pub async fn examine(url: &str, timeout: Duration) -> Vec<(&'static str, String)> {
    match findings(url, timeout).await {
        Ok(findings) => findings,
        Err(error) => vec![("problem", format!("PostgreSQL: {error}"))],
    }
}

async fn findings(url: &str, timeout: Duration) -> sqlx::Result<Vec<(&'static str, String)>> {
    let pool = PgPoolOptions::new().acquire_timeout(timeout).connect(url).await?;
    let db = TrackedPool::start(pool).await?;
    let tables: Vec<(String, String, bool, Vec<String>, bool)> =
        sqlx::query_as(STATUS).fetch_all(db.pool()).await?;
    let tracked = tables.iter().filter(|(_, state, ..)| state != "untracked").count();
    let summary = format!(
        "{tracked} of {} tables are tracked, and the log takes {} kB",
        tables.len(),
        db.stats().log_bytes / 1024
    );
    db.close().await;

    let mut findings = vec![("ok", summary)];
    for (table, state, has_followed_column, missing, has_row_security) in tables {
        let track = format!("run `SELECT aftercommit.track('{}')`", table.replace('\'', "''"));
        let (level, text) = match &*state {
            _ if has_row_security => {
                ("warning", "is under row security, so its reads are not stored".into())
            }
            "untracked" => {
                ("warning", format!("lacks triggers, so its reads are not stored; {track}"))
            }
            "outdated" if !missing.is_empty() => (
                "warning",
                format!(
                    "is followed as a whole when it is read by {missing:?}, whose index, foreign key or collation is newer than its triggers; {track}"
                ),
            ),
            "outdated" => (
                "warning",
                format!(
                    "has been altered since it was tracked, so writes can end more values than they need to; {track}"
                ),
            ),
            _ if !has_followed_column => (
                "note",
                format!(
                    "is always followed as a whole; index the columns that reads look up, and {track}"
                ),
            ),
            _ => continue,
        };
        findings.push((level, format!("{table} {text}")));
    }
    Ok(findings)
}
