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
