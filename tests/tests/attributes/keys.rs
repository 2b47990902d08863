//! The forms that a key and a cache can be written in.

use std::hash::Hash;
use std::sync::{Arc, LazyLock, Mutex};

use aftercommit::{Cache, Tag, cache_evict, cache_put, cacheable, depends_on};

use crate::support::{Runs, assert_send, in_process};

#[tokio::test]
async fn the_default_key_follows_the_parameters_and_their_patterns() {
    static NONE: Cache<(), u8> = Cache::new("default_key_none");
    static NESTED: Cache<(String, Pair, u8, Pair), u8> = Cache::new("default_key_nested");
    type Pair = (u8, u8);
    struct Path(u8);
    struct Point {
        x: u8,
        y: u8,
    }

    #[cacheable(NONE)]
    async fn none() -> u8 {
        1
    }

    #[cacheable(NESTED)]
    async fn nested(
        name: &str,
        &(a, b): &(u8, u8),
        Path(id): Path,
        _: f32,
        Point { x, y }: Point,
    ) -> u8 {
        u8::try_from(name.len()).unwrap() + a + b + id + x + y
    }

    none().await;
    nested("n", &(1, 2), Path(3), 0.5, Point { x: 4, y: 5 }).await;
    assert_eq!(NONE.get(&()).await, Some(1));
    assert_eq!(NESTED.get(&("n", (1, 2), 3, (4, 5))).await, Some(16));
}

#[tokio::test]
async fn every_way_to_borrow_a_key_reaches_one_entry() {
    static NAMES: Cache<(String, Option<String>, Vec<u8>), usize> = Cache::new("borrowed_keys");
    static RUNS: Runs = Runs::new();

    #[cacheable(NAMES)]
    async fn owned(first: String, second: Option<String>, bytes: Vec<u8>) -> usize {
        drop((first, second, bytes));
        RUNS.next()
    }

    #[cacheable(NAMES)]
    async fn slices(first: &str, second: Option<&str>, bytes: &[u8]) -> usize {
        RUNS.next()
    }

    #[cacheable(NAMES)]
    async fn references(first: &String, second: &Option<String>, bytes: &Vec<u8>) -> usize {
        RUNS.next()
    }

    #[cacheable(NAMES, key = (&first, Some(second), bytes[1..]))]
    async fn written(first: String, second: String, bytes: &mut Vec<u8>) -> usize {
        bytes.clear();
        drop((first, second));
        RUNS.next()
    }

    #[cacheable(NAMES, key = &(format!("{first}"), Some("b"), vec![byte + 1]))]
    async fn computed(first: char, byte: u8) -> usize {
        RUNS.next()
    }

    let (a, b) = (String::from("a"), String::from("b"));
    assert_eq!(owned(a.clone(), Some(b.clone()), vec![1]).await, 1);
    assert_eq!(slices("a", Some("b"), &[1]).await, 1);
    assert_eq!(references(&a, &Some(b.clone()), &vec![1]).await, 1);
    assert_eq!(written(a, b, &mut vec![0, 1]).await, 1);
    assert_eq!(computed('a', 0).await, 1);
    assert_eq!(slices("a", None, &[1]).await, 2);
}

#[tokio::test]
async fn a_str_fits_a_boxed_or_shared_key() {
    static NAMES: Cache<(Arc<str>, Box<str>), usize> = Cache::local("boxed_keys");

    #[cacheable(NAMES, skip(runs))]
    async fn find(runs: &Runs, first: &str, second: &str) -> usize {
        runs.next()
    }

    let runs = Runs::new();
    assert_eq!((find(&runs, "a", "b").await, find(&runs, "a", "b").await), (1, 1));
    assert_eq!(NAMES.get(&(Arc::<str>::from("a"), Box::<str>::from("b"))).await, Some(1));
}

#[tokio::test]
async fn a_written_none_or_number_needs_no_type() {
    static PAGES: Cache<(u64, Option<String>), u8> = Cache::new("untyped_keys");
    static COUNTS: Cache<Option<String>, u8> = Cache::new("untyped_keys_counts");
    static CURSOR: Tag<Option<String>> = Tag::new("untyped_keys_cursor");
    static LIST: Tag<(String, Option<u64>)> = Tag::new("untyped_keys_list");

    #[cacheable(COUNTS)]
    async fn count(cursor: Option<&str>) -> u8 {
        depends_on(&CURSOR, &cursor);
        1
    }

    #[cacheable(PAGES)]
    async fn page(author: u64, cursor: Option<&str>) -> u8 {
        1
    }

    #[cache_put(PAGES, key = (7, None))]
    #[cache_evict(PAGES, key = (8, Some("next")))]
    #[cache_evict(LIST, key = ("unused", None))]
    async fn write() -> u8 {
        2
    }

    #[cache_evict(CURSOR, key = None)]
    async fn drop_first_pages() {}

    page(8, Some("next")).await;
    write().await;
    assert_eq!((page(7, None).await, PAGES.get(&(8, Some("next"))).await), (2, None));
    count(None).await;
    assert_eq!(COUNTS.get(&None::<String>).await, Some(1));
    drop_first_pages().await;
    assert_eq!(COUNTS.get(&None::<String>).await, None);
}

#[tokio::test]
async fn a_repository_can_be_generic_in_its_key_and_value() {
    struct Repository<K, V>(Cache<K, V>);

    impl<K, V> Repository<K, V>
    where
        K: Hash + Eq + Clone + Send + Sync + 'static,
        V: Default + Clone + Send + Sync + 'static,
    {
        #[cacheable(self.0, skip(self))]
        async fn find(&self, id: &K) -> Option<V> {
            Some(V::default())
        }

        #[cache_put(self.0, key = id)]
        async fn save<E>(&self, id: K, value: Result<V, E>) -> Result<V, E> {
            value
        }

        #[cacheable(self.0, keys = ids, skip(self))]
        async fn find_all(&self, ids: &[K]) -> std::collections::HashMap<K, V> {
            ids.iter().map(|id| (id.clone(), V::default())).collect()
        }

        #[cache_evict(self.0, keys = ids)]
        async fn remove(&self, ids: &[K]) {}
    }

    // In the default manager, another test's write would end a put that precedes the first load.
    let cache = Cache::local("generic_repository").managed_by(&in_process().await);
    let repository = Repository::<char, u8>(cache);
    repository.save::<()>('a', Ok(1)).await.unwrap();
    assert_eq!(repository.find(&'a').await, Some(1));
    assert_eq!(repository.find_all(&['a', 'b']).await, [('a', 1), ('b', 0)].into());
    repository.remove(&['a']).await;
    assert_eq!(repository.find(&'a').await, Some(0));
}

#[tokio::test]
async fn a_cache_can_be_lazy_a_temporary_or_behind_a_lock() {
    static LAZY: LazyLock<Cache<u8, usize>> = LazyLock::new(|| Cache::new("cache_expressions"));
    static LOCKED: LazyLock<Mutex<Cache<u8, usize>>> = LazyLock::new(|| Mutex::new(LAZY.clone()));
    static RUNS: Runs = Runs::new();

    #[cacheable(LAZY)]
    async fn lazy(id: u8) -> usize {
        RUNS.next()
    }

    #[cacheable(LAZY.clone())]
    async fn temporary(id: u8) -> usize {
        RUNS.next()
    }

    #[cacheable(LOCKED.lock().unwrap())]
    #[cache_put(LOCKED.lock().unwrap(), key = id + 1, condition = id > 1)]
    #[cache_evict(LOCKED.lock().unwrap(), key = 0)]
    async fn locked(id: u8) -> usize {
        assert!(LOCKED.try_lock().is_ok(), "the lock is not held during the body");
        RUNS.next()
    }

    assert_eq!([lazy(1).await, temporary(1).await, assert_send(locked(1)).await], [1, 1, 1]);
    assert_eq!([locked(2).await, lazy(3).await], [2, 2]);
}
