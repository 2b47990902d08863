//! A process that forks, and so leaves the library's thread behind.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use aftercommit::{Cache, CacheManager, cache_evict};
use aftercommit_tests::process::is_alone;
use aftercommit_tests::{PATIENCE, Redis};
use fork::Fork;
use futures_util::FutureExt;

static BOOKS: Cache<u32, u32> = Cache::new("books");
static LOCAL: Cache<u32, u32> = Cache::local("local");
static WRITTEN: AtomicBool = AtomicBool::new(false);

#[cache_evict(BOOKS, key = 1)]
async fn write() {
    WRITTEN.store(true, SeqCst);
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, future).await.expect("it hangs") })
}

/// Whether `step` passes in a forked child.
fn passes_in_child(step: impl FnOnce()) -> bool {
    match fork::fork().unwrap() {
        Fork::Parent(child) => fork::waitpid(child).unwrap() == 0,
        Fork::Child => {
            let failed = std::panic::catch_unwind(AssertUnwindSafe(step)).is_err();
            std::process::exit(failed.into())
        }
    }
}

async fn assert_refused<T>(call: impl Future<Output = T>) {
    let panic = AssertUnwindSafe(call).catch_unwind().await.err().expect("it was not refused");
    assert!(panic.downcast_ref::<String>().unwrap().contains("forked"));
}

async fn start_and_use(url: &str) {
    let builder = CacheManager::builder().redis(url).timeout(PATIENCE);
    builder.build().await.unwrap().install().unwrap();
    BOOKS.put(&1, 10).await;
    assert_eq!(BOOKS.get(&1).await, Some(10));
    LOCAL.put(&1, 10).await;
}

async fn nothing_works_and_each_call_says_why() {
    assert_refused(BOOKS.get_or_load(&2, async || 20)).await;
    assert_refused(BOOKS.get_many(&[2, 3])).await;
    assert_refused(BOOKS.evict(&1)).await;
    assert_refused(LOCAL.get_or_load(&2, async || 20)).await;
    assert_refused(LOCAL.clear()).await;
    assert_refused(write()).await;
    assert!(!WRITTEN.load(SeqCst), "it wrote although it could not evict");
    assert!(BOOKS.check().unwrap_err().to_string().contains("forked"));
    assert!(CacheManager::builder().build().await.unwrap_err().to_string().contains("forked"));
}

#[test]
fn a_child_works_if_forked_before_the_first_use_and_otherwise_says_why_not() {
    // A fork would copy the locks that other tests hold.
    if !is_alone() {
        return;
    }
    let redis = Redis::start();
    let url = redis.url();
    assert!(passes_in_child(|| block_on(start_and_use(&url))));
    block_on(start_and_use(&url));
    assert!(passes_in_child(|| block_on(nothing_works_and_each_call_says_why())));
    block_on(write());
    assert_eq!(block_on(BOOKS.get(&1)), None);
}
