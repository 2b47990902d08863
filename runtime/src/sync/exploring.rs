//! Locks and atomics that let shuttle switch threads first. Unlike shuttle's own, they also work
//! in ordinary tests.

use std::cell::Cell;
use std::ops::Deref;

thread_local! {
    /// shuttle runs all of its threads on the test's.
    pub(crate) static EXPLORING: Cell<bool> = const { Cell::new(false) };
}

fn switch() {
    if EXPLORING.get() && !std::thread::panicking() {
        shuttle::thread::sleep(std::time::Duration::ZERO);
    }
}

#[derive(Default)]
pub(crate) struct Mutex<T>(parking_lot::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(value.into())
    }

    pub(crate) fn lock(&self) -> parking_lot::MutexGuard<'_, T> {
        switch();
        while EXPLORING.get() && self.0.is_locked() {
            shuttle::thread::yield_now();
        }
        self.0.lock()
    }
}

macro_rules! atomics {
    ($($name:ident: $type:ty),*) => {$(
        #[derive(Default)]
        pub(crate) struct $name(std::sync::atomic::$name);

        #[allow(dead_code)]
        impl $name {
            pub(crate) fn new(value: $type) -> Self {
                Self(value.into())
            }
        }

        impl Deref for $name {
            type Target = std::sync::atomic::$name;

            fn deref(&self) -> &Self::Target {
                switch();
                &self.0
            }
        }
    )*};
}

atomics!(AtomicBool: bool, AtomicU64: u64, AtomicUsize: usize);
