//! The local hit, which alone knows the types of keys and values.

use std::sync::Arc;

use super::index::{Entry, Index};
use super::policy::CopyId;
use super::{Copies, LocalParts, Reader, Weigher};
use crate::config::Config;
use crate::key::{AnyKey, AnyValue, Lookup};
use crate::telemetry::{Count, EventKind, Tier};

/// A cache's local copies, with their types.
pub(crate) struct Local<K, V> {
    index: Arc<Index<K, V>>,
    copies: Arc<Copies>,
}

impl<K, V> Clone for Local<K, V> {
    fn clone(&self) -> Self {
        Self { index: self.index.clone(), copies: self.copies.clone() }
    }
}

impl<K: AnyKey, V: AnyValue> Local<K, V> {
    pub(crate) fn new(config: &Config, weigher: Option<Weigher<K, V>>, parts: LocalParts) -> Self {
        let index = Arc::new(Index::new(weigher));
        Self { copies: Copies::new(config, index.clone(), weigher.is_some(), parts), index }
    }

    pub(crate) fn copies(&self) -> Arc<Copies> {
        self.copies.clone()
    }

    /// Serves a copy that needs no reload, if `take` accepts it.
    #[inline]
    pub(crate) fn hit<Q, Via, T>(
        &self,
        key: &Q,
        reader: Reader,
        take: impl FnOnce(Option<V>) -> Option<T>,
    ) -> Option<T>
    where
        Q: Lookup<K, Via> + ?Sized,
    {
        let copies = &*self.copies;
        let moment = copies.moment();
        let serve = |entry: &Entry<K, V>| {
            if !copies.serves(&entry.label, moment, reader) {
                return None;
            }
            let taken = take(entry.value.clone())?;
            copies.note_hit(&entry.label);
            let telemetry = &copies.parts.telemetry;
            telemetry.add(Count::LocalHits, 1);
            telemetry
                .events
                .emit(EventKind::Hit(Tier::Local), || Some(Arc::new(entry.key.clone())));
            Some(taken)
        };
        self.index.read_inline(self.index.hash(key), |entry| key.matches(&entry.key), serve)
    }

    /// The key that is kept for one equal to `key`, if it goes by another id.
    pub(crate) fn twin(&self, key: &K, id: u64) -> Option<K> {
        let is_twin = |entry: &Entry<K, V>| entry.label.id() != CopyId::of(id) && entry.key == *key;
        let mut twin = None;
        self.index
            .read(self.index.hash(key), &is_twin, &mut |entry| twin = Some(entry.key.clone()));
        twin
    }
}
