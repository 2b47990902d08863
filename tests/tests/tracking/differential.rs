//! Every cached read of generated queries is compared with the database.

use std::ops::Range;

use aftercommit::begin;
use futures_util::{StreamExt, stream};
use sqlx::{AssertSqlSafe, PgExecutor};

use crate::generate::{Generator, LATER_COLUMN};
use crate::support::App;

/// Returns how many reads it made, and how many of them were hits.
async fn run(seed: u64, rounds: usize) -> (usize, usize) {
    let mut random = Generator::new(seed);
    let schema = random.schema();
    println!("seed {seed}: {schema}");
    let app = App::new(&schema).await;
    app.write(LATER_COLUMN).await;
    for _ in 0..40 {
        attempt(&app.db, random.insert()).await;
    }
    if random.chance(0.5) {
        app.write("ANALYZE t0, t1, t2").await;
    }
    let queries = random.queries();
    let (mut truth, mut hits) = (app.plain.acquire().await.unwrap(), 0);
    for _ in 0..rounds {
        write(&app, &mut random).await;
        for query in &queries {
            let (rows, is_hit) =
                app.try_read(query).await.unwrap_or_else(|it| panic!("{query:?}: {it}"));
            assert_eq!(rows, query.run(&mut *truth).await.unwrap(), "seed {seed}: {query:?}");
            hits += usize::from(is_hit);
        }
    }
    let report = app.db.report();
    assert!(report.statements.iter().all(|it| it.not_stored.is_none()), "{report}");
    app.db.close().await;
    (rounds * queries.len(), hits)
}

/// Returns how many rows it wrote. A write that fails is one more thing that must leave the cache
/// right.
async fn attempt(db: impl PgExecutor<'_>, sql: String) -> Option<u64> {
    let rows = db.execute(AssertSqlSafe(&*sql)).await.ok().map(|done| done.rows_affected());
    println!("{sql}: {rows:?}");
    rows
}

async fn write(app: &App, random: &mut Generator) {
    if random.chance(0.9) {
        // A round of reads is wasted on a write that changed nothing.
        for _ in 0..10 {
            if attempt(&app.db, random.write()).await > Some(0) {
                break;
            }
        }
        return;
    }
    let mut tx = app.db.begin().await.unwrap();
    for _ in 0..3 {
        let mut savepoint = begin(&mut tx).await.unwrap();
        let is_done = attempt(&mut *savepoint, random.write()).await.is_some();
        match is_done && random.chance(0.7) {
            true => savepoint.commit().await.unwrap(),
            false => savepoint.rollback().await.unwrap(),
        }
    }
    tx.commit().await.unwrap();
}

/// `AFTERCOMMIT_TEST_SEEDS`, such as `7..8`, takes the place of `seeds`. Returns the number of reads.
async fn run_all(mut seeds: Range<u64>, rounds: usize) -> usize {
    if let Ok(chosen) = std::env::var("AFTERCOMMIT_TEST_SEEDS") {
        let (first, end) = chosen.split_once("..").expect("a range");
        seeds = first.parse().unwrap()..end.parse().unwrap();
    }
    let runs = stream::iter(seeds).map(|seed| run(seed, rounds)).buffer_unordered(4);
    let counts: Vec<_> = runs.collect().await;
    let (reads, hits) = counts.iter().fold((0, 0), |all, one| (all.0 + one.0, all.1 + one.1));
    println!("{reads} reads, {hits} hits, none stale");
    assert!(hits * 2 > reads, "only {hits} of {reads} reads were hits");
    reads
}

#[tokio::test]
async fn no_read_is_stale() {
    run_all(0..4, 80).await;
}

#[tokio::test]
#[cfg_attr(not(feature = "long"), ignore = "takes minutes, so it needs --long")]
async fn none_of_a_million_reads_is_stale() {
    assert!(run_all(100..163, 250).await >= 1_000_000);
}
