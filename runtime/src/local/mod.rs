//! The tier in the process.
//!
//! `index` has the keys and values and serves hits. moka, in `policy`, decides which of them stay.
//! `copies` keeps the two in step, and `tier` adds all else that a write must reach.

mod copies;
mod filter;
mod held;
mod index;
mod label;
mod locks;
mod policy;
mod puts;
mod signals;
mod table;
mod tier;
mod trust;
mod typed;

pub(crate) use copies::Copies;
pub(crate) use held::{Held, Life, LocalCopy};
pub use held::{Puts, Reader};
pub(crate) use index::Weigher;
pub(crate) use puts::{LastWrites, PutCheck};
pub(crate) use signals::{KeyStamp, LocalParts, TouchedKeys};
pub(crate) use tier::LocalTier;
pub(crate) use trust::Trust;
pub(crate) use typed::Local;
