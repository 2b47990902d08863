//! What the process keeps, and when it lets go.

use std::sync::Arc;

use aftercommit::{Cache, Policy, Tag, cacheable, depends_on};
use aftercommit_tests::eventually;

use crate::counting::{MINUTE, Numbers, in_process, with_clock};

/// Its count tells how many copies are left.
type Counted = Arc<()>;

#[tokio::test]
async fn every_way_out_frees_the_value_with_no_further_call() {
    #[cacheable(cache, key = 1, skip(cache, tag, value))]
    async fn load(cache: &Cache<u8, Counted>, tag: Option<&Tag<()>>, value: &Counted) -> Counted {
        if let Some(tag) = tag {
            depends_on(tag, &());
        }
        value.clone()
    }
    let (manager, clock) = with_clock().await;
    let cache = Cache::<u8, Counted>::local("values").managed_by(&manager);
    let tag = Tag::new("tag").managed_by(&manager);
    // The put comes before any load has a dependency, so that it is stored.
    for way in ["evict", "replace", "clear", "tag", "expire"] {
        let value = Counted::default();
        load(&cache, (way == "tag").then_some(&tag), &value).await;
        assert_eq!(Arc::strong_count(&value), 2, "{way}");
        match way {
            "evict" => cache.evict(&1).await,
            "replace" => cache.put(&1, Counted::default()).await,
            "clear" => cache.clear().await,
            "tag" => tag.evict(&()).await,
            _ => clock.advance(10 * MINUTE),
        }
        eventually(way, async || Arc::strong_count(&value) == 1).await;
        // What was put would answer the next load.
        cache.evict(&1).await;
    }
}

#[tokio::test]
async fn a_weighed_cache_is_never_over_its_capacity() {
    for policy in [Policy::Lfu, Policy::Lru, Policy::Fifo] {
        let cache = Cache::<u32, Counted>::local("weighed").capacity(50).policy(policy);
        let (cache, value) =
            (cache.weigher(|_, _| 5).managed_by(&in_process().await), Arc::new(()));
        for key in 0..1_000 {
            cache.get_or_load(&(key % 37), async || value.clone()).await;
            assert!(Arc::strong_count(&value) <= 11, "{policy:?}");
        }
    }
}

#[tokio::test]
async fn an_absent_key_weighs_its_name() {
    let cache = Cache::<String, u8>::new("absent").capacity(100_000).weigher(|_, _| 1);
    let cache = cache.managed_by(&in_process().await);
    for key in 0..1_000 {
        cache.get_or_load(&format!("{key:0999}"), async || None::<u8>).await;
    }
    assert_eq!(cache.stats().entries, 100);
}

#[tokio::test]
async fn a_fresh_put_survives_until_its_read_in_a_full_cache() {
    let cache = Numbers::new("full").capacity(1_000).managed_by(&in_process().await);
    for key in (0..1_000).cycle().take(5_000) {
        cache.get_or_load(&key, async || key).await;
    }
    for first in (1_000..3_000).step_by(50) {
        for key in first..first + 50 {
            cache.put(&key, key).await;
        }
        assert_eq!(cache.get_many(first..first + 50).await.len(), 50, "from {first}");
    }
}

#[tokio::test]
async fn lru_never_drops_the_key_that_was_just_read() {
    let cache = Numbers::new("recent").capacity(1_000).policy(Policy::Lru);
    let cache = cache.managed_by(&in_process().await);
    for key in (0..1_000).cycle().take(2_000) {
        cache.get_or_load(&key, async || key).await;
    }
    for key in 1_000..3_000 {
        assert_eq!(cache.get(&0).await, Some(0), "before {key}");
        cache.put(&key, key).await;
    }
}

#[cfg(feature = "servers")]
#[tokio::test]
async fn no_value_is_dropped_on_the_thread_of_the_heartbeat() {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    use crate::counting::instance;

    static ON_IT: AtomicU32 = AtomicU32::new(0);
    #[derive(Clone, serde::Serialize, serde::Deserialize)]
    struct Slow(u8);
    impl Drop for Slow {
        fn drop(&mut self) {
            ON_IT.fetch_add((std::thread::current().name() == Some("aftercommit")).into(), SeqCst);
        }
    }
    let redis = aftercommit_tests::Redis::start();
    let declared = Cache::<u8, Slow>::new("slow").capacity(2).max_staleness(10 * MINUTE);
    let here = declared.clone().managed_by(&instance(&redis.url()).await);
    let there = declared.managed_by(&instance(&redis.url()).await);
    // Replaced, displaced, and evicted by a message.
    for key in [1, 1, 2, 3] {
        here.put(&key, Slow(key)).await;
    }
    there.evict(&3).await;
    eventually("the message arrives", async || here.stats().evictions.remote_writes == 1).await;
    assert_eq!(ON_IT.load(SeqCst), 0);
}

#[cfg(feature = "servers")]
#[tokio::test]
async fn a_value_that_is_too_large_is_never_copied() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Unique(String);
    impl Clone for Unique {
        fn clone(&self) -> Self {
            panic!("it was copied")
        }
    }
    let site = crate::support::Site::redis();
    let manager = site.builder().max_value_size(100).build().await.unwrap();
    let cache = Cache::<u8, Unique>::new("large").managed_by(&manager);
    let Unique(text) = cache.get_or_load(&1, async || Unique("x".repeat(200))).await;
    assert_eq!((text.len(), cache.stats().entries), (200, 0));
}
