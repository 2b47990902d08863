use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use aftercommit::tracking::{Following, INSTALL_SQL, TrackedPool};
use aftercommit::{Cache, CacheManager};
use aftercommit_tests::{Postgres, unique};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgRow};
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgExecutor, PgPool, Row};

pub const BLOG: &str = "
    CREATE TABLE users (id int PRIMARY KEY, name text UNIQUE, bio text);
    CREATE TABLE articles (
        id int PRIMARY KEY, slug text UNIQUE, author int REFERENCES users ON DELETE CASCADE,
        title text, views int DEFAULT 0
    );
    CREATE TABLE comments (id int PRIMARY KEY, article int REFERENCES articles ON DELETE CASCADE, body text);
    INSERT INTO users VALUES (1, 'ann', ''), (2, 'bob', '');
    INSERT INTO articles VALUES (1, 'one', 1, 'One'), (2, 'two', 2, 'Two');
    INSERT INTO comments VALUES (1, 1, 'first'), (2, 2, 'second')";

pub const IGNORING_CASE: &str =
    "CREATE COLLATION ci (provider = icu, locale = 'und-u-ks-level2', deterministic = false)";

#[derive(Clone, Debug)]
pub enum Arg {
    Int(i32),
    Big(i64),
    Text(&'static str),
    Ints(Vec<i32>),
}

/// A statement and its arguments.
#[derive(Clone, Debug)]
pub struct Query(pub String, pub Vec<Arg>);

pub fn query(sql: &str) -> Query {
    Query(sql.into(), Vec::new())
}

impl Query {
    pub fn int(mut self, value: i32) -> Self {
        self.1.push(Arg::Int(value));
        self
    }

    pub fn text(mut self, value: &'static str) -> Self {
        self.1.push(Arg::Text(value));
        self
    }

    /// Its rows' bytes, sorted.
    pub async fn run(&self, db: impl PgExecutor<'_>) -> sqlx::Result<Rows> {
        let mut query = sqlx::query(AssertSqlSafe(self.0.clone()));
        for argument in self.1.clone() {
            query = match argument {
                Arg::Int(value) => query.bind(value),
                Arg::Big(value) => query.bind(value),
                Arg::Text(value) => query.bind(value),
                Arg::Ints(values) => query.bind(values),
            };
        }
        let mut rows: Rows = query.fetch_all(db).await?.iter().map(spell).collect();
        rows.sort();
        Ok(rows)
    }
}

pub type Rows = Vec<String>;

fn spell(row: &PgRow) -> String {
    let cell = |place| match row.try_get_raw(place).unwrap().as_bytes() {
        Ok(bytes) => bytes.escape_ascii().to_string(),
        Err(_) => "NULL".into(),
    };
    (0..row.len()).map(cell).collect::<Vec<_>>().join("|")
}

pub async fn execute(db: impl PgExecutor<'_>, sql: &str) {
    let done = db.execute(AssertSqlSafe(sql.to_owned())).await;
    done.unwrap_or_else(|error| panic!("{sql}: {error}"));
}

pub async fn scalar(db: &PgPool, sql: &str) -> String {
    let sql = AssertSqlSafe(format!("SELECT ({sql})::text"));
    sqlx::query_scalar(sql).fetch_one(db).await.unwrap()
}

pub async fn connect(url: &str) -> PgPool {
    let options = PgPoolOptions::new().max_connections(4).test_before_acquire(false);
    // Tables without statistics look large enough to be worth compiling queries for.
    let settings = url.parse::<PgConnectOptions>().unwrap().options([("jit", "off")]);
    options.connect_with(settings.statement_cache_capacity(400)).await.unwrap()
}

/// An empty database, as its owner, who has no other right.
pub async fn empty_database(server: &Postgres) -> String {
    let name = unique("app");
    let mut admin = PgConnection::connect(&server.url("postgres")).await.unwrap();
    execute(&mut admin, &format!("CREATE ROLE {name} LOGIN")).await;
    execute(&mut admin, &format!("CREATE DATABASE {name} OWNER {name} TEMPLATE template0")).await;
    server.url(&name).replace("postgres@", &format!("{name}@"))
}

/// A database with `schema`, all of it tracked.
pub async fn database(server: &Postgres, schema: &str) -> String {
    let url = empty_database(server).await;
    let mut owner = PgConnection::connect(&url).await.unwrap();
    for sql in [schema, INSTALL_SQL, "SELECT aftercommit.track_all()"] {
        execute(&mut owner, sql).await;
    }
    url
}

pub async fn manager_on(redis_url: &str) -> CacheManager {
    let builder = CacheManager::builder().redis(redis_url).timeout(Duration::from_secs(20));
    builder.build().await.unwrap()
}

pub fn as_role(url: &str, role: &str) -> String {
    format!("postgres://{role}@{}", url.split_once('@').unwrap().1)
}

/// One instance of an application.
pub struct App {
    pub url: String,
    pub db: TrackedPool,
    /// For the truth, and for writes made elsewhere.
    pub plain: PgPool,
    pub manager: CacheManager,
    pub cache: Cache<String, Rows>,
}

impl App {
    pub async fn new(schema: &str) -> Self {
        Self::on(&database(Postgres::shared(), schema).await).await
    }

    pub async fn on(url: &str) -> Self {
        Self::with(url, CacheManager::builder().build().await.unwrap(), |cache| cache).await
    }

    /// Unless `declare` says otherwise, only a delivered eviction ends a value.
    pub async fn with(
        url: &str,
        manager: CacheManager,
        declare: impl FnOnce(Cache<String, Rows>) -> Cache<String, Rows>,
    ) -> Self {
        let db = TrackedPool::start_with(connect(url).await, &manager).await.unwrap();
        let cache = declare(Cache::new("rows").max_staleness(Duration::from_secs(60)));
        let cache = cache.managed_by(&manager);
        Self { url: url.into(), db, plain: connect(url).await, manager, cache }
    }

    /// Also returns whether it was a hit.
    pub async fn try_read(&self, query: &Query) -> sqlx::Result<(Rows, bool)> {
        let is_hit = AtomicBool::new(true);
        let load = async || {
            is_hit.store(false, SeqCst);
            query.run(&self.db).await
        };
        let rows = self.cache.get_or_load(&format!("{query:?}"), load).await?;
        Ok((rows, is_hit.load(SeqCst)))
    }

    /// Reads through the cache, compares with the database, and returns whether it was a hit.
    pub async fn hits(&self, query: &Query) -> bool {
        let (rows, is_hit) =
            self.try_read(query).await.unwrap_or_else(|it| panic!("{query:?}: {it}"));
        assert_eq!(rows, query.run(&self.plain).await.unwrap(), "stale: {query:?}");
        is_hit
    }

    pub async fn fill(&self, query: &Query) {
        self.hits(query).await;
        assert!(self.hits(query).await, "{query:?} is not stored:\n{}", self.db.report());
    }

    pub async fn write(&self, sql: &str) {
        execute(&self.db, sql).await;
    }

    /// Asserts that `write` changes the result of `query`, and that the cache follows.
    pub async fn follows(&self, query: &Query, write: &str) {
        self.fill(query).await;
        let before = query.run(&self.plain).await.unwrap();
        self.write(write).await;
        assert_ne!(query.run(&self.plain).await.unwrap(), before, "{write} changed nothing");
        self.hits(query).await;
    }

    pub async fn survives(&self, query: &Query, write: &str) {
        self.fill(query).await;
        self.write(write).await;
        assert!(self.hits(query).await, "{write} ended {query:?}:\n{}", self.db.report());
    }

    pub fn following(&self, query: &Query, table: &str) -> (Following, String) {
        let report = self.db.report();
        let statement = report.statements.iter().find(|it| it.sql == query.0).unwrap();
        let table = statement.tables.iter().find(|it| it.table == table).unwrap();
        (table.following, table.reason.clone())
    }

    /// Asserts that `query` is not stored, for a reason that has `words` in it.
    pub async fn refuses(&self, query: &Query, words: &str) {
        let (_, is_hit) = self.try_read(query).await.unwrap_or_else(|it| panic!("{query:?}: {it}"));
        assert!(!is_hit, "{query:?} is stored");
        self.refuses_once(query, words).await;
    }

    pub async fn refuses_once(&self, query: &Query, words: &str) {
        let (_, is_hit) = self.try_read(query).await.unwrap_or_else(|it| panic!("{query:?}: {it}"));
        assert!(!is_hit, "{query:?} is stored");
        let report = self.db.report();
        let statement = report.statements.iter().find(|it| it.sql == query.0).unwrap();
        assert!(statement.not_stored.as_ref().is_some_and(|it| it.contains(words)), "{report}");
    }
}
