//! What a statement that can be followed reads.

/// A connection's role, search path and settings, and the types of a statement's arguments.
pub(crate) type Session = (String, String);

pub(crate) struct Reading {
    /// The session that it was explained in.
    pub(crate) session: Session,
    /// A set comes after the one that it is joined from.
    pub(crate) sets: Vec<ValueSet>,
    pub(crate) scans: Vec<Dependence>,
    pub(crate) tables: Vec<TableReport>,
}

/// The names that can change what one scan gives.
pub(crate) struct Dependence {
    /// The name of everything in its table.
    pub(crate) table: i64,
    /// The place of the values that it is narrowed to.
    pub(crate) set: Option<usize>,
    /// What it depends on if it is not narrowed, or the values are too many.
    pub(crate) whole: Vec<i64>,
}

/// The values of a followed column that a scan is narrowed to.
#[derive(PartialEq)]
pub(crate) struct ValueSet {
    pub(crate) values: Values,
    /// The column's type and collation, as they follow `::`.
    pub(crate) cast: String,
    pub(crate) seed: i64,
}

/// All texts are SQL, with names quoted.
#[derive(PartialEq)]
pub(crate) enum Values {
    /// Arguments and constants.
    Given { array: String },
    /// Those of `column` in the rows of `table` whose `key` is in an earlier `set`.
    Joined { table: String, column: String, key: String, set: usize },
}

/// How one statement's reads of one table are followed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableReport {
    /// The table's name. A partition goes by that of its partitioned table.
    pub table: String,
    /// Which writes end the value.
    pub following: Following,
    /// Why, and what would make it finer.
    pub reason: String,
}

/// Which writes to a table end a value that was read from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Following {
    /// Those to the rows that the statement looks up. A load that looks up more than 1,000 values,
    /// or joins to more than 200, is followed as a whole.
    ByRow,
    /// Every insert and delete, and updates of the columns that the statement uses.
    Whole,
    /// Its writes cannot be followed, so the value is not stored.
    NotAtAll,
}
