//! From a statement and its plan to what its result depends on.
//!
//! Nothing here talks to the database. What is not understood is refused, or followed as a whole.

mod catalog;
mod condition;
mod narrow;
mod purity;
mod query;
mod reading;
mod refusal;
mod scans;
mod words;

pub(super) use catalog::Explanation;
pub(super) use query::{Effect, Query, parameter_types};
pub(super) use reading::{Dependence, Reading, Session, ValueSet, Values};
pub use reading::{Following, TableReport};
pub(super) use refusal::Refusal;
