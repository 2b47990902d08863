//! What `aftercommit.explain` returns.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::reading::Session;

#[derive(Deserialize)]
pub(crate) struct Explanation {
    pub(crate) server: String,
    pub(super) session: Session,
    pub(super) plan: serde_json::Value,
    /// The types of the arguments.
    pub(super) parameters: Vec<String>,
    /// All of the application's that the statement names, also through views.
    pub(super) relations: Vec<Relation>,
    /// Those that are not immutable, and whose names occur anywhere in it.
    pub(super) functions: Vec<Function>,
    /// All of the application's that are not immutable.
    pub(super) operators: Vec<String>,
    /// The results of the application's casts that are not immutable.
    pub(super) cast_types: Vec<String>,
    /// Words by which a statement can make unequal bytes compare as equal.
    pub(super) collating_words: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct Relation {
    pub(super) schema: String,
    pub(super) name: String,
    /// What users call it: for a partition, the partitioned table.
    pub(super) root: String,
    /// As `pg_class.relkind`.
    pub(super) kind: char,
    pub(super) has_row_security: bool,
    /// Of a view.
    pub(super) definition: Option<String>,
    /// `None` unless every write to it is logged.
    pub(super) layout: Option<Layout>,
    /// Definitions by name.
    pub(super) indexes: BTreeMap<String, String>,
    pub(super) columns: Vec<Column>,
}

impl Relation {
    pub(super) fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }
}

#[derive(Deserialize)]
pub(super) struct Column {
    pub(super) name: String,
    type_name: String,
    /// As SQL spells it, without domains and lengths.
    pub(super) base_type: String,
    pub(super) collation: Option<Collation>,
    pub(super) is_unique: bool,
    pub(super) is_indexed: bool,
    pub(super) is_virtual: bool,
    /// Through a view, a statement can read what its role cannot.
    pub(super) is_readable: bool,
}

#[derive(Deserialize, PartialEq)]
pub(super) struct Collation {
    /// Quoted, with its schema.
    pub(super) name: String,
    pub(super) is_deterministic: bool,
}

#[derive(Deserialize)]
pub(super) struct Function {
    pub(super) name: String,
    pub(super) is_built_in: bool,
    pub(super) is_volatile: bool,
}

/// What a table's installed trigger logs. `sql/schema.sql` lists the names.
#[derive(Deserialize)]
pub(super) struct Layout {
    pub(super) table: i64,
    columns: Vec<String>,
    /// Of those columns. `None` for a table without any.
    types: Option<Vec<String>>,
    /// With the collations that they are hashed under.
    followed: BTreeMap<String, Option<String>>,
}

impl Layout {
    pub(super) fn inserts_and_deletes(&self) -> i64 {
        self.table + 1
    }

    pub(super) fn updates(&self) -> i64 {
        self.table + 2
    }

    /// `None` for a column that is newer than the trigger or has another type by now, so that the
    /// trigger may not notice its changes.
    pub(super) fn updates_of(&self, column: &Column) -> Option<i64> {
        let place = self.place_of(column)?;
        (self.types.as_ref()?.get(place)? == &column.type_name).then(|| self.number_at(place))
    }

    /// What the column's values are hashed with, if they are.
    pub(super) fn seed_of(&self, column: &Column) -> Option<i64> {
        let hashed_under = self.followed.get(&column.name)?.as_ref();
        let collation = column.collation.as_ref().map(|collation| &collation.name);
        let place = self.place_of(column).filter(|_| hashed_under == collation)?;
        Some(self.number_at(place))
    }

    fn place_of(&self, column: &Column) -> Option<usize> {
        self.columns.iter().position(|known| *known == column.name)
    }

    fn number_at(&self, place: usize) -> i64 {
        self.table + 3 + place as i64
    }
}
