//! A runtime that reads a lot does so over a connection of its own.

use std::time::Duration;

use aftercommit::BusState;
use aftercommit_tests::{Links, Proxy, Redis, eventually, within};
use futures_util::future::join_all;

use crate::support::*;

async fn earn_a_read_queue(a: &Instance, proxy: &Proxy) {
    a.warm(1, "old").await;
    let before = proxy.connections(Links::All);
    eventually("the runtime has its own connection", async || {
        for _ in 0..50 {
            assert_eq!(a.get(&1).await.as_deref(), Some("old"));
        }
        proxy.connections(Links::All) > before
    })
    .await;
    settle_into_lone_reads(a).await;
}

async fn settle_into_lone_reads(a: &Instance) {
    for _ in 0..20 {
        a.get(&1).await;
    }
}

#[tokio::test]
async fn concurrent_reads_share_commands_and_get_their_own_values() {
    let redis = Redis::start();
    let proxy = redis.proxy();
    let a = Instance::asking(at(proxy.url())).await;
    for key in 100..164 {
        a.warm(key, &key.to_string()).await;
    }
    earn_a_read_queue(&a, &proxy).await;
    proxy.delay(Links::All, Duration::from_millis(5));
    let before = redis.calls("MGET");
    let read = async |key: i64| assert_eq!(a.get(&key).await, Some(key.to_string()));
    join_all((100..164).map(read)).await;
    assert!(redis.calls("MGET") - before < 16);
}

#[test]
fn reads_go_on_when_their_runtime_is_not_driven_or_has_ended() {
    let redis = Redis::start();
    let (proxy, first) = (redis.proxy(), runtime());
    let a = first.block_on(Instance::asking(at(proxy.url())));
    first.block_on(earn_a_read_queue(&a, &proxy));

    // On a current-thread runtime, this polls nothing but the future that it is given.
    let handle = first.handle().clone();
    let reads = || (0..10).for_each(|_| assert!(handle.block_on(a.get(&1)).is_some()));
    reads();
    drop(first);
    reads();
    assert_eq!(a.manager.stats().store_errors, 0);
}

#[tokio::test]
async fn a_frozen_server_costs_a_read_queue_one_timeout() {
    let redis = Redis::start();
    let proxy = redis.proxy();
    let a = Instance::start(at(proxy.url()).timeout(IMPATIENT), Duration::ZERO).await;
    earn_a_read_queue(&a, &proxy).await;
    redis.freeze();
    let calls = async {
        for key in 2..50 {
            assert_eq!(a.read(key, "loaded").await, "loaded");
        }
    };
    let ((), took) = timed(calls).await;
    assert!(took < IMPATIENT + SLACK, "{took:?}");
    assert_eq!(a.manager.stats().bus, BusState::Disconnected);
}

#[tokio::test]
async fn a_connection_that_reaches_another_server_is_not_read() {
    let (redis, other) = (Redis::start(), Redis::start());
    let proxy = redis.proxy();
    let a = Instance::asking(at(proxy.url())).await;
    a.warm(1, "old").await;
    for key in redis.keys("*") {
        other.run(("SET", &key, redis.command::<Vec<u8>>(("GET", &key))));
    }
    a.evict(&1).await;

    // The subscription stays, while new connections lead to a copy of the old data.
    proxy.retarget(other.port());
    for _ in 0..400 {
        assert_eq!(a.get(&1).await, None);
    }
    assert!(other.calls("PUBLISH") > 0, "a read queue was tried");
    redis.run(&["CLIENT", "KILL", "TYPE", "normal"]);
    a.warm(1, "new").await;
}

#[tokio::test]
async fn the_reply_to_a_cancelled_lone_read_goes_to_nobody_else() {
    let redis = Redis::start();
    let proxy = redis.proxy();
    let a = Instance::asking(at(proxy.url())).await;
    a.warm(2, "two").await;
    earn_a_read_queue(&a, &proxy).await;

    let cancel_a_read = async {
        loop {
            let reply = proxy.hold_reply(|request| request.is("MGET"));
            tokio::select! {
                biased;
                // This thread has stalled, so the read was answered over another connection.
                _ = a.get(&1) => reply.open(),
                () = reply.reached() => return reply,
            }
            settle_into_lone_reads(&a).await;
        }
    };
    let reply = within("a read to cancel", cancel_a_read).await;
    let (second, ()) = tokio::join!(a.get(&2), async { reply.open() });
    assert_eq!(second.as_deref(), Some("two"));
}

#[tokio::test]
async fn a_lone_read_whose_connection_stalls_or_closes_is_answered_over_another() {
    let redis = Redis::start();
    let proxy = redis.proxy();
    let a = Instance::asking(at(proxy.url())).await;
    earn_a_read_queue(&a, &proxy).await;

    let mut is_first = true;
    let reply = proxy.hold_reply(move |it| it.is("MGET") && std::mem::take(&mut is_first));
    for _ in 0..3 {
        assert_eq!(a.get(&1).await.as_deref(), Some("old"));
    }
    reply.open();
    settle_into_lone_reads(&a).await;
    redis.run(&["CLIENT", "KILL", "TYPE", "normal"]);
    assert_eq!(a.get(&1).await.as_deref(), Some("old"));
    assert_eq!(a.manager.stats().store_errors, 0);
}
