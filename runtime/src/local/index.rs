//! The keys and values of the local tier, by key.

use std::any::Any;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use foldhash::fast::RandomState;

use super::label::Label;
use super::locks::{TABLES, Tables};
use super::policy::{CopyId, Ticket};
use super::table::Table;
use crate::background::discard;
use crate::key::{AnyKey, AnyValue, Erased, Value, peek, restore};

pub(crate) type Weigher<K, V> = fn(&K, &V) -> u32;

pub(super) struct Entry<K, V> {
    pub(super) key: K,
    pub(super) value: Option<V>,
    pub(super) label: Label,
}

pub(super) struct Index<K, V> {
    /// Each is a `Table<Entry<K, V>>`.
    tables: Tables,
    hasher: RandomState,
    weigher: Option<Weigher<K, V>>,
}

/// A key and a value that are not in the index. Drop them outside every lock, since that runs the
/// user's code.
pub(super) struct Taken {
    /// `None` if they never were in it.
    pub(super) ticket: Option<Ticket>,
    pub(super) key: Erased,
    value: Option<Box<dyn Send>>,
}

impl Drop for Taken {
    fn drop(&mut self) {
        if let Some(value) = self.value.take() {
            discard(value);
        }
    }
}

/// A key and a value on which all of the user's code has been run.
pub(super) struct Ready<'a> {
    pub(super) hash: u64,
    pub(super) weight: u32,
    /// Given a label, it puts them in and returns what they replace. Otherwise it returns them.
    pub(super) insert: Box<dyn FnOnce(Option<Label>) -> Option<Taken> + 'a>,
}

/// Is given an entry's label, whether it is a remembered `None`, and a way to copy its value.
pub(super) type Look<'a> = &'a mut dyn FnMut(&Label, bool, &dyn Fn() -> Value);

/// An [`Index`] without its types. An entry is found by its key, or by that key's hash and its id.
pub(super) trait AnyIndex: Send + Sync {
    fn find(&self, key: &Erased, look: Look<'_>);

    fn label(&self, hash: u64, id: CopyId, look: &mut dyn FnMut(&Label));

    fn labels(&self, table: usize, look: &mut dyn FnMut(&Label));

    fn prepare(&self, key: &Erased, value: Value) -> Ready<'_>;

    fn take(&self, hash: u64, id: CopyId) -> Option<Taken>;

    fn shrink(&self);
}

impl<K: AnyKey, V: AnyValue> Index<K, V> {
    pub(super) fn new(weigher: Option<Weigher<K, V>>) -> Self {
        let tables = Tables::new(|| Arc::new(Table::<Entry<K, V>>::default()));
        Self { tables, hasher: RandomState::default(), weigher }
    }

    #[inline]
    pub(super) fn hash(&self, key: &(impl Hash + ?Sized)) -> u64 {
        self.hasher.hash_one(key)
    }

    /// Shows `look` the entry with this hash that `matches`.
    #[inline(always)]
    pub(super) fn read_inline<T>(
        &self,
        hash: u64,
        matches: impl FnMut(&Entry<K, V>) -> bool,
        look: impl FnOnce(&Entry<K, V>) -> Option<T>,
    ) -> Option<T> {
        let reading = self.tables.read(table_of(hash));
        look(reading.table::<Table<Entry<K, V>>>().find(hash, matches)?)
    }

    /// As `read_inline`, but compiled once for all its callers.
    pub(super) fn read(
        &self,
        hash: u64,
        matches: &dyn Fn(&Entry<K, V>) -> bool,
        look: &mut dyn FnMut(&Entry<K, V>),
    ) {
        let show = |entry: &Entry<K, V>| {
            look(entry);
            Some(())
        };
        self.read_inline(hash, matches, show);
    }

    fn typed(table: &mut (dyn Any + Send + Sync)) -> &mut Table<Entry<K, V>> {
        table.downcast_mut().expect("it is a table of this index")
    }

    fn taken(ticket: Option<Ticket>, key: K, value: Option<V>) -> Taken {
        let value = match value {
            Some(value) if std::mem::needs_drop::<V>() => Some(Box::new(value) as Box<dyn Send>),
            _ => None,
        };
        Taken { ticket, key: Arc::new(key), value }
    }
}

impl<K: AnyKey, V: AnyValue> AnyIndex for Index<K, V> {
    fn find(&self, key: &Erased, look: Look<'_>) {
        let key = peek::<K>(key);
        let mut show = |Entry { value, label, .. }: &Entry<K, V>| {
            look(label, value.is_none(), &|| value.clone().map(|it| Arc::new(it) as Erased));
        };
        self.read(self.hash(key), &|entry| entry.key == *key, &mut show);
    }

    fn label(&self, hash: u64, id: CopyId, look: &mut dyn FnMut(&Label)) {
        self.read(hash, &|entry| entry.label.id() == id, &mut |entry| look(&entry.label));
    }

    fn labels(&self, table: usize, look: &mut dyn FnMut(&Label)) {
        for entry in self.tables.read(table).table::<Table<Entry<K, V>>>().entries() {
            look(&entry.label);
        }
    }

    fn prepare(&self, key: &Erased, value: Value) -> Ready<'_> {
        let key = peek::<K>(key).clone();
        let value = value.map(restore::<V>);
        let weight = match (self.weigher, &value) {
            (Some(weigh), Some(value)) => weigh(&key, value),
            (Some(_), None) => size_of_key(&key),
            (None, _) => 1,
        };
        let hash = self.hash(&key);
        let insert = move |label: Option<Label>| {
            let Some(label) = label else { return Some(Self::taken(None, key, value)) };
            let mut writing = self.tables.write(table_of(hash));
            let table = Self::typed(&mut *writing);
            let old = table.remove(hash, &|entry| entry.key == key);
            table.insert(hash, Entry { key, value, label });
            old.map(|old| Self::taken(Some(old.label.ticket), old.key, old.value))
        };
        // An entry of no weight would never have to leave.
        Ready { hash, weight: weight.max(1), insert: Box::new(insert) }
    }

    fn take(&self, hash: u64, id: CopyId) -> Option<Taken> {
        let mut writing = self.tables.write(table_of(hash));
        let old = Self::typed(&mut *writing).remove(hash, &|entry| entry.label.id() == id)?;
        drop(writing);
        Some(Self::taken(Some(old.label.ticket), old.key, old.value))
    }

    fn shrink(&self) {
        for table in 0..TABLES {
            Self::typed(&mut *self.tables.write(table)).shrink();
        }
    }
}

/// By bits of the hash that the table itself does not use.
#[inline]
fn table_of(hash: u64) -> usize {
    (hash >> 48) as usize % TABLES
}

/// The number of bytes that a key hashes, which is the one size that every key can tell.
fn size_of_key(key: &impl Hash) -> u32 {
    struct Size(u64);

    impl Hasher for Size {
        fn write(&mut self, bytes: &[u8]) {
            self.0 += bytes.len() as u64;
        }

        fn finish(&self) -> u64 {
            self.0
        }
    }

    let mut size = Size(0);
    key.hash(&mut size);
    size.finish().try_into().unwrap_or(u32::MAX)
}
