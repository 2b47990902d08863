//! `install-sql`, and `doctor` on PostgreSQL.

use aftercommit_tests::Postgres;
use sqlx::{AssertSqlSafe, PgPool};

use crate::support::{Ran, command};

#[tokio::test]
async fn doctor_names_the_call_that_mends_each_table() {
    let url = Postgres::shared().database().await;
    let with_password = url.replace("postgres@", "postgres:hunter2@");
    let doctor =
        || Ran::of(command().args(["doctor", "--timeout", "20s", "--database", &with_password]));
    assert!(!doctor().says(3, "lacks the schema `aftercommit`").text.contains("hunter2"));

    let install = Ran::of(command().arg("install-sql")).text;
    assert_eq!(install, aftercommit::tracking::INSTALL_SQL);
    let migration = format!(
        "{install} CREATE TABLE fine (id int PRIMARY KEY); CREATE TABLE keyless (n int); \
         CREATE TABLE indexed (n int, fine int); CREATE TABLE widened (id int PRIMARY KEY); \
         SELECT aftercommit.track_all(); CREATE INDEX ON indexed (n); CREATE TABLE later (n int); \
         ALTER TABLE indexed ADD FOREIGN KEY (fine) REFERENCES fine; ALTER TABLE widened ADD n int"
    );
    let pool = PgPool::connect(&url).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(migration)).execute(&pool).await.unwrap();
    doctor()
        .says(0, "4 of 5 tables are tracked")
        .says(0, "later lacks triggers, so its reads are not stored; run `SELECT aftercommit.track('later')`")
        .says(0, r#"indexed is followed as a whole when it is read by ["n", "fine"]"#)
        .says(0, "widened has been altered since it was tracked")
        .says(0, "keyless is always followed as a whole");
}
