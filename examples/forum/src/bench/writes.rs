//! What the triggers cost a writer, and how soon other instances hear of it.

use std::time::{Duration, Instant};

use aftercommit::tracking::TrackedPool;
use aftercommit::{Cache, CacheManager};
use sqlx::{AssertSqlSafe, PgPool};
use tokio::task::JoinSet;
use tokio::time::sleep;

const CLIENTS: i32 = 8;
const ROUND: Duration = Duration::from_millis(250);

/// Makes `tracked` and `plain`, each like `topics` with this many rows.
async fn make_tables(pool: &PgPool, rows: u32) -> sqlx::Result<()> {
    for table in ["tracked", "plain"] {
        let sql = format!(
            "DROP TABLE IF EXISTS {table}; CREATE TABLE {table} (LIKE topics INCLUDING ALL); \
             INSERT INTO {table} SELECT n, 'topic-' || n, n % 500, 'Topic' FROM generate_series(1, {rows}) n; \
             ANALYZE {table}"
        );
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(pool).await?;
    }
    sqlx::raw_sql("SELECT aftercommit.track('tracked')").execute(pool).await?;
    Ok(())
}

async fn writes_in_a_round(pool: &PgPool, table: &str) -> sqlx::Result<u32> {
    let mut clients = JoinSet::new();
    for client in 0..CLIENTS {
        let sql = format!("UPDATE {table} SET views = views + 1 WHERE id = $1");
        let mut connection = pool.acquire().await?;
        clients.spawn(async move {
            let (began, mut writes) = (Instant::now(), 0);
            while began.elapsed() < ROUND {
                let id = 1 + client + CLIENTS * rand::random_range(0..1000);
                sqlx::query(AssertSqlSafe(&*sql)).bind(id).execute(&mut *connection).await?;
                writes += 1;
            }
            sqlx::Result::Ok(writes)
        });
    }
    clients.join_all().await.into_iter().sum()
}

pub async fn single_rows(db: &TrackedPool) -> sqlx::Result<()> {
    // Short turns give both tables the same share of the machine's ups and downs.
    const ROUNDS: u32 = 40;
    make_tables(db.pool(), 10_000).await?;
    let (mut tracked, mut plain) = (0, 0);
    for _ in 0..ROUNDS {
        tracked += writes_in_a_round(db.pool(), "tracked").await?;
        plain += writes_in_a_round(db.pool(), "plain").await?;
    }
    let [tracked, plain] =
        [tracked, plain].map(|it| f64::from(it) / (ROUND * ROUNDS).as_secs_f64());
    println!(
        "single-row writes a second, {CLIENTS} clients: tracked {tracked:.0}, plain {plain:.0} ({:.2}x)",
        tracked / plain
    );
    Ok(())
}

/// The best of some `rounds`. The triggers take longest for each row at 1,000 of them.
pub async fn many_rows(db: &TrackedPool, rows: u32, rounds: u32) -> sqlx::Result<()> {
    make_tables(db.pool(), rows).await?;
    let mut best = [Duration::MAX; 2];
    for _ in 0..rounds {
        for (table, best) in ["tracked", "plain"].iter().zip(&mut best) {
            let began = Instant::now();
            let sql = AssertSqlSafe(format!("UPDATE {table} SET views = views + 1"));
            sqlx::raw_sql(sql).execute(db.pool()).await?;
            *best = began.elapsed().min(*best);
        }
    }
    let [tracked, plain] = best;
    println!(
        "an UPDATE of {rows} rows: tracked {tracked:.1?}, plain {plain:.1?} ({:.2}x)",
        tracked.div_duration_f64(plain)
    );
    sqlx::raw_sql("DROP TABLE tracked, plain").execute(db.pool()).await?;
    Ok(())
}

pub async fn reach_of_outside_writes(db: &TrackedPool) -> anyhow::Result<()> {
    let mut instances = Vec::new();
    for _ in 0..2 {
        let manager = CacheManager::builder().build().await?;
        let instance = TrackedPool::start_with(db.pool().clone(), &manager).await?;
        instances.push((instance, Cache::<(), i32>::new("views").managed_by(&manager)));
    }
    let mut delays = Vec::new();
    for _ in 0..300 {
        sleep(Duration::from_millis(rand::random_range(0..50))).await;
        let write = "UPDATE topics SET views = views + 1 WHERE id = 0 RETURNING views";
        let views: i32 = sqlx::query_scalar(write).fetch_one(db.pool()).await?;
        let written = Instant::now();
        for (instance, cache) in &instances {
            let read = "SELECT views FROM topics WHERE id = 0";
            let load = async || sqlx::query_scalar::<_, i32>(read).fetch_one(instance).await;
            while cache.get_or_load(&(), load).await? < views {
                sleep(Duration::from_millis(1)).await;
            }
        }
        delays.push(written.elapsed());
    }
    delays.sort();
    let [median, late] = [50, 99].map(|percent| delays[delays.len() * percent / 100]);
    println!(
        "an outside write reaches 2 instances: median {median:.0?}, 99th percentile {late:.0?}"
    );
    Ok(())
}
