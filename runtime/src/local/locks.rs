//! Locks for the index's tables, such that a read writes only to its own thread's memory.
//!
//! Each thread keeps a reference to every table that it has read, behind a lock of its own. A
//! writer takes those references back, and is then the table's only owner.

use std::any::Any;
use std::sync::Arc;

use parking_lot::{MappedMutexGuard, MutexGuard};
use thread_local::ThreadLocal;

use crate::key::Erased;
use crate::sync::Mutex;

pub(super) const TABLES: usize = 16;

pub(super) struct Tables {
    lent: ThreadLocal<Lent>,
    /// A reference is lent, or taken back, only under its table's lock here.
    owned: Box<[Mutex<Erased>; TABLES]>,
}

/// One thread's references, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Lent([Mutex<Option<Erased>>; TABLES]);

/// Keeps writers from a table.
pub(super) struct Reading<'a>(MutexGuard<'a, Option<Erased>>);

impl Reading<'_> {
    #[inline(always)]
    pub(super) fn table<T: 'static>(&self) -> &T {
        self.0.as_deref().and_then(|table| table.downcast_ref()).expect("it has been lent")
    }
}

impl Tables {
    pub(super) fn new(empty: fn() -> Erased) -> Self {
        let owned = Box::new(std::array::from_fn(|_| Mutex::new(empty())));
        Self { lent: ThreadLocal::new(), owned }
    }

    #[inline(always)]
    pub(super) fn read(&self, table: usize) -> Reading<'_> {
        if let Some(lent) = self.lent.get() {
            let held = lent.0[table].lock();
            if held.is_some() {
                return Reading(held);
            }
        }
        self.lend(table)
    }

    #[cold]
    fn lend(&self, table: usize) -> Reading<'_> {
        let lent = self.lent.get_or_default();
        let owned = self.owned[table].lock();
        let mut held = lent.0[table].lock();
        *held = Some(owned.clone());
        Reading(held)
    }

    /// Waits for those who are reading the table.
    pub(super) fn write(&self, table: usize) -> MappedMutexGuard<'_, dyn Any + Send + Sync> {
        let owned = self.owned[table].lock();
        for lent in &self.lent {
            if Arc::strong_count(&owned) == 1 {
                break;
            }
            *lent.0[table].lock() = None;
        }
        MutexGuard::map(owned, |owned| Arc::get_mut(owned).expect("no thread has it"))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    /// If any two shared a lock, the second could not reach the barrier.
    #[test]
    fn thirty_two_threads_read_one_table_under_locks_of_their_own() {
        let tables = Tables::new(|| Arc::new(0_u32));
        let all_inside = Barrier::new(32);
        for version in 1..=2_u32 {
            *tables.write(0).downcast_mut().unwrap() = version;
            let read = || {
                let reading = tables.read(0);
                all_inside.wait();
                *reading.table::<u32>()
            };
            std::thread::scope(|scope| {
                let threads: Vec<_> = (0..32).map(|_| scope.spawn(read)).collect();
                for thread in threads {
                    assert_eq!(thread.join().unwrap(), version);
                }
            });
        }
    }
}
