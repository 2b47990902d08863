//! A value ends when anything that it was made from is written.

mod inherited;
mod limits;
#[cfg(feature = "servers")]
mod on_redis;
mod transactions;

use std::collections::HashMap;
use std::pin::Pin;
use std::time::Duration;

use aftercommit::{
    Cache, CacheManager, Tag, TestClock, cache_evict, cache_put, cacheable, depends_on, untracked,
};
use aftercommit_tests::{Gate, eventually};

use crate::support::*;

/// Three levels over one row: a page shows a card, which shows the row.
#[derive(Clone)]
struct Levels {
    rows: Numbers,
    cards: Numbers,
    pages: Numbers,
    author: Tag<u32>,
}

impl Levels {
    fn on(manager: &CacheManager) -> Self {
        let cache = |name| Cache::new(name).max_staleness(ms(3_600_000)).managed_by(manager);
        let author = Tag::new("author").managed_by(manager);
        Self { rows: cache("rows"), cards: cache("cards"), pages: cache("pages"), author }
    }

    /// An instance that reads, and one that writes. Without Redis they are the same.
    async fn pair(site: &Site) -> (Self, Self) {
        let reader = Self::on(&site.manager().await);
        let writer =
            if site.is_shared() { Self::on(&site.manager().await) } else { reader.clone() };
        (reader, writer)
    }

    #[cacheable(self.cards, key = row.key, skip(self))]
    async fn card(&self, row: &Row) -> u32 {
        row.read(&self.rows).await * 10
    }

    #[cacheable(self.pages, key = row.key, skip(self))]
    async fn page(&self, row: &Row) -> u32 {
        self.card(row).await * 10
    }

    #[cacheable(self.pages, key = row.key, skip(self))]
    async fn signed(&self, row: &Row) -> u32 {
        let version = row.load();
        depends_on(&self.author, &7);
        version
    }

    #[cache_evict(self.author, key = id, after_commit)]
    async fn rename(&self, id: u32) {}

    async fn has_page(&self, key: u32) -> bool {
        self.pages.get(&key).await.is_some()
    }

    async fn loses_page(&self, key: u32) {
        eventually("the page has ended", async || !self.has_page(key).await).await;
    }
}

on_both_stores!(
    every_kind_of_write_ends_what_is_three_levels_up,
    an_inner_hit_counts_as_a_miss_does,
    an_inner_load_that_is_shared_passes_its_own_dependencies_on,
    batches_gets_and_remembered_absence_count_in_a_join,
    a_batch_puts_its_dependencies_on_every_row,
    a_tag_ends_only_what_named_its_key,
    a_write_before_a_late_depends_on_leaves_nothing,
    a_slow_outer_load_cannot_store_an_inner_value_that_was_overtaken,
    a_write_at_any_point_of_a_chain_of_loads_leaves_no_old_level,
    an_outer_entry_has_the_whole_ttl_of_an_inner_one_and_no_more,
    untracked_calls_are_no_dependencies,
    a_put_records_its_body_until_a_load_shows_dependencies,
    a_background_reload_records_dependencies,
    evicting_the_outer_cache_first_leaves_no_old_value,
);

async fn every_kind_of_write_ends_what_is_three_levels_up(site: Site) {
    let ((reader, writer), row, other) = (Levels::pair(&site).await, Row::new(1), Row::new(2));
    assert_eq!((reader.page(&row).await, reader.page(&other).await), (100, 100));
    for version in 2..=4 {
        assert!(reader.has_page(1).await && reader.has_page(2).await);
        row.set(version);
        match version {
            2 => writer.rows.evict(&1).await,
            3 => writer.rows.put(&1, version).await,
            _ => writer.rows.clear().await,
        }
        assert!(!writer.has_page(1).await);
        reader.loses_page(1).await;
        assert_eq!(reader.page(&row).await, version * 100);
    }
    reader.loses_page(2).await;
}

/// Each level is the one below it, and the lowest is the row. `after` runs as each body ends.
fn chain<'a>(
    levels: &'a Levels,
    row: &'a Row,
    level: u32,
    after: &'a impl AsyncFn(u32),
) -> Pin<Box<dyn Future<Output = u32> + 'a>> {
    let load = async move || {
        let version = match level {
            0 => row.read(&levels.rows).await,
            _ => chain(levels, row, level - 1, after).await,
        };
        after(level).await;
        version
    };
    Box::pin(async move { levels.pages.get_or_load(&level, load).await })
}

async fn a_write_at_any_point_of_a_chain_of_loads_leaves_no_old_level(site: Site) {
    let (reader, writer) = Levels::pair(&site).await;
    let row = Row::new(1);
    for written_after in 0..=4 {
        writer.pages.clear().await;
        let write = async |level| {
            if level == written_after {
                row.set(10 + level);
                writer.rows.evict(&1).await;
            }
        };
        chain(&reader, &row, 4, &write).await;
        for level in 0..=4 {
            assert!(!writer.has_page(level).await, "level {level}, after {written_after}");
            reader.loses_page(level).await;
        }
        assert_eq!(chain(&reader, &row, 4, &async |_| {}).await, 10 + written_after);
        for level in 0..=4 {
            assert!(writer.has_page(level).await, "level {level} is stored");
        }
        reader.pages.clear().await;
    }
}

async fn an_inner_hit_counts_as_a_miss_does(site: Site) {
    let ((reader, writer), row) = (Levels::pair(&site).await, Row::new(1));
    assert_eq!((writer.card(&row).await, reader.page(&row).await, row.loads()), (10, 100, 1));
    assert!(reader.has_page(1).await);
    writer.rows.evict(&1).await;
    reader.loses_page(1).await;
}

async fn an_inner_load_that_is_shared_passes_its_own_dependencies_on(site: Site) {
    let ((reader, writer), row, gate) = (Levels::pair(&site).await, Row::new(1), Gate::new());
    let leader = reader.cards.get_or_load(&1, async || {
        gate.pass().await;
        row.read(&reader.rows).await * 10
    });
    let page = async {
        gate.reached().await;
        reader.page(&row).await
    };
    let open = async {
        eventually("the page waits", async || reader.cards.stats().misses == 2).await;
        gate.open();
    };
    assert_eq!(tokio::join!(leader, page, open), (10, 100, ()));
    assert_eq!((reader.cards.stats().loads, reader.has_page(1).await), (1, true));
    writer.rows.evict(&1).await;
    reader.loses_page(1).await;
}

#[cacheable(cache, keys = ids, skip(cache))]
async fn all(cache: &Numbers, ids: &[u32]) -> HashMap<u32, u32> {
    ids.iter().map(|id| (*id, 1)).collect()
}

async fn batches_gets_and_remembered_absence_count_in_a_join(site: Site) {
    let (reader, writer) = Levels::pair(&site).await;
    let rows = &reader.rows;
    let load = async || {
        let absent = rows.get_or_load(&5, async || None::<u32>);
        tokio::join!(all(rows, &[1, 2]), rows.get(&3), rows.get_many(&[4]), absent).0.len() as u32
    };
    for key in 1..=5 {
        reader.pages.get_or_load(&1, load).await;
        writer.rows.evict(&6).await;
        assert!(reader.has_page(1).await);
        writer.rows.evict(&key).await;
        reader.loses_page(1).await;
    }
}

async fn a_batch_puts_its_dependencies_on_every_row(site: Site) {
    #[cacheable(levels.pages, keys = ids, skip(levels))]
    async fn pages(levels: &Levels, ids: &[u32]) -> HashMap<u32, u32> {
        depends_on(&levels.author, &7);
        ids.iter().map(|id| (*id, 1)).collect()
    }
    let (reader, writer) = Levels::pair(&site).await;
    pages(&reader, &[1, 2]).await;
    assert_eq!(writer.pages.get_many(&[1, 2]).await.len(), 2);
    writer.rename(7).await;
    assert_eq!(writer.pages.get_many(&[1, 2]).await.len(), 0);
}

async fn a_tag_ends_only_what_named_its_key(site: Site) {
    let ((reader, writer), row) = (Levels::pair(&site).await, Row::new(1));
    for write in 0..3 {
        reader.signed(&row).await;
        writer.rename(8).await;
        assert!(reader.has_page(1).await && writer.has_page(1).await);
        match write {
            0 => writer.rename(7).await,
            1 => writer.author.evict(&7).await,
            _ => writer.author.clear().await,
        }
        assert!(!writer.has_page(1).await);
        reader.loses_page(1).await;
    }
}

async fn a_write_before_a_late_depends_on_leaves_nothing(site: Site) {
    let ((reader, writer), row) = (Levels::pair(&site).await, Row::new(1));
    let load = async || {
        let version = row.load();
        row.set(2);
        writer.author.evict(&7).await;
        depends_on(&reader.author, &7);
        version
    };
    assert_eq!(reader.pages.get_or_load(&1, load).await, 1);
    assert!(!reader.has_page(1).await && !writer.has_page(1).await);
    assert_eq!((reader.signed(&row).await, reader.has_page(1).await), (2, true));
}

async fn a_slow_outer_load_cannot_store_an_inner_value_that_was_overtaken(site: Site) {
    let ((reader, writer), row) = (Levels::pair(&site).await, Row::new(1));
    let load = async || {
        let card = reader.card(&row).await;
        row.set(2);
        writer.rows.evict(&1).await;
        card * 10
    };
    assert_eq!(reader.pages.get_or_load(&1, load).await, 100);
    assert_eq!(reader.page(&row).await, 200);
}

async fn an_outer_entry_has_the_whole_ttl_of_an_inner_one_and_no_more(site: Site) {
    let (clock, row) = (TestClock::new(), Row::new(1));
    let manager = site.builder().clock(&clock).build().await.unwrap();
    let rows = Cache::new("brief").ttl(Duration::from_secs(100)).managed_by(&manager);
    let levels = Levels { rows, ..Levels::on(&manager) };
    row.read(&levels.rows).await;
    clock.advance(Duration::from_secs(60));
    levels.page(&row).await;
    clock.advance(Duration::from_secs(60));
    assert_eq!((row.read(&levels.rows).await, row.loads()), (1, 2));
    assert!(levels.has_page(1).await, "the inner entry's expiry is no write");
    clock.advance(Duration::from_secs(41));
    assert!(!levels.has_page(1).await);
}

async fn untracked_calls_are_no_dependencies(site: Site) {
    let (levels, row) = (Levels::on(&site.manager().await), Row::new(1));
    levels.pages.get_or_load(&1, async || untracked(levels.card(&row)).await).await;
    levels.rows.evict(&1).await;
    assert_eq!((levels.has_page(1).await, levels.cards.get(&1).await), (true, None));
    // Outside a load, neither has anything to do.
    depends_on(&levels.author, &7);
    assert_eq!(untracked(async { 7 }).await, 7);
}

async fn a_put_records_its_body_until_a_load_shows_dependencies(site: Site) {
    #[cache_put(levels.pages, key = row.key)]
    async fn render(levels: &Levels, row: &Row) -> u32 {
        levels.card(row).await + 1
    }
    let ((reader, writer), row) = (Levels::pair(&site).await, Row::new(1));
    render(&writer, &row).await;
    assert_eq!(writer.pages.get(&1).await, Some(11));
    reader.rows.evict(&1).await;
    writer.loses_page(1).await;

    reader.page(&row).await;
    render(&writer, &row).await;
    assert!(!writer.has_page(1).await, "an instance that has never loaded a page knows it too");
}

async fn a_background_reload_records_dependencies(site: Site) {
    #[cacheable(levels.pages, key = row.key, skip(levels), background)]
    async fn page(levels: &Levels, row: &Row) -> u32 {
        let version = row.load();
        depends_on(&levels.author, &version);
        version
    }
    let (clock, row) = (TestClock::new(), Row::new(1));
    let manager = site.builder().clock(&clock).build().await.unwrap();
    let pages = Cache::new("lasting").ttl(ms(1000)).stale_for(ms(600_000)).managed_by(&manager);
    let levels = Levels { pages, ..Levels::on(&manager) };
    page(&levels, &row).await;
    row.set(2);
    clock.advance(ms(2000));
    assert_eq!(page(&levels, &row).await, 1);
    eventually("it is reloaded", async || levels.pages.get(&1).await == Some(2)).await;
    row.set(3);
    levels.rename(2).await;
    assert_eq!(page(&levels, &row).await, 3, "an ended value is not served meanwhile");
}

async fn evicting_the_outer_cache_first_leaves_no_old_value(site: Site) {
    let ((reader, writer), row) = (Levels::pair(&site).await, Row::new(1));
    reader.card(&row).await;
    row.set(2);
    writer.cards.evict(&1).await;
    assert_eq!(writer.card(&row).await, 10, "a read between the two evictions");
    writer.rows.evict(&1).await;
    assert_eq!(writer.card(&row).await, 20);
    eventually("the reader is right", async || reader.card(&row).await == 20).await;
}
