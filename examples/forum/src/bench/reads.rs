//! The cost of a hit and of a miss.

use std::hint::black_box;
use std::time::{Duration, Instant};

use aftercommit::tracking::TrackedPool;
use aftercommit::{Cache, cacheable};
use sqlx::PgPool;

use super::wire::Wire;
use crate::service::{POST_COUNTS, post_count};

static PLAIN_COUNTS: Cache<i32, i64> = Cache::new("plain_counts");

#[cacheable(PLAIN_COUNTS, skip(db))]
async fn plain_count(db: &PgPool, user: i32) -> sqlx::Result<i64> {
    sqlx::query_scalar("SELECT count(*) FROM posts WHERE author = $1")
        .bind(user)
        .fetch_one(db)
        .await
}

/// The time of one call, in a round of this many.
async fn time(calls: i32, call: impl AsyncFn(i32) -> sqlx::Result<i64>) -> sqlx::Result<Duration> {
    let began = Instant::now();
    for number in 0..calls {
        black_box(call(number % 500).await?);
    }
    Ok(began.elapsed() / calls.unsigned_abs())
}

/// The best of some rounds, in which the two caches take turns.
pub async fn hits_and_misses(db: &TrackedPool) -> sqlx::Result<()> {
    let pool = db.pool();
    let tracked = async |user| post_count(db, user).await;
    let plain = async |user| plain_count(pool, user).await;
    let [mut tracked_miss, mut plain_miss, mut tracked_hit, mut plain_hit] = [Duration::MAX; 4];
    for _ in 0..20 {
        tracked_miss = tracked_miss.min(time(500, tracked).await?);
        plain_miss = plain_miss.min(time(500, plain).await?);
        tracked_hit = tracked_hit.min(time(200_000, tracked).await?);
        plain_hit = plain_hit.min(time(200_000, plain).await?);
        POST_COUNTS.clear().await;
        PLAIN_COUNTS.clear().await;
    }
    println!("a miss: tracked {tracked_miss:.0?}, plain {plain_miss:.0?}");
    println!("a local hit: tracked {tracked_hit:?}, plain {plain_hit:?}");
    Ok(())
}

/// How many a miss takes, after the statement's first use.
async fn round_trips_of(
    wire: &Wire,
    call: impl AsyncFn(i32) -> sqlx::Result<i64>,
) -> sqlx::Result<f64> {
    const MISSES: i32 = 200;
    call(-1).await?;
    wire.take_counts();
    for user in 0..MISSES {
        call(user).await?;
    }
    Ok(f64::from(wire.take_counts()[0]) / f64::from(MISSES))
}

pub async fn round_trips(db: &TrackedPool) -> sqlx::Result<()> {
    POST_COUNTS.clear().await;
    PLAIN_COUNTS.clear().await;
    let wire = Wire::open(db.pool()).await?;
    let instance = TrackedPool::start(wire.pool.clone()).await?;
    let tracked = round_trips_of(&wire, async |user| post_count(&instance, user).await).await?;
    let plain = round_trips_of(&wire, async |user| plain_count(&wire.pool, user).await).await?;
    println!(
        "round trips of a miss, with the pool's own ping: tracked {tracked:.1}, plain {plain:.1}"
    );
    instance.close().await;
    Ok(())
}
