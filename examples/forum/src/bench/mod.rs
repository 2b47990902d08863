//! What tracking gives and costs, each beside the same work without it.

mod growth;
mod hit_rate;
mod reads;
mod wire;
mod writes;

use aftercommit::tracking::TrackedPool;

pub async fn run(db: &TrackedPool) -> anyhow::Result<()> {
    growth::many_tables(db).await?;
    reads::hits_and_misses(db).await?;
    hit_rate::compare(db).await?;
    writes::reach_of_outside_writes(db).await?;
    writes::single_rows(db).await?;
    writes::many_rows(db, 1000, 20).await?;
    writes::many_rows(db, 1_000_000, 1).await?;
    Ok(reads::round_trips(db).await?)
}
