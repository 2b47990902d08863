//! A hash table whose entries lie side by side, so that a spare slot costs four bytes and not an
//! entry's size.

use hashbrown::HashTable;

pub(super) struct Table<T> {
    entries: Vec<T>,
    places: Places,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), places: Places::default() }
    }
}

impl<T> Table<T> {
    #[inline(always)]
    pub(super) fn find(&self, hash: u64, mut matches: impl FnMut(&T) -> bool) -> Option<&T> {
        let slots = &self.places.slots;
        let place = slots.find(hash, |place| matches(&self.entries[*place as usize]))?;
        Some(&self.entries[*place as usize])
    }

    pub(super) fn entries(&self) -> &[T] {
        &self.entries
    }

    pub(super) fn insert(&mut self, hash: u64, entry: T) {
        self.places.push(hash);
        self.entries.push(entry);
    }

    pub(super) fn remove(&mut self, hash: u64, matches: &dyn Fn(&T) -> bool) -> Option<T> {
        let place = self.places.swap_remove(hash, &|place| matches(&self.entries[place]))?;
        Some(self.entries.swap_remove(place))
    }

    pub(super) fn shrink(&mut self) {
        self.places.shrink();
        self.entries.shrink_to_fit();
    }
}

/// Where the entries are. It has no type parameter, so it is compiled once.
#[derive(Default)]
struct Places {
    slots: HashTable<u32>,
    /// In the order of the entries.
    hashes: Vec<u64>,
}

impl Places {
    fn push(&mut self, hash: u64) {
        let Self { slots, hashes } = self;
        let place = u32::try_from(hashes.len()).expect("a table has fewer than 2^32 entries");
        slots.insert_unique(hash, place, |place| hashes[*place as usize]);
        hashes.push(hash);
    }

    /// Returns the place that `matches`, which the last entry then takes.
    fn swap_remove(&mut self, hash: u64, matches: &dyn Fn(usize) -> bool) -> Option<usize> {
        let Self { slots, hashes } = self;
        let (place, _) = slots.find_entry(hash, |place| matches(*place as usize)).ok()?.remove();
        let last = hashes.len() - 1;
        if let Some(slot) = slots.find_mut(hashes[last], |place| *place as usize == last) {
            *slot = place;
        }
        hashes.swap_remove(place as usize);
        Some(place as usize)
    }

    fn shrink(&mut self) {
        let Self { slots, hashes } = self;
        slots.shrink_to_fit(|place| hashes[*place as usize]);
        hashes.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn it_holds_what_a_set_does_though_hashes_collide() {
        let mut random = StdRng::seed_from_u64(1);
        let (mut table, mut set) = (Table::default(), BTreeSet::new());
        for step in 0..5_000 {
            let key: u64 = random.random_range(0..200);
            let removed = table.remove(key % 50, &|entry| *entry == key);
            assert_eq!(removed, set.take(&key));
            if removed.is_none() {
                table.insert(key % 50, key);
                set.insert(key);
            }
            if step % 100 == 0 {
                table.shrink();
            }
            assert!(set.iter().all(|key| table.find(key % 50, |entry| entry == key).is_some()));
            assert_eq!(table.entries().len(), set.len());
        }
    }
}
