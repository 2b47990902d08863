//! Chooses for each scan one equality whose values name all the rows that can matter to it.

use super::catalog::{Column, Explanation, Layout, Relation};
use super::condition::{Equality, Operand};
use super::reading::{ValueSet, Values};
use super::scans::{Plan, Scan};
use super::words::quoted;

/// Parameters are explained under numbers this much higher, above those of a plan's subplans.
pub(super) const PARAMETER_SHIFT: usize = 100;

/// A scan of a tracked table.
pub(super) struct TableScan<'a> {
    pub(super) scan: &'a Scan,
    pub(super) relation: &'a Relation,
    pub(super) layout: &'a Layout,
    /// The statement may have given its columns other names, which the plan then prints.
    pub(super) is_renamed: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Narrowing<'a> {
    pub(super) column: &'a Column,
    pub(super) set: usize,
    /// The scan that the values come from.
    pub(super) joined_from: Option<usize>,
}

pub(super) struct Narrower<'a> {
    pub(super) explanation: &'a Explanation,
    pub(super) plan: &'a Plan,
    pub(super) scans: &'a [TableScan<'a>],
    /// A comparison of strings may be under another collation than its column's. A plan does not
    /// always show that.
    pub(super) may_collate: bool,
}

/// An equality that narrows a scan, once any scan that it is joined from is narrowed.
struct Candidate<'a> {
    scan: usize,
    column: &'a Column,
    seed: i64,
    other: Other<'a>,
}

enum Other<'a> {
    Given { array: String },
    Column { scan: usize, column: &'a Column },
}

impl Candidate<'_> {
    /// The lowest is likely to have the fewest rows.
    fn rank(&self) -> (bool, u8) {
        let kind = match &self.other {
            Other::Given { array } if array.contains('$') => 0,
            Other::Column { .. } => 1,
            Other::Given { .. } => 2,
        };
        (!self.column.is_unique, kind)
    }
}

/// Types of one family have one equality and one hash function.
fn family(type_name: &str) -> &str {
    match type_name {
        "smallint" | "integer" => "bigint",
        "character varying" => "text",
        other => other,
    }
}

impl<'a> Narrower<'a> {
    /// Gives each scan's narrowing, and the sets of values that those refer to.
    pub(super) fn narrow(&self) -> (Vec<Option<Narrowing<'a>>>, Vec<ValueSet>) {
        let mut candidates = Vec::new();
        for (place, scan) in self.scans.iter().enumerate().filter(|(_, it)| !it.scan.is_shared) {
            for Equality { left, right, is_any } in &scan.scan.equalities {
                candidates.extend(self.candidate(place, left, right, *is_any));
                if !is_any {
                    candidates.extend(self.candidate(place, right, left, false));
                }
            }
        }
        candidates.sort_by_key(Candidate::rank);

        let mut narrowings = vec![None; self.scans.len()];
        let mut sets = Vec::new();
        while let Some((candidate, values)) =
            candidates.iter().find_map(|it| Some((it, self.values_of(it, &narrowings)?)))
        {
            let Candidate { scan, column, seed, ref other } = *candidate;
            let mut cast = family(&column.base_type).to_owned();
            if let Some(collation) = &column.collation {
                cast = format!("{cast} COLLATE {}", collation.name);
            }
            let new = ValueSet { values, cast, seed };
            // The partitions of a table share one set.
            let set = sets.iter().position(|known| *known == new).unwrap_or(sets.len());
            if set == sets.len() {
                sets.push(new);
            }
            let joined_from = match other {
                Other::Column { scan, .. } => Some(*scan),
                Other::Given { .. } => None,
            };
            narrowings[scan] = Some(Narrowing { column, set, joined_from });
        }
        (narrowings, sets)
    }

    /// `None` if its scan is narrowed already, or the one that it is joined from is not.
    fn values_of(&self, candidate: &Candidate, narrowings: &[Option<Narrowing>]) -> Option<Values> {
        if narrowings[candidate.scan].is_some() {
            return None;
        }
        match &candidate.other {
            Other::Given { array } => Some(Values::Given { array: array.clone() }),
            Other::Column { scan, column } => {
                let outer = narrowings[*scan].filter(|outer| outer.column.is_readable)?;
                let Relation { schema, name, .. } = self.scans[*scan].relation;
                Some(Values::Joined {
                    table: format!("{}.{}", quoted(schema), quoted(name)),
                    column: quoted(&column.name),
                    key: quoted(&outer.column.name),
                    set: outer.set,
                })
            }
        }
    }

    fn candidate(
        &self,
        place: usize,
        own: &Operand,
        other: &Operand,
        is_any: bool,
    ) -> Option<Candidate<'a>> {
        let (scan, column) = self.column(own).filter(|(scan, _)| *scan == place)?;
        let seed = self.scans[scan].layout.seed_of(column)?;
        if self.may_collate && column.collation.is_some() {
            return None;
        }
        let wanted = family(&column.base_type);
        let other = if is_any {
            Other::Given { array: self.array(other, wanted)? }
        } else if let Some((outer, outer_column)) = self.column(other) {
            let visible_to = &self.scans[outer].scan.visible_to;
            let is_usable = visible_to.as_ref().is_none_or(|scans| scans.contains(&place))
                && outer_column.is_readable
                && family(&outer_column.base_type) == wanted
                && compare_alike(column, outer_column);
            is_usable.then_some(Other::Column { scan: outer, column: outer_column })?
        } else {
            Other::Given { array: format!("ARRAY[{}]", self.value(other, wanted)?) }
        };
        Some(Candidate { scan, column, seed, other })
    }

    /// The scan and column that `operand` is, if no cast on it changes its equality.
    fn column(&self, operand: &Operand) -> Option<(usize, &'a Column)> {
        match operand {
            Operand::Column { alias, name } => {
                let place = self.scans.iter().position(|scan| scan.scan.alias == *alias)?;
                let scan = Some(&self.scans[place]).filter(|scan| !scan.is_renamed)?;
                Some((place, scan.relation.column(name)?))
            }
            Operand::Cast { operand, to } => {
                self.column(operand).filter(|(_, column)| family(&column.base_type) == family(to))
            }
            _ => None,
        }
    }

    /// SQL for a parameter or constant whose type is of the `wanted` family.
    fn value(&self, operand: &Operand, wanted: &str) -> Option<String> {
        let (sql, type_name) = self.typed(operand)?;
        (family(type_name) == wanted).then_some(sql)
    }

    /// SQL for an array of such values.
    fn array(&self, operand: &Operand, wanted: &str) -> Option<String> {
        let fits = |type_name: &str| type_name.strip_suffix("[]").map(family) == Some(wanted);
        match operand {
            Operand::Array(elements) => {
                let values = elements.iter().map(|element| self.value(element, wanted));
                Some(format!("ARRAY[{}]", values.collect::<Option<Vec<_>>>()?.join(", ")))
            }
            Operand::Cast { operand, to } if matches!(**operand, Operand::Array(_)) => {
                self.array(operand, wanted).filter(|_| fits(to))
            }
            _ => self.typed(operand).filter(|(_, type_name)| fits(type_name)).map(|(sql, _)| sql),
        }
    }

    /// SQL for a parameter or constant, and its type.
    fn typed<'o>(&'o self, operand: &'o Operand) -> Option<(String, &'o str)> {
        match operand {
            Operand::Parameter(number) if !self.plan.subplan_results.contains(number) => {
                let number = number.checked_sub(PARAMETER_SHIFT)?;
                Some((
                    format!("${number}"),
                    self.explanation.parameters.get(number.checked_sub(1)?)?,
                ))
            }
            Operand::Integer(digits) => Some((digits.clone(), "integer")),
            Operand::Decimal(digits) => Some((digits.clone(), "numeric")),
            Operand::Cast { operand, to } => {
                let inner = match &**operand {
                    Operand::Literal(text) => text.clone(),
                    Operand::Cast { .. } => return None,
                    other => self.typed(other)?.0,
                };
                Some((format!("{inner}::{to}"), to))
            }
            _ => None,
        }
    }
}

/// In `a.name = b.name` either column's collation can win. All deterministic ones compare bytes.
fn compare_alike(one: &Column, other: &Column) -> bool {
    let by_bytes = |column: &Column| column.collation.as_ref().is_none_or(|it| it.is_deterministic);
    one.collation == other.collation || by_bytes(one) && by_bytes(other)
}
