//! What dependencies cost in Redis, and what becomes of them when it fails.

use aftercommit_tests::{Deployment, Links, Logs, Topology};

use super::*;

#[tokio::test]
async fn a_hit_takes_one_more_round_trip_and_an_eviction_none() {
    let (site, row) = (Site::redis(), Row::new(1));
    let (manager, proxy) = site.proxied().await;
    let (loader, counted) = (Levels::on(&site.manager().await), Levels::on(&manager));
    let load = async || (0..300).inspect(|id| depends_on(&loader.author, id)).count() as u32;
    loader.pages.get_or_load(&0, load).await;
    loader.signed(&row).await;
    counted.rows.get(&0).await;

    proxy.reset_counts();
    assert_eq!((counted.pages.get(&0).await, proxy.round_trips()), (Some(300), 2));
    proxy.reset_counts();
    counted.rename(7).await;
    // The script, and the look for read leases.
    assert_eq!((proxy.round_trips(), proxy.requests().len()), (1, 2));
    loader.loses_page(0).await;
    loader.loses_page(1).await;
}

#[tokio::test]
async fn an_instance_follows_a_dependency_whose_cache_it_has_never_used() {
    let (site, row) = (Site::redis(), Row::new(1));
    let (reader, writer) = Levels::pair(&site).await;
    writer.page(&row).await;
    assert!(reader.has_page(1).await && reader.pages.inspect(&1).await.local.is_some());
    writer.rows.evict(&1).await;
    reader.loses_page(1).await;
}

#[tokio::test]
async fn a_dependency_whose_record_is_lost_never_validates() {
    let (site, row) = (Site::redis(), Row::new(1));
    let (reader, writer) = Levels::pair(&site).await;
    writer.signed(&row).await;
    site.server().run(("DEL", "test:tag/author:{7}"));
    assert!(!reader.has_page(1).await);
    reader.signed(&Row::new(2)).await;
    assert!(!reader.has_page(1).await, "nor does the record that takes its place");
}

#[tokio::test]
async fn a_mark_outlives_the_entries_that_depend_on_it() {
    let site = Site::redis();
    Levels::on(&site.manager().await).signed(&Row::new(1)).await;
    let life = |name| site.server().command::<i64>(("PTTL", name));
    assert!(life("test:tag/author:{7}") > life("test:pages:{1}"));
}

#[tokio::test]
async fn a_mark_that_an_inner_load_made_outlives_the_outer_entry() {
    let site = Site::redis();
    let manager = site.manager().await;
    let levels = Levels::on(&manager);
    let outer = Numbers::new("outer").stale_if_error(Duration::from_hours(5)).managed_by(&manager);
    outer.get_or_load(&1, async || levels.signed(&Row::new(1)).await).await;
    let life = |name| site.server().command::<i64>(("PTTL", name));
    assert!(life("test:outer:{1}") > 5 * 3_600_000);
    assert!(life("test:tag/author:{7}") > life("test:outer:{1}"));
}

#[tokio::test]
async fn a_chain_of_loads_costs_commands_in_proportion_to_its_depth() {
    let commands = async |depth| {
        let site = Site::redis();
        let levels = Levels::on(&site.manager().await);
        let count = || site.server().command_stats().values().sum::<u64>();
        let before = count();
        chain(&levels, &Row::new(1), depth, &async |_| {}).await;
        count() - before
    };
    let (few, many) = (commands(5).await, commands(50).await);
    assert!(many <= 12 * few, "{many} against {few}");
}

#[tokio::test]
async fn an_undelivered_write_hides_its_dependents_and_ends_them_later() {
    let (site, row) = (Site::redis(), Row::new(1));
    let proxy = site.server().proxy();
    let manager = patient().redis(proxy.url()).timeout(ms(1000)).build().await.unwrap();
    let (reader, writer) = (Levels::on(&site.manager().await), Levels::on(&manager));
    assert_eq!((reader.page(&row).await, writer.page(&row).await), (100, 100));
    proxy.refuse(Links::All);
    proxy.cut(Links::All);
    for version in [2, 3] {
        row.set(version);
        writer.rows.evict(&1).await;
        assert_eq!(writer.page(&row).await, version * 100);
    }
    proxy.heal();
    eventually("the reader is right", async || reader.page(&row).await == 300).await;
}

#[tokio::test]
async fn in_an_outage_a_write_before_a_late_depends_on_leaves_no_brief_copy() {
    let (site, row) = (Site::redis(), Row::new(1));
    let (manager, proxy) = site.proxied().await;
    let levels = Levels::on(&manager);
    proxy.refuse(Links::All);
    proxy.cut(Links::All);
    eventually("a brief copy is kept", async || {
        levels.signed(&Row::new(2)).await;
        levels.has_page(2).await
    })
    .await;
    let load = async || {
        let version = row.load();
        row.set(2);
        levels.rename(7).await;
        depends_on(&levels.author, &7);
        version
    };
    levels.pages.get_or_load(&1, load).await;
    assert_eq!(levels.signed(&row).await, 2);
}

#[tokio::test]
async fn a_slow_load_is_stored_unless_it_names_a_dependency_too_late() {
    let (site, logs) = (Site::redis(), Logs::capture());
    let manager = site.builder().lease(ms(4000)).build().await.unwrap();
    let (levels, slow) = (Levels::on(&manager), Numbers::new("slow_loads").managed_by(&manager));
    let load = async |early: bool| {
        let body = async || {
            early.then(|| depends_on(&levels.author, &7));
            tokio::time::sleep(ms(4100)).await;
            depends_on(&levels.author, &7);
            Row::new(1).read(&levels.rows).await
        };
        slow.get_or_load(&u32::from(early), body).await;
        slow.get(&u32::from(early)).await
    };
    assert_eq!(tokio::join!(load(true), load(false)), (Some(1), None));
    assert!(matches!(&logs.containing("slow_loads")[..], [only] if only.contains("sooner")));
}

#[tokio::test]
async fn a_value_made_from_a_local_cache_stays_in_the_process_and_ends_with_it() {
    let (site, logs) = (Site::redis(), Logs::capture());
    let manager = site.manager().await;
    let shared = Numbers::new("made_from_local").managed_by(&manager);
    let local = Numbers::local("local").managed_by(&manager);
    for key in [1, 2] {
        shared.get_or_load(&key, async || Row::new(key).read(&local).await).await;
    }
    assert!(
        matches!(&logs.containing("made_from_local")[..], [it] if it.contains("`Cache::local`"))
    );
    let there = site.open(Numbers::new("made_from_local")).await;
    assert_eq!((shared.get(&1).await, there.get(&1).await), (Some(1), None));
    local.evict(&1).await;
    assert_eq!((shared.get(&1).await, shared.get(&2).await), (None, Some(1)));
    there.evict(&2).await;
    eventually("its evictions are shared", async || shared.get(&2).await.is_none()).await;
}

#[tokio::test]
async fn dependencies_hold_across_the_primaries_of_a_cluster() {
    let cluster = Deployment::start(Topology::Cluster);
    let instance =
        async || Levels::on(&cluster.manager().timeout(ms(10_000)).build().await.unwrap());
    let (reader, writer) = (instance().await, instance().await);
    for key in 0..12 {
        let (row, page) = (Row::new(key), key + 100);
        let load = async || reader.card(&row).await;
        eventually("the page is cached", async || {
            reader.pages.get_or_load(&page, load).await;
            writer.has_page(page).await
        })
        .await;
        writer.rows.evict(&key).await;
        assert!(!writer.has_page(page).await);
        reader.loses_page(page).await;
    }
}
