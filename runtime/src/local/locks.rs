//! Locks for the index's tables, such that a read writes only to its own thread's memory.
//!
//! Each thread keeps a reference to every table that it has read, behind a lock of its own. A
//! writer takes those references back, and is then the table's only owner.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{MappedMutexGuard, MutexGuard};
use spin::mutex::{SpinMutex, SpinMutexGuard};
use thread_local::ThreadLocal;

use crate::key::Erased;
use crate::sync::{Mutex, pause, shares_threads};

pub(super) const TABLES: usize = 16;

pub(super) struct Tables {
    lent: ThreadLocal<Lent>,
    /// A reference is lent, or taken back, only under its table's lock here.
    owned: Box<[Mutex<Erased>; TABLES]>,
}

/// One thread's loans, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Lent([Loan; TABLES]);

#[derive(Default)]
struct Loan {
    /// It is released by a plain store, which saves a hit one of its two locked instructions.
    table: SpinMutex<Option<Erased>>,
    /// Keeps a thread that reads all the time from starving a writer.
    is_recalled: AtomicBool,
}

impl Loan {
    /// For the holder of the table's own lock, who can meet only one read here.
    fn wait_for_read(&self) -> SpinMutexGuard<'_, Option<Erased>> {
        self.is_recalled.store(true, Relaxed);
        let mut tries = 0;
        loop {
            if let Some(table) = self.table.try_lock() {
                self.is_recalled.store(false, Relaxed);
                return table;
            }
            tries += 1;
            pause(tries);
        }
    }
}

/// Keeps writers from a table.
pub(super) struct Reading<'a>(SpinMutexGuard<'a, Option<Erased>>);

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
        if let Some(loan) = self.lent.get().map(|lent| &lent.0[table])
            && !loan.is_recalled.load(Relaxed)
            && let Some(held) = loan.table.try_lock()
            && held.is_some()
        {
            return Reading(held);
        }
        self.lend(table)
    }

    #[cold]
    fn lend(&self, table: usize) -> Reading<'_> {
        let lent = self.lent.get_or_default();
        let owned = self.owned[table].lock();
        let loan = &lent.0[table];
        // No writer has the loan now, so only this thread could. Waiting would stop every writer.
        assert!(
            !loan.table.is_locked() || shares_threads(),
            "the `Clone` or `Eq` of a cache's key or value has used that cache"
        );
        let mut held = loan.wait_for_read();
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
            *lent.0[table].wait_for_read() = None;
        }
        MutexGuard::map(owned, |owned| Arc::get_mut(owned).expect("no thread has it"))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn a_writer_waits_for_the_read_that_is_under_way_and_not_for_the_next() {
        let tables = Tables::new(|| Arc::new(0_u32));
        let first = tables.read(0);
        std::thread::scope(|scope| {
            scope.spawn(|| *tables.write(0).downcast_mut().unwrap() = 1_u32);
            while !tables.lent.get().unwrap().0[0].is_recalled.load(Relaxed) {
                std::thread::yield_now();
            }
            assert_eq!(*first.table::<u32>(), 0);
            drop(first);
            assert_eq!(*tables.read(0).table::<u32>(), 1);
        });
    }

    #[test]
    #[should_panic = "has used that cache"]
    fn a_read_inside_a_read_does_not_hang() {
        let tables = Tables::new(|| Arc::new(0_u32));
        let _outer = tables.read(0);
        tables.read(0);
    }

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
