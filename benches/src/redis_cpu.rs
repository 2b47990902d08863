//! What a miss and a commit cost Redis itself, beside plain cache-aside.

use aftercommit::{Cache, CommitGuard};
use aftercommit_tests::Redis;
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use tokio::task::JoinSet;

use crate::measure::{TTL, interleaved, table};

const ROUNDS: usize = 7;
const CALLS: u64 = 19_200;

static ROWS: Cache<u64, String> = Cache::new("cpu").ttl(TTL);

#[derive(Clone, Copy)]
enum Work {
    Miss,
    GetAndSet,
    Commit,
    Delete,
}

impl Work {
    async fn run(self, redis: &mut MultiplexedConnection, key: u64) -> anyhow::Result<()> {
        let row = || "r".repeat(200);
        match self {
            Self::Miss => drop(ROWS.get_or_load(&key, async || row()).await),
            Self::GetAndSet => {
                redis.get::<_, Option<String>>(key).await?;
                redis.set_ex::<_, _, ()>(key, row(), TTL.as_secs()).await?;
            }
            Self::Commit => {
                let guard = CommitGuard::new();
                guard.scope(ROWS.after_commit().evict(&key)).await;
                guard.commit(async { anyhow::Ok(()) }).await?;
            }
            Self::Delete => redis.del::<_, ()>(key).await?,
        }
        Ok(())
    }
}

/// The server's user and system time, in microseconds.
fn cpu_time(redis: &Redis) -> f64 {
    let info: redis::InfoDict = redis.command(("INFO", "cpu"));
    let seconds = |field| info.get::<f64>(field).expect("Redis reports it");
    (seconds("used_cpu_user") + seconds("used_cpu_sys")) * 1e6
}

pub async fn run(redis: &Redis) -> anyhow::Result<()> {
    let connection = crate::peers::connect(&redis.url()).await?;
    table("Redis's own time", &["µs", "A miss", "`GET` and `SET`", "A commit of one key", "`DEL`"]);
    // Each miss has a new key, and each eviction one that was stored.
    let mut next = [0; 4];
    for (tasks, calls) in [(1, CALLS / 10), (64, CALLS)] {
        let mut sample = async |subject: usize| {
            let work = [Work::Miss, Work::GetAndSet, Work::Commit, Work::Delete][subject];
            let (first, before) = (next[subject], cpu_time(redis));
            next[subject] += calls;
            let task = |task| {
                let mut connection = connection.clone();
                async move {
                    for key in (first + task..first + calls).step_by(tasks as usize) {
                        work.run(&mut connection, key).await.expect("Redis answers");
                    }
                }
            };
            (0..tasks).map(task).collect::<JoinSet<_>>().join_all().await;
            (cpu_time(redis) - before) / calls as f64
        };
        let mut times = interleaved(2, ROUNDS, &mut sample).await;
        times.extend(interleaved(2, ROUNDS, async |subject| sample(subject + 2).await).await);
        let cells: String = times.iter().map(|time| format!(" {time:.1} |")).collect();
        println!("| tasks: {tasks} |{cells}");
    }
    Ok(())
}
