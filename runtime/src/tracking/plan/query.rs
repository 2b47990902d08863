//! A statement from its text to its [`Reading`].

use sqlparser::tokenizer::{Location, Token, TokenWithSpan};

use super::catalog::Explanation;
use super::narrow::{Narrower, Narrowing, PARAMETER_SHIFT, TableScan};
use super::purity::{Calls, check_relations, check_words};
use super::reading::{Dependence, Following, Reading, TableReport};
use super::refusal::Refusal;
use super::scans::{Plan, Scan};
use super::words::{Words, is_keyword, quoted, tokens};

const SYSTEM_COLUMNS: [&str; 6] = ["ctid", "xmin", "xmax", "cmin", "cmax", "tableoid"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    Reads,
    MayWrite,
    MayChangeSchema,
}

/// One statement that begins like a query.
pub(crate) struct Query {
    /// With its parameters' numbers shifted.
    sql: String,
}

/// SQL for an array of the types of a statement's arguments.
pub(crate) fn parameter_types(count: usize) -> String {
    let types: Vec<_> = (1..=count).map(|n| format!("pg_catalog.pg_typeof(${n})")).collect();
    format!("ARRAY[{}]::regtype[]", types.join(", "))
}

impl Query {
    pub(crate) fn new(sql: &str) -> Result<Self, (Effect, Refusal)> {
        let tokens = tokens(sql).map_err(|refusal| (Effect::MayWrite, refusal))?;
        let mut statements = tokens.split(|it| it.token == Token::SemiColon);
        let first = statements.next().unwrap_or_default();
        let start = first.iter().map(|it| &it.token).find(|token| **token != Token::LParen);
        let starts_with = |words: [&str; 4]| {
            words.iter().any(|word| start.is_some_and(|it| is_keyword(it, word)))
        };
        // Explaining a text with a second statement in it would run that one.
        if statements.any(|further| !further.is_empty()) {
            Err((Effect::MayChangeSchema, Refusal::NotAQuery))
        } else if starts_with(["select", "with", "values", "table"]) {
            Ok(Self { sql: shift_parameters(sql, &tokens) })
        } else if starts_with(["insert", "update", "delete", "merge"]) {
            Err((Effect::MayWrite, Refusal::NotAQuery))
        } else {
            Err((Effect::MayChangeSchema, Refusal::NotAQuery))
        }
    }

    /// The statement that gives its [`Explanation`], with the same arguments.
    pub(crate) fn explain_sql(&self, parameters: usize) -> String {
        let text = self.sql.replace('\\', "\\\\").replace('\'', "''");
        let types = parameter_types(parameters);
        format!("SELECT aftercommit.explain(E'{text}', {types}, {PARAMETER_SHIFT})")
    }

    pub(crate) fn analyse(&self, explanation: Explanation) -> (Effect, Result<Reading, Refusal>) {
        let plan = Plan::read(&explanation.plan);
        let mut text = Words::default();
        let views = explanation.relations.iter().flat_map(|relation| &relation.definition);
        for sql in views.chain([&self.sql]).chain(&explanation.parameters) {
            if let Err(refusal) = text.add(sql) {
                return (Effect::MayWrite, Err(refusal));
            }
        }
        let calls = Calls::find(&explanation, &text, &plan.words);
        let only_reads = plan.refusal.is_none() && !calls.may_write();
        let reading = check_relations(&explanation)
            .and(plan.refusal.clone().map_or(Ok(()), Err))
            .and(calls.check())
            .and(check_words(&text, &plan.words))
            .and_then(|()| read(&explanation, &plan, &text));
        (if only_reads { Effect::Reads } else { Effect::MayWrite }, reading)
    }
}

fn shift_parameters(sql: &str, tokens: &[TokenWithSpan]) -> String {
    let number = |token: &TokenWithSpan| match &token.token {
        Token::Placeholder(text) => {
            Some((token.span, text.strip_prefix('$')?.parse::<u16>().ok()?))
        }
        _ => None,
    };
    let mut parameters = tokens.iter().filter_map(number).peekable();
    let mut shifted = String::with_capacity(sql.len());
    let mut at = Location::new(1, 1);
    let mut skip_until = at;
    for letter in sql.chars() {
        if let Some((span, number)) = parameters.next_if(|(span, _)| span.start == at) {
            shifted += &format!("${}", usize::from(number) + PARAMETER_SHIFT);
            skip_until = span.end;
        }
        if at >= skip_until {
            shifted.push(letter);
        }
        at = match letter {
            '\n' => Location::new(at.line + 1, 1),
            _ => Location::new(at.line, at.column + 1),
        };
    }
    shifted
}

fn read(explanation: &Explanation, plan: &Plan, text: &Words) -> Result<Reading, Refusal> {
    let scans = plan.scans.iter().map(|scan| table_scan(scan, explanation, text));
    let scans = scans.collect::<Result<Vec<_>, _>>()?;
    let may_collate = explanation.collating_words.iter().any(|word| text.names.contains(word));
    let (narrowings, sets) = Narrower { explanation, plan, scans: &scans, may_collate }.narrow();

    let session = explanation.session.clone();
    let mut reading = Reading { session, sets, scans: Vec::new(), tables: Vec::new() };
    for (scan, narrowing) in scans.iter().zip(narrowings) {
        let mut whole = updates_that_matter(scan, plan, text)?;
        whole.push(scan.layout.inserts_and_deletes());
        let set = narrowing.map(|narrowing| narrowing.set);
        reading.scans.push(Dependence { table: scan.layout.table, set, whole });
        let report = report_on(scan, narrowing, &scans);
        if !reading.tables.contains(&report) {
            reading.tables.push(report);
        }
    }
    Ok(reading)
}

fn table_scan<'a>(
    scan: &'a Scan,
    explanation: &'a Explanation,
    text: &Words,
) -> Result<TableScan<'a>, Refusal> {
    let mut relations = explanation.relations.iter();
    let Some(relation) = relations.find(|it| it.schema == scan.schema && it.name == scan.table)
    else {
        return Err(Refusal::NotATable(
            scan.table.clone(),
            "not a lasting table of the application",
        ));
    };
    let layout =
        relation.layout.as_ref().ok_or_else(|| Refusal::NoTriggers(relation.root.clone()))?;
    // As in `FROM books b(id, title)`. A plan adds `_1` to an alias that it has used.
    let is_alias = |name: &String| match scan.alias.strip_prefix(name.as_str()) {
        Some(rest) => rest.chars().all(|letter| letter == '_' || letter.is_ascii_digit()),
        None => false,
    };
    Ok(TableScan { scan, relation, layout, is_renamed: text.called.iter().any(is_alias) })
}

/// The names of the updates that can change what a scan gives, if it is not narrowed.
fn updates_that_matter(scan: &TableScan, plan: &Plan, text: &Words) -> Result<Vec<i64>, Refusal> {
    let TableScan { relation, layout, .. } = scan;
    let uses_whole_row = plan.words.has_wildcard
        || SYSTEM_COLUMNS.iter().any(|column| plan.words.names.contains(*column));
    if uses_whole_row || scan.is_renamed || plan.has_subplan && may_test_subquery(text) {
        return Ok(vec![layout.updates()]);
    }
    // A plan leaves out the condition of a partial index.
    let mut indexes = Words::default();
    for (name, definition) in &relation.indexes {
        if plan.indexes.contains(name) {
            indexes.add(definition)?;
        }
    }
    // A scan often prints all columns, used or not. Unless the text can use a column without
    // naming it, it tells which are used.
    let names_all_it_uses = !text.has_wildcard
        && !text.may_rename_columns
        && !text.bare.contains("natural")
        && !text.bare.contains("table")
        && !plan.words.called.contains("row")
        && !relation.columns.iter().any(|column| column.is_virtual);

    let mut names = Vec::new();
    for column in &relation.columns {
        let is_used = indexes.names.contains(&column.name)
            || text.names.contains(&column.name)
            || !names_all_it_uses && plan.words.names.contains(&column.name);
        if is_used {
            names.push(layout.updates_of(column).unwrap_or(layout.updates()));
        }
    }
    Ok(names)
}

/// As in `a NOT IN (SELECT ..)` or `(a, b) = (SELECT ..)`. Before version 17, a plan does not print
/// the left side of those.
fn may_test_subquery(text: &Words) -> bool {
    let compares_rows = |operator| text.symbols.contains(&format!("){operator}("));
    ["in", "any", "all", "some"].iter().any(|word| text.bare.contains(*word))
        || ["=", "<>", "<", ">", "<=", ">="].iter().any(compares_rows)
}

fn report_on(scan: &TableScan, narrowing: Option<Narrowing>, scans: &[TableScan]) -> TableReport {
    let table = scan.relation.root.clone();
    if let Some(Narrowing { column, joined_from, .. }) = narrowing {
        let mut reason = format!("by {}", quoted(&column.name));
        if let Some(outer) = joined_from {
            reason += &format!(", joined from {}", scans[outer].relation.root);
        }
        return TableReport { table, following: Following::ByRow, reason };
    }
    let sides = scan.scan.equalities.iter().flat_map(|it| [&it.left, &it.right]);
    let own = sides.filter_map(|side| side.column()).filter(|(alias, _)| *alias == scan.scan.alias);
    let compared: Vec<_> = own.filter_map(|(_, name)| scan.relation.column(name)).collect();
    let unfollowed = compared.iter().find(|column| scan.layout.seed_of(column).is_none());
    let reason = match (unfollowed, compared.first()) {
        _ if scan.is_renamed => "its alias renames its columns".into(),
        _ if scan.scan.is_shared => {
            "its subquery runs for each partition, or each branch of a union".into()
        }
        (Some(column), _) => format!(
            "{} is not followed; {}run `SELECT aftercommit.track('{}')`",
            quoted(&column.name),
            if column.is_indexed { "" } else { "give it an index and " },
            table.replace('\'', "''")
        ),
        (None, Some(column)) => format!(
            "{} is compared with rows that are not narrowed, or under another type or collation",
            quoted(&column.name)
        ),
        (None, None) => {
            "no column is compared by `=` with an argument, a constant or a join".into()
        }
    };
    TableReport { table, following: Following::Whole, reason }
}
