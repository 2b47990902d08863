//! What this area's tests share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use aftercommit::{Cache, CacheManager, CacheManagerBuilder, CommitGuard, carry_load};
pub use aftercommit_tests::process::is_alone;
use aftercommit_tests::{Gate, PATIENCE, eventually};
#[cfg(feature = "servers")]
use aftercommit_tests::{Proxy, Redis};
use tokio::task::JoinHandle;

/// Runs each `async fn(Site)` as `memory::name` and as `redis::name`.
macro_rules! on_both_stores {
    ($($test:ident),* $(,)?) => {
        mod memory {$(
            #[tokio::test]
            async fn $test() {
                crate::support::bounded(super::$test(super::Site::default())).await;
            }
        )*}
        #[cfg(feature = "servers")]
        mod redis {$(
            #[tokio::test]
            async fn $test() {
                crate::support::bounded(super::$test(super::Site::redis())).await;
            }
        )*}
    };
}

pub(crate) use on_both_stores;

/// Fails a test that waits for a lease or a load of a [`patient`] manager to run out.
pub async fn bounded(test: impl Future<Output = ()>) {
    tokio::time::timeout(PATIENCE * 3, test).await.expect("the test hangs");
}

pub type Numbers = Cache<u32, u32>;

pub const fn numbers() -> Numbers {
    Cache::new("numbers")
}

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A manager whose limits are out of reach, so that a wait that should not happen fails the test.
pub fn patient() -> CacheManagerBuilder {
    let builder = CacheManager::builder().namespace("test").timeout(PATIENCE);
    builder.lease(PATIENCE * 4).load_wait(Duration::from_hours(1))
}

/// Where a test's instances keep their entries: in the process, or on a Redis of its own.
#[derive(Default)]
pub struct Site {
    #[cfg(feature = "servers")]
    redis: Option<Redis>,
}

#[cfg(not(feature = "servers"))]
impl Site {
    fn url(&self) -> Option<String> {
        None
    }
}

#[cfg(feature = "servers")]
impl Site {
    pub fn redis() -> Self {
        Self { redis: Some(Redis::start()) }
    }

    fn url(&self) -> Option<String> {
        self.redis.as_ref().map(Redis::url)
    }

    pub fn server(&self) -> &Redis {
        self.redis.as_ref().expect("a site with Redis")
    }

    /// A new instance, and the proxy between it and Redis.
    pub async fn proxied(&self) -> (CacheManager, Proxy) {
        let proxy = self.server().proxy();
        (patient().redis(proxy.url()).build().await.unwrap(), proxy)
    }
}

impl Site {
    pub fn is_shared(&self) -> bool {
        self.url().is_some()
    }

    pub fn builder(&self) -> CacheManagerBuilder {
        self.url().into_iter().fold(patient(), |builder, url| builder.redis(url))
    }

    /// A new instance.
    pub async fn manager(&self) -> CacheManager {
        self.builder().build().await.unwrap()
    }

    /// `cache` on a new instance.
    pub async fn open<K: Key, V: Value>(&self, cache: Cache<K, V>) -> Cache<K, V> {
        cache.managed_by(&self.manager().await)
    }

    /// `cache` here, and as others see it: on a second instance whose every read asks Redis.
    /// Without Redis there is no second instance, and both are the same cache.
    pub async fn pair<K: Key, V: Value>(&self, cache: Cache<K, V>) -> (Cache<K, V>, Cache<K, V>) {
        let here = self.open(cache.clone()).await;
        if self.is_shared() {
            (here, self.open(cache.max_staleness(Duration::ZERO)).await)
        } else {
            (here.clone(), here)
        }
    }
}

pub trait Key: std::hash::Hash + Eq + Value {}
impl<K: std::hash::Hash + Eq + Value> Key for K {}

pub trait Value: Clone + Send + Sync + 'static {}
impl<V: Clone + Send + Sync + 'static> Value for V {}

/// A database row that starts at version 1 and counts its loads. Clones are the same row.
#[derive(Clone)]
pub struct Row {
    pub key: u32,
    version: Arc<AtomicU32>,
    loads: Arc<AtomicU32>,
}

impl Row {
    pub fn new(key: u32) -> Self {
        Self { key, version: Arc::new(1.into()), loads: Arc::default() }
    }

    /// A row whose first version is in `cache`.
    pub async fn cached(key: u32, cache: &Numbers) -> Self {
        let row = Self::new(key);
        row.read(cache).await;
        assert_eq!(cache.get(&key).await, Some(1));
        row
    }

    pub fn set(&self, version: u32) {
        self.version.store(version, SeqCst);
    }

    /// A database's commit of `version`.
    pub async fn commit(&self, version: u32) -> Result<(), ()> {
        self.set(version);
        Ok(())
    }

    pub fn load(&self) -> u32 {
        self.loads.fetch_add(1, SeqCst);
        self.version.load(SeqCst)
    }

    pub fn loads(&self) -> u32 {
        self.loads.load(SeqCst)
    }

    pub async fn read(&self, cache: &Numbers) -> u32 {
        cache.get_or_load(&self.key, async || self.load()).await
    }

    /// A read on a task of its own, which is outside any transaction.
    pub fn spawn_read(&self, cache: &Numbers) -> JoinHandle<u32> {
        let (row, cache) = (self.clone(), cache.clone());
        tokio::spawn(carry_load(async move { row.read(&cache).await }))
    }

    /// Starts a read, and returns once its loader has fetched the row and paused.
    pub async fn slow_read(&self, cache: &Numbers) -> Paused<u32> {
        let (row, key, cache) = (self.clone(), self.key, cache.clone());
        Paused::start(|gate| async move {
            let load = async move || {
                let version = row.load();
                gate.pass().await;
                version
            };
            cache.get_or_load(&key, load).await
        })
        .await
    }

    /// Starts a read, and returns once it has missed and is waiting for another caller's load.
    pub async fn waiting_read(&self, cache: &Numbers) -> JoinHandle<u32> {
        let misses = cache.stats().misses;
        let read = self.spawn_read(cache);
        eventually("the read has missed", async || cache.stats().misses > misses).await;
        assert!(!read.is_finished());
        read
    }

    /// Whether a read leaves the row in `cache`.
    pub async fn is_cacheable(&self, cache: &Numbers) -> bool {
        let version = self.read(cache).await;
        cache.get(&self.key).await == Some(version)
    }
}

/// A task that has stopped at a gate.
pub struct Paused<T> {
    pub gate: Gate,
    pub task: JoinHandle<T>,
}

impl<T: Send + 'static> Paused<T> {
    pub async fn start<F: Future<Output = T> + Send + 'static>(
        task: impl FnOnce(Gate) -> F,
    ) -> Self {
        let gate = Gate::new();
        let task = tokio::spawn(task(gate.clone()));
        gate.reached().await;
        Self { gate, task }
    }

    pub async fn finish(self) -> T {
        self.gate.open();
        self.task.await.unwrap()
    }

    pub async fn cancel(self) {
        self.task.abort();
        assert!(self.task.await.is_err_and(|error| error.is_cancelled()));
    }
}

/// A guard that has collected what `work` did.
pub async fn guarded(work: impl Future<Output = ()>) -> CommitGuard {
    let guard = CommitGuard::new();
    guard.scope(work).await;
    guard
}

/// Commits with a database that says yes.
pub async fn commit(guard: CommitGuard) {
    guard.commit(async { Ok::<_, ()>(()) }).await.unwrap();
}

/// Starts a commit, and returns once the fences stand and the database has been asked.
pub async fn slow_commit(guard: CommitGuard) -> Paused<()> {
    Paused::start(|gate| async move {
        let database = async {
            gate.pass().await;
            Ok::<_, ()>(())
        };
        guard.commit(database).await.unwrap();
    })
    .await
}
