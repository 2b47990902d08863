//! Tracked values beside hand-written evictions that come through Redis.

use std::time::Duration;

use aftercommit::{Cache, CacheManager, Tag, TestClock, depends_on, was_hit};
use aftercommit_tests::{Links, PATIENCE, Postgres, Proxy, Redis, eventually};

use crate::support::{App, BLOG, Query, Rows, database, execute, manager_on, query};

fn ann() -> Query {
    query("SELECT name FROM users WHERE id = $1").int(1)
}

fn key() -> String {
    format!("{:?}", ann())
}

struct Site {
    /// It reaches Redis through the proxy.
    here: App,
    there: App,
    proxy: Proxy,
    _redis: Redis,
}

impl Site {
    async fn new(declare: fn(Cache<String, Rows>) -> Cache<String, Rows>) -> Self {
        let (redis, url) = (Redis::start(), database(Postgres::shared(), BLOG).await);
        let proxy = redis.proxy();
        let here = App::with(&url, manager_on(&proxy.url()).await, declare).await;
        let there = App::with(&url, manager_on(&redis.url()).await, declare).await;
        Self { here, there, proxy, _redis: redis }
    }

    /// Asserts that `read`, which says whether it was a hit, misses after each kind of write.
    async fn sees_every_write_at_once(&self, read: impl AsyncFn(&App) -> bool) {
        for write in ["row", "key", "tag", "clear"] {
            eventually("it is served", async || read(&self.here).await).await;
            let messages = self.proxy.stall(Links::Subscribers);
            match write {
                "row" => execute(&self.there.plain, "UPDATE users SET name = name || '!'").await,
                "key" => self.there.cache.evict(&key()).await,
                "tag" => tag(&self.there).evict(&1).await,
                _ => self.there.cache.clear().await,
            }
            assert!(!read(&self.here).await, "it missed the write to the {write}");
            self.proxy.heal();
            messages.open();
        }
    }
}

fn tag(app: &App) -> Tag<i32> {
    Tag::new("user").managed_by(&app.manager)
}

/// Returns whether it was a hit.
async fn read_with_tag(app: &App) -> bool {
    let load = async || {
        depends_on(&tag(app), &1);
        ann().run(&app.db).await
    };
    let (rows, is_hit) = was_hit(app.cache.get_or_load(&key(), load)).await;
    assert_eq!(rows.unwrap(), ann().run(&app.plain).await.unwrap());
    is_hit
}

#[tokio::test]
async fn each_instance_keeps_its_own_values_and_keys_can_still_be_evicted() {
    let Site { here, there, .. } = &Site::new(|cache| cache).await;
    here.fill(&ann()).await;
    there.fill(&ann()).await;
    assert!(here.hits(&ann()).await);

    here.follows(&ann(), "UPDATE users SET name = 'Ann' WHERE id = 1").await;
    eventually("the other sees it", async || there.try_read(&ann()).await.unwrap().0 == ["Ann"])
        .await;
    there.fill(&ann()).await;
    here.cache.evict(&key()).await;
    eventually("the other drops it", async || !there.hits(&ann()).await).await;
}

#[tokio::test]
async fn a_call_inside_a_load_is_a_hit_and_is_not_behind() {
    let site = Site::new(|cache| cache).await;
    let outer = Cache::<u64, bool>::new("outer").managed_by(&site.here.manager);
    let nested = async |app: &App| {
        outer.get_or_load(&rand::random::<u64>(), async || read_with_tag(app).await).await
    };
    site.sees_every_write_at_once(nested).await;
}

#[tokio::test]
async fn a_cache_with_no_staleness_has_hits_and_is_not_behind() {
    let site = Site::new(|cache| cache.max_staleness(Duration::ZERO)).await;
    site.sees_every_write_at_once(read_with_tag).await;
}

#[tokio::test]
async fn under_idle_ttl_a_value_in_use_is_not_loaded_again() {
    const IDLE: Duration = Duration::from_secs(100);
    let (redis, url) = (Redis::start(), database(Postgres::shared(), BLOG).await);
    let clock = TestClock::new();
    let manager = CacheManager::builder().redis(redis.url()).timeout(PATIENCE).clock(&clock);
    let manager = manager.build().await.unwrap();
    let here = App::with(&url, manager, |cache| cache.ttl(IDLE * 10).idle_ttl(IDLE)).await;
    here.fill(&ann()).await;
    for _ in 0..3 {
        clock.advance(IDLE / 2);
        assert!(here.hits(&ann()).await);
    }
}
