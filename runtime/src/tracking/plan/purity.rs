//! Whether a statement's result can change without a write to a tracked table.

use super::catalog::{Explanation, Function};
use super::refusal::Refusal;
use super::words::Words;

/// Keywords that are calls, and types whose values are read from the catalog.
const UNREPEATABLE_WORDS: &str = "current_catalog current_date current_role current_schema \
    current_time current_timestamp current_user localtime localtimestamp session_user system_user \
    user regclass regcollation regnamespace regoper regoperator regproc regprocedure regrole regtype";

/// The parser turns these into constants if they stand for a date or a time.
const CLOCK_STRINGS: [&str; 4] = ["now", "today", "tomorrow", "yesterday"];
const TIME_TYPES: [&str; 3] = ["date", "time", "timestamp"];

/// Built-in functions that are not immutable only because they format or convert, by settings such
/// as the time zone. Values end when those change.
const FORMATTING_FUNCTIONS: &str = "array_to_json array_to_string concat concat_ws convert \
    convert_from convert_to date date_add date_part date_subtract date_trunc enum_first enum_last \
    enum_range extract format generate_series json_agg json_agg_strict json_build_array \
    json_build_object json_object_agg json_populate_record json_populate_recordset json_to_record \
    json_to_recordset json_to_tsvector jsonb_agg jsonb_agg_strict jsonb_build_array \
    jsonb_build_object jsonb_object_agg jsonb_populate_record jsonb_populate_recordset \
    jsonb_to_record jsonb_to_recordset jsonb_to_tsvector length make_timestamptz money numeric \
    overlaps phraseto_tsquery plainto_tsquery quote_literal quote_nullable row_to_json time \
    timestamp timestamptz timetz timezone to_char to_date to_json to_jsonb to_number to_timestamp \
    to_tsquery to_tsvector ts_headline websearch_to_tsquery";

/// What a statement calls that is not immutable. A plan omits the calls in `LIMIT` and in a `VALUES`
/// of several rows, and a text omits those that PostgreSQL adds, so both are searched.
pub(super) struct Calls<'a> {
    functions: Vec<&'a Function>,
    /// An operator, or the type of a cast.
    other: Option<&'a String>,
}

impl<'a> Calls<'a> {
    pub(super) fn find(explanation: &'a Explanation, text: &Words, plan: &Words) -> Self {
        let is_called = |function: &&Function| {
            text.called.contains(&function.name) || plan.called.contains(&function.name)
        };
        let has_operator = |name: &&String| text.symbols.contains(*name);
        let has_type = |name: &&String| text.names.contains(*name) || plan.names.contains(*name);
        let operator = explanation.operators.iter().find(has_operator);
        Self {
            functions: explanation.functions.iter().filter(is_called).collect(),
            other: operator.or_else(|| explanation.cast_types.iter().find(has_type)),
        }
    }

    /// A stable function of the application's can call one that writes.
    pub(super) fn may_write(&self) -> bool {
        self.other.is_some()
            || self.functions.iter().any(|function| function.is_volatile || !function.is_built_in)
    }

    pub(super) fn check(&self) -> Result<(), Refusal> {
        for Function { name, is_built_in, .. } in &self.functions {
            if !is_built_in {
                return Err(Refusal::MayReadTables(format!("{name}()")));
            }
            if !FORMATTING_FUNCTIONS.split(' ').any(|allowed| allowed == name) {
                return Err(Refusal::Unrepeatable(format!("{name}()")));
            }
        }
        self.other.map_or(Ok(()), |name| Err(Refusal::MayReadTables(name.clone())))
    }
}

pub(super) fn check_words(text: &Words, plan: &Words) -> Result<(), Refusal> {
    if let Some(word) = UNREPEATABLE_WORDS.split(' ').find(|word| text.bare.contains(*word)) {
        return Err(Refusal::Unrepeatable(word.into()));
    }
    // A call in `LIMIT` or `VALUES` shows its type in the text alone.
    let has_times = TIME_TYPES.iter().any(|name| plan.bare.contains(*name))
        || text.names.iter().any(|name| TIME_TYPES.iter().any(|start| name.starts_with(start)));
    match CLOCK_STRINGS.iter().find(|word| text.in_strings.contains(**word)) {
        Some(word) if has_times => Err(Refusal::Unrepeatable(format!("'{word}'"))),
        _ => Ok(()),
    }
}

pub(super) fn check_relations(explanation: &Explanation) -> Result<(), Refusal> {
    for relation in &explanation.relations {
        let name = || relation.root.clone();
        match relation.kind {
            _ if relation.has_row_security => return Err(Refusal::RowSecurity(name())),
            'r' | 'p' | 'v' => {}
            'm' => return Err(Refusal::NotATable(name(), "a materialized view")),
            'f' => return Err(Refusal::NotATable(name(), "or has a foreign table")),
            _ => return Err(Refusal::NotATable(name(), "not a table")),
        }
    }
    Ok(())
}
