//! Instances read while they and an outsider write, and PostgreSQL is cut off, freezes, crashes and
//! fails over to a replica that is behind. Afterwards each read is held against the writes that had
//! finished when it began.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use aftercommit::tracking::TrackedPool;
use aftercommit::{Cache, CacheManager, transaction};
use aftercommit_tests::{Links, Postgres, Proxy, Redis, eventually};
use futures_util::future::join_all;
use sqlx::{PgConnection, PgExecutor};

use crate::support::{App, connect, database, execute, manager_on};

const ROWS: usize = 8;
const MAX_STALENESS: Duration = Duration::from_millis(150);
const SCHEMA: &str = "
    CREATE TABLE counters (id int PRIMARY KEY, version int NOT NULL, port int NOT NULL);
    CREATE TABLE links (id int PRIMARY KEY, counter int REFERENCES counters);
    INSERT INTO counters SELECT n, 0, 0 FROM generate_series(0, 7) n;
    INSERT INTO links SELECT id, id FROM counters";

/// A row's version, and the port of the server that wrote it.
type Value = (i32, i32);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Relaxed,
    Strict,
    NoStaleness,
    /// A strict cache whose loads read the relaxed one.
    Nested,
}

const KINDS: [Kind; 4] = [Kind::Relaxed, Kind::Strict, Kind::NoStaleness, Kind::Nested];

#[derive(Debug)]
struct Write {
    value: Value,
    finished: Instant,
    /// `None` for the outsider.
    instance: Option<usize>,
}

#[derive(Debug)]
struct Read {
    value: Value,
    began: Instant,
    ended: Instant,
    instance: usize,
    kind: Kind,
}

impl Read {
    /// Whether it must show what `instance` had done at that `moment`.
    fn follows(&self, moment: Instant, instance: Option<usize>) -> bool {
        let is_at_once = self.kind != Kind::Relaxed || instance == Some(self.instance);
        moment + if is_at_once { Duration::ZERO } else { MAX_STALENESS } < self.began
    }
}

struct Failover {
    /// Nothing reached the new primary before this, or the old one after.
    moment: Instant,
    /// The replica has none of the writes that were made there.
    old_port: i32,
}

#[derive(Default)]
struct History {
    writes: [Mutex<Vec<Write>>; ROWS],
    reads: [Mutex<Vec<Read>>; ROWS],
    /// By instance and kind.
    hits: [[AtomicUsize; KINDS.len()]; 2],
    written: AtomicUsize,
    is_over: AtomicBool,
}

async fn select(db: &TrackedPool, row: usize) -> sqlx::Result<Value> {
    let sql =
        "SELECT version, port FROM links l JOIN counters c ON c.id = l.counter WHERE l.id = $1";
    sqlx::query_as(sql).bind(row as i32).fetch_one(db).await
}

async fn update(db: impl PgExecutor<'_>, row: usize) -> sqlx::Result<Value> {
    // A stalled instance can hold a row's lock, and the outsider must go on writing meanwhile.
    let sql = "UPDATE counters SET version = version + 1, port = inet_server_port() \
        WHERE id = (SELECT id FROM counters WHERE id = $1 FOR NO KEY UPDATE SKIP LOCKED) \
        RETURNING version, port";
    sqlx::query_as(sql).bind(row as i32).fetch_one(db).await
}

impl History {
    async fn keep_writing(
        &self,
        instance: Option<usize>,
        write: impl AsyncFn(usize) -> sqlx::Result<Value>,
    ) {
        while !self.is_over.load(SeqCst) {
            // The last rows are rarely written, so that an old value of theirs would stay.
            let row = rand::random_range(0..ROWS).min(rand::random_range(0..ROWS));
            if let Ok(value) = write(row).await {
                let write = Write { value, finished: Instant::now(), instance };
                self.writes[row].lock().unwrap().push(write);
                self.written.fetch_add(1, SeqCst);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    async fn keep_reading(&self, app: &App, instance: usize, kind: Kind) {
        let declare = |name| Cache::<usize, Value>::new(name).max_staleness(MAX_STALENESS);
        let relaxed = declare("relaxed").managed_by(&app.manager);
        let cache = match kind {
            Kind::Relaxed => declare("relaxed"),
            Kind::Strict => declare("strict").strict(),
            Kind::NoStaleness => declare("no_staleness").max_staleness(Duration::ZERO),
            Kind::Nested => declare("nested").strict(),
        };
        let cache = cache.managed_by(&app.manager);
        while !self.is_over.load(SeqCst) {
            let (row, began, mut is_hit) = (rand::random_range(0..ROWS), Instant::now(), true);
            let load = async || {
                is_hit = false;
                match kind {
                    Kind::Nested => {
                        relaxed.get_or_load(&row, async || select(&app.db, row).await).await
                    }
                    _ => select(&app.db, row).await,
                }
            };
            if let Ok(value) = cache.get_or_load(&row, load).await {
                self.hits[instance][kind as usize].fetch_add(is_hit.into(), SeqCst);
                let read = Read { value, began, ended: Instant::now(), instance, kind };
                self.reads[row].lock().unwrap().push(read);
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Waits for this many more hits in every cache of every instance, and for more writes.
    async fn goes_on(&self, hits: usize) {
        let counts = self.hits.as_flattened().iter().map(|count| (count, hits));
        let goals = counts.chain([(&self.written, 30)]);
        let goals: Vec<_> = goals.map(|(count, more)| (count, count.load(SeqCst) + more)).collect();
        let has_gone_on = async || goals.iter().all(|(count, goal)| count.load(SeqCst) >= *goal);
        eventually("the work goes on", has_gone_on).await;
    }

    fn judge(&self, Failover { moment, old_port }: Failover) {
        let is_lost = |(_, port): Value| port == old_port;
        for (writes, reads) in self.writes.iter().zip(&self.reads) {
            let mut writes = writes.lock().unwrap();
            writes.sort_by_key(|write| write.value);
            let (lost, kept): (Vec<_>, Vec<_>) = writes.iter().partition(|it| is_lost(it.value));
            for read in reads.lock().unwrap().iter() {
                let is_too_late = is_lost(read.value) && read.follows(moment, None);
                assert!(!is_too_late, "{read:?} is of the future that was lost at {moment:?}");
                let (writes, seen) = match is_lost(read.value) {
                    _ if read.ended < moment => (&lost, read.value.0),
                    true => (&kept, 0),
                    false => (&kept, read.value.0),
                };
                for write in &writes[writes.partition_point(|write| write.value.0 <= seen)..] {
                    assert!(
                        !read.follows(write.finished, write.instance),
                        "{read:?} missed {write:?}"
                    );
                }
            }
        }
    }
}

#[tokio::test]
async fn no_read_misses_a_write_or_shows_a_lost_one() {
    let (mut server, redis) = (Postgres::start(&[]), Redis::start());
    let url = database(&server, SCHEMA).await;
    let mut replica = server.replica(&[]);
    replica.kill();
    let [proxy, outside] = [(); 2].map(|()| Proxy::start(server.port()));
    let mut apps = Vec::new();
    for manager in [CacheManager::builder().build().await.unwrap(), manager_on(&redis.url()).await]
    {
        apps.push(App::with(&proxy.reroute(&url), manager, |cache| cache).await);
    }
    let (history, outsider) = (History::default(), connect(&outside.reroute(&url)).await);
    let is_behind = async || apps.iter().all(|app| app.db.stats().lag > MAX_STALENESS * 2);

    let instances = apps.iter().enumerate().map(async |(place, app)| {
        let readers = KINDS.map(|kind| history.keep_reading(app, place, kind));
        let write = async |row| match rand::random() {
            true => update(&app.db, row).await,
            false => {
                transaction(&app.db, async |tx: &mut PgConnection| update(tx, row).await).await
            }
        };
        tokio::join!(join_all(readers), history.keep_writing(Some(place), write));
    });
    let faults = async {
        for _ in 0..if cfg!(feature = "long") { 20 } else { 1 } {
            history.goes_on(30).await;
            let stall = proxy.stall(Links::All);
            history.goes_on(0).await;
            proxy.heal();
            stall.open();
            history.goes_on(30).await;
            proxy.cut(Links::All);
            history.goes_on(30).await;
            server.frozen(eventually("the log is behind", is_behind)).await;
            history.goes_on(30).await;
            server.restart();
        }
        history.goes_on(30).await;

        server.kill();
        replica.restart();
        execute(&connect(&replica.url("postgres")).await, "SELECT pg_promote()").await;
        let failover = Failover { moment: Instant::now(), old_port: server.port().into() };
        for proxy in [&proxy, &outside] {
            proxy.retarget(replica.port());
        }
        history.goes_on(100).await;
        history.is_over.store(true, SeqCst);
        failover
    };
    let outside_writes = history.keep_writing(None, async |row| update(&outsider, row).await);
    let (_, (), failover) = tokio::join!(join_all(instances), outside_writes, faults);
    history.judge(failover);
}
