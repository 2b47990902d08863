//! The locks and atomics that order reads against writes, in one place so that the tests in
//! `schedules` can switch threads at each use.

#[cfg(test)]
mod exploring;

#[cfg(test)]
pub(crate) use exploring::{AtomicBool, AtomicU64, AtomicUsize, EXPLORING, Mutex};
#[cfg(not(test))]
pub(crate) use {
    parking_lot::Mutex,
    std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize},
};

/// Between the `tries` at a lock that tells nobody when it is free.
pub(crate) fn pause(tries: u32) {
    #[cfg(test)]
    if EXPLORING.get() {
        return shuttle::thread::yield_now();
    }
    match tries {
        ..200 => std::hint::spin_loop(),
        200..220 => std::thread::yield_now(),
        _ => std::thread::sleep(std::time::Duration::from_micros(100)),
    }
}

/// Whether several threads have one set of thread-locals, as they do under shuttle.
pub(crate) fn shares_threads() -> bool {
    #[cfg(test)]
    return EXPLORING.get();
    #[cfg(not(test))]
    false
}
