//! A plan's scans of tables, each with the equalities that a row must pass to matter.

use std::ops::Range;

use foldhash::HashSet;
use serde_json::Value;

use super::condition::{Equality, equalities};
use super::refusal::Refusal;
use super::words::Words;

const TABLE_SCANS: [&str; 6] =
    ["Seq Scan", "Index Scan", "Index Only Scan", "Bitmap Heap Scan", "Tid Scan", "Tid Range Scan"];
/// Above these, a column of any branch is printed as that of the first.
const UNIONS: [&str; 4] = ["Append", "Merge Append", "Recursive Union", "SetOp"];
/// The steps that read nothing but the steps below them and the calls that they print.
const OTHER_STEPS: [&str; 26] = [
    "Aggregate",
    "Bitmap Index Scan",
    "BitmapAnd",
    "BitmapOr",
    "CTE Scan",
    "Function Scan",
    "Gather",
    "Gather Merge",
    "Group",
    "Hash",
    "Hash Join",
    "Incremental Sort",
    "Limit",
    "Materialize",
    "Memoize",
    "Merge Join",
    "Nested Loop",
    "ProjectSet",
    "Result",
    "Sort",
    "Subquery Scan",
    "Table Function Scan",
    "Unique",
    "Values Scan",
    "WindowAgg",
    "WorkTable Scan",
];

pub(super) struct Scan {
    pub(super) schema: String,
    pub(super) table: String,
    pub(super) alias: String,
    pub(super) equalities: Vec<Equality>,
    /// The scans that can name its columns: those inside the nearest union around it.
    pub(super) visible_to: Option<Range<usize>>,
    is_in_subplan: bool,
    /// It is in a subplan inside a union. All branches may run that one subplan, and its conditions
    /// are printed with the arguments of the first.
    pub(super) is_shared: bool,
}

#[derive(Default)]
pub(super) struct Plan {
    pub(super) scans: Vec<Scan>,
    /// Of all its expressions.
    pub(super) words: Words,
    pub(super) indexes: HashSet<String>,
    /// Before version 17, the result of a subplan is printed as a parameter.
    pub(super) subplan_results: HashSet<usize>,
    /// Whether it runs a subquery for each row.
    pub(super) has_subplan: bool,
    /// The first step that keeps it from being followed.
    pub(super) refusal: Option<Refusal>,
}

impl Plan {
    pub(super) fn read(root: &Value) -> Self {
        let mut plan = Self::default();
        plan.visit(root);
        plan
    }

    /// Returns the scans of which each row that `node` gives has exactly one row.
    fn visit(&mut self, node: &Value) -> Vec<usize> {
        let text = |key: &str| node[key].as_str().unwrap_or_default();
        let kind = text("Node Type");
        self.note_step(kind);
        self.note_expressions(node);

        let first = self.scans.len();
        let (mut outer, mut inner) = (Vec::new(), Vec::new());
        for child in node["Plans"].as_array().into_iter().flatten() {
            let first_of_child = self.scans.len();
            let passed_on = self.visit(child);
            match child["Parent Relationship"].as_str() {
                Some("Outer") => outer = passed_on,
                Some("Inner") => inner = passed_on,
                Some("SubPlan") => {
                    self.has_subplan = true;
                    self.scans[first_of_child..].iter_mut().for_each(|it| it.is_in_subplan = true);
                }
                _ => {}
            }
        }

        if TABLE_SCANS.contains(&kind) {
            let conditions = ["Index Cond", "Recheck Cond", "Filter"];
            self.scans.push(Scan {
                schema: text("Schema").into(),
                table: text("Relation Name").into(),
                alias: text("Alias").into(),
                equalities: conditions.iter().flat_map(|key| equalities(text(key))).collect(),
                visible_to: None,
                is_in_subplan: false,
                is_shared: false,
            });
            return vec![self.scans.len() - 1];
        }
        if UNIONS.contains(&kind) {
            let inside = first..self.scans.len();
            for scan in &mut self.scans[first..] {
                scan.visible_to.get_or_insert(inside.clone());
                scan.is_shared |= scan.is_in_subplan;
            }
        }
        match kind {
            "Nested Loop" => self.join(text("Join Type"), text("Join Filter"), outer, inner),
            "Materialize" | "Memoize" => outer,
            _ => Vec::new(),
        }
    }

    /// An inner row that fails the join's condition never matters. Nor does an outer row without a
    /// partner, unless the join gives such rows.
    fn join(
        &mut self,
        kind: &str,
        filter: &str,
        outer: Vec<usize>,
        inner: Vec<usize>,
    ) -> Vec<usize> {
        if !["Inner", "Semi", "Left", "Anti"].contains(&kind) {
            return Vec::new();
        }
        let filter = equalities(filter);
        let mut needed_of_outer = filter.clone();
        for scan in &inner {
            let own = &mut self.scans[*scan].equalities;
            needed_of_outer.extend(own.iter().cloned());
            own.extend(filter.iter().cloned());
        }
        if kind == "Inner" || kind == "Semi" {
            for scan in &outer {
                let Scan { alias, equalities, .. } = &mut self.scans[*scan];
                equalities.extend(needed_of_outer.iter().filter(|it| it.names(alias)).cloned());
            }
        }
        if kind == "Inner" { [outer, inner].concat() } else { outer }
    }

    fn note_step(&mut self, kind: &str) {
        if TABLE_SCANS.contains(&kind) || UNIONS.contains(&kind) || OTHER_STEPS.contains(&kind) {
            return;
        }
        match kind {
            // This one goes before any other, since the caller must learn that it writes.
            "ModifyTable" => self.refusal = Some(Refusal::NotAQuery),
            "LockRows" => _ = self.refusal.get_or_insert(Refusal::LocksRows),
            _ => _ = self.refusal.get_or_insert(Refusal::UnknownStep(kind.into())),
        }
    }

    fn note_expressions(&mut self, node: &Value) {
        for (key, value) in node.as_object().into_iter().flatten() {
            let text = value.as_str().unwrap_or_default();
            match key.as_str() {
                "Index Name" => _ = self.indexes.insert(text.into()),
                // As in `InitPlan 1 (returns $0,$1)`.
                "Subplan Name" => {
                    let numbers = text.split(['$', ',', ')']).skip(1);
                    self.subplan_results.extend(numbers.flat_map(str::parse::<usize>));
                }
                "Plans" | "Alias" | "Schema" => {}
                _ if key.ends_with(" Name") => {}
                _ => self.note_words(value),
            }
        }
    }

    fn note_words(&mut self, value: &Value) {
        match value {
            Value::String(expression) => {
                if let Err(refusal) = self.words.add(expression) {
                    self.refusal.get_or_insert(refusal);
                }
            }
            Value::Array(parts) => parts.iter().for_each(|part| self.note_words(part)),
            Value::Object(parts) => parts.values().for_each(|part| self.note_words(part)),
            _ => {}
        }
    }
}
