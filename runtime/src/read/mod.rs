//! Reading: look in the tiers, share or lead a load, and store what it gives.
//!
//! `steps.rs` shows a whole read. Everything works on a list of keys, and one key is a list of one.

mod audit;
mod caller;
mod fill;
mod held_back;
mod item;
mod lease;
mod lookup;
mod share;
mod steps;
mod tracked;
mod vouch;

pub(crate) use caller::{Caller, Mode};
pub(crate) use steps::Read;
