//! What grows with the number of tables and statements.

use std::time::{Duration, Instant};

use aftercommit::tracking::TrackedPool;
use aftercommit::{Cache, was_hit};
use anyhow::{Context, ensure};
use sqlx::{AssertSqlSafe, PgPool};
use tokio::time::sleep;

use super::wire::Wire;

const STATEMENTS_PER_TABLE: u32 = 10;
const IDLE: Duration = Duration::from_secs(3);

static ANSWERS: Cache<(u32, u32), i64> = Cache::new("answers").capacity(20_000);

/// Run it first, since memory that was freed before would hide the growth.
pub async fn many_tables(db: &TrackedPool) -> anyhow::Result<()> {
    let mut made = 0;
    // For the same reason the instances stay.
    let mut instances = Vec::new();
    for tables in [50, 500] {
        for table in made..tables {
            let sql = format!(
                "CREATE TABLE t{table} (id int PRIMARY KEY, a int, b text); SELECT aftercommit.track('t{table}')"
            );
            sqlx::raw_sql(AssertSqlSafe(sql)).execute(db.pool()).await?;
        }
        made = tables;
        instances.push(measure(db.pool(), tables).await?);
    }
    for table in 0..made {
        sqlx::raw_sql(AssertSqlSafe(format!("DROP TABLE t{table}"))).execute(db.pool()).await?;
    }
    for upkeep in ["SELECT aftercommit.track_all()", "VACUUM"] {
        sqlx::raw_sql(upkeep).execute(db).await?;
    }
    Ok(())
}

async fn measure(pool: &PgPool, tables: u32) -> anyhow::Result<(TrackedPool, Wire)> {
    let (wire, statements) = (Wire::open(pool).await?, tables * STATEMENTS_PER_TABLE);
    let began = Instant::now();
    let instance = TrackedPool::start(wire.pool.clone()).await?;
    let start_up = began.elapsed();

    let read = async |number: u32| {
        let sql = format!("SELECT count(*) + {number} FROM t{} WHERE id = $1", number % tables);
        let load = async || {
            sqlx::query_scalar::<_, i64>(AssertSqlSafe(&*sql)).bind(1).fetch_one(&instance).await
        };
        let (answer, is_hit) = was_hit(ANSWERS.get_or_load(&(tables, number), load)).await;
        answer.map(|_| is_hit)
    };
    let (memory_before, began) = (resident_megabytes()?, Instant::now());
    for number in 0..statements {
        read(number).await?;
    }
    let first_use = began.elapsed() / statements;
    let memory = resident_megabytes()? - memory_before;
    ensure!(read(0).await?, "the values were not stored:\n{}", instance.report());

    wire.take_counts();
    sleep(IDLE).await;
    let idle_queries = f64::from(wire.take_counts().iter().sum::<u32>()) / IDLE.as_secs_f64();
    let began = Instant::now();
    sqlx::raw_sql("SELECT aftercommit.schema_hash()").execute(pool).await?;
    println!(
        "{tables} tables, {statements} statements: start-up {start_up:.0?}, memory with a value each \
         {memory:.1} MB, {idle_queries:.0} idle queries a second, a check of the schema {:.0?}, a first use \
         {first_use:.1?}",
        began.elapsed()
    );
    instance.close().await;
    Ok((instance, wire))
}

fn resident_megabytes() -> anyhow::Result<f64> {
    let stats = memory_stats::memory_stats().context("this system does not report memory use")?;
    Ok(stats.physical_mem as f64 / 1e6)
}
