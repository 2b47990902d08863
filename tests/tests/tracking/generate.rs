//! Random schemas, queries and writes. Values are few, so that rows often meet.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::{Arg, IGNORING_CASE, Query};

const TABLES: [&str; 3] = ["t0", "t1", "t2"];
const COLUMNS: [&str; 7] = ["id", "a", "b", "d", "s", "e", "n"];
const NUMBERS: [&str; 4] = ["id", "a", "b", "d"];
const WORDS: [&str; 5] = ["ann", "Ann", "bob", "BOB", "eve"];
const MOODS: [&str; 3] = ["sad", "calm", "glad"];
const IDS: i32 = 8;

/// Some builds of PostgreSQL lack ICU. The operator is an `=` that no cast agrees with.
const TYPES: &str = "
    DO $$ BEGIN {ci}; EXCEPTION WHEN feature_not_supported THEN CREATE COLLATION ci (locale = 'C'); END $$;
    CREATE EXTENSION citext; CREATE DOMAIN small AS int CHECK (VALUE >= 0);
    CREATE TYPE mood AS ENUM ('sad', 'calm', 'glad');
    CREATE FUNCTION is_length(bigint, text) RETURNS boolean LANGUAGE plpgsql IMMUTABLE STRICT
        AS 'BEGIN RETURN $1 = length($2); END';
    CREATE OPERATOR = (function = is_length, leftarg = bigint, rightarg = text);";

const IN_EVERY_SCHEMA: &str = "
    CREATE INDEX ON t0 ((id + 1)) WHERE n = 0;
    CREATE TABLE words (id int PRIMARY KEY, s text COLLATE ci, digit text);
    INSERT INTO words VALUES (0, 'ANN', '5'), (1, 'Bob', '6');
    CREATE VIEW v0 AS SELECT * FROM t1 WHERE n IS DISTINCT FROM 1;
    CREATE VIEW v1 AS SELECT x.id, y.a, x.b, y.d, x.s, y.e, y.n FROM t2 x JOIN t0 y ON y.id = x.a";

/// To be run once the tables are tracked.
pub const LATER_COLUMN: &str = "ALTER TABLE t2 ADD later int";

/// `{T}` is a table or view, `{R}` a table, `{K}` a numeric column, `{O}` any column, `{?}` a number,
/// `{A}` an array of them and `{S}` a word. `{x}`, `{y}` and `{z}` are conditions on those aliases,
/// and `{X}`, `{Y}` and `{Z}` ones that narrow. `{P}` is a number that is always an argument.
const QUERIES: &[&str] = &[
    "SELECT * FROM {T} x WHERE {x}",
    "SELECT x.{O} FROM {T} x WHERE {x} AND {x}",
    "SELECT count(*), sum(x.{K}) FROM {T} x WHERE {x}",
    "SELECT x.{O} FROM {T} x WHERE {x} OR {x}",
    "SELECT x.{O} FROM {T} x WHERE {X} OR {X} AND {x}",
    // Joins.
    "SELECT x.{O}, y.{O} FROM {T} x JOIN {T} y ON y.{K} = x.{K} WHERE {x}",
    "SELECT x.{O}, y.{O} FROM {T} x JOIN {T} y ON y.s::text = x.s::text WHERE {x}",
    "SELECT x.{O}, y.{O} FROM {T} x LEFT JOIN {T} y ON y.{K} = x.{K} AND {y} WHERE {x}",
    "SELECT x.{O}, y.{O} FROM {T} x LEFT JOIN {T} y ON y.{K} = x.{K} AND {x} AND {y}",
    "SELECT x.{O}, y.{O} FROM {T} x LEFT JOIN {T} y ON {X} AND {Y}",
    "SELECT x.{O}, y.{O} FROM {T} x RIGHT JOIN {T} y ON y.{K} = x.{K} AND {x} WHERE {y}",
    "SELECT x.{O}, y.{O} FROM (SELECT * FROM {T} x WHERE {x}) x FULL JOIN {T} y ON y.{K} = x.{K}",
    "SELECT x.id, y.{O}, z.{O} FROM {T} x JOIN {T} y ON y.{K} = x.{K} JOIN {T} z ON z.{K} = y.{K} WHERE {z}",
    "SELECT x.id, z.{O} FROM {T} x LEFT JOIN ({T} y JOIN {T} z ON z.{K} = y.{K} AND {z}) ON y.{K} = x.{K} WHERE {x}",
    "SELECT x.{O} FROM {T} x WHERE EXISTS (SELECT FROM {T} y WHERE y.{K} = x.{K} AND {y})",
    "SELECT x.{O} FROM {T} x WHERE NOT EXISTS (SELECT FROM {T} y WHERE y.{K} = x.{K} AND {y})",
    "SELECT x.{O} FROM {R} x WHERE NOT EXISTS (SELECT FROM {R} y WHERE y.{K} = x.id AND {Y})",
    "SELECT x.{O} FROM {T} x WHERE {x} AND NOT EXISTS (SELECT FROM {T} y WHERE y.{K} = x.{K})",
    // Subqueries.
    "SELECT x.{O} FROM {T} x WHERE {x} AND x.{K} NOT IN (SELECT y.{K} FROM {T} y WHERE {y})",
    "SELECT x.id, (SELECT count(*) FROM {T} y WHERE y.{K} = x.{K}) FROM {T} x WHERE {x}",
    "SELECT (SELECT min(z.n) FROM {T} z WHERE {z}), x.{O} FROM {T} x WHERE x.{K} = (SELECT max(y.{K}) FROM {T} y WHERE {y})",
    "SELECT {SUBPLANS}, x.{O} FROM t0 x WHERE x.id = (SELECT {P} + 1)",
    "WITH c AS MATERIALIZED (SELECT x.{K} AS k FROM {T} x WHERE {x}) SELECT y.{O} FROM c JOIN {T} y ON y.{K} = c.k",
    "WITH RECURSIVE c AS (SELECT x.id, x.a FROM {T} x WHERE {x} UNION SELECT y.id, y.a FROM c JOIN {T} y ON y.id = c.a) TABLE c",
    "SELECT * FROM (SELECT x.id, rank() OVER (ORDER BY x.{K}) FROM {T} x) x WHERE x.id = {?}",
    "SELECT y.{O} FROM (SELECT * FROM {T} x WHERE {x} ORDER BY x.n, x.id LIMIT 2) x JOIN {T} y ON y.{K} = x.{K}",
    "SELECT y.{O} FROM (SELECT * FROM {T} x ORDER BY x.n, x.id LIMIT 2) x JOIN {T} y ON y.{K} = x.{K} WHERE {y}",
    "SELECT x.id FROM (SELECT * FROM t0 x ORDER BY x.n, x.id LIMIT 4) x JOIN t0 y ON y.id = x.id WHERE {Y}",
    "SELECT x.before FROM (SELECT id, sum(b) OVER () AS before FROM t0) x JOIN words y ON y.id = x.id WHERE y.id IN (0, 1)",
    "SELECT x.id, l.id FROM {T} x, LATERAL (SELECT y.id FROM {T} y WHERE y.{K} = x.{K} ORDER BY y.n, y.id LIMIT 1) l WHERE {x}",
    "SELECT to_jsonb(y) FROM (SELECT x.a, count(*) FROM {T} x WHERE {x} GROUP BY x.a) g JOIN {T} y ON y.{K} = g.a",
    // Unions, of which a plan prints the first branch.
    "SELECT x.{K} FROM {T} x WHERE {x} EXCEPT SELECT y.{K} FROM {T} y WHERE {y}",
    "SELECT y.{O} FROM (SELECT x.a AS k FROM {T} x WHERE {x} UNION ALL SELECT z.a FROM {T} z WHERE {z}) u JOIN {T} y ON y.{K} = u.k",
    "SELECT y FROM (SELECT x.a FROM t0 x WHERE {X} UNION ALL SELECT z.a FROM {R} z WHERE {Z}) u(k), LATERAL (SELECT * FROM {R} y WHERE y.id = k OFFSET 0) y",
    "SELECT y FROM (SELECT {P} UNION ALL SELECT z.a FROM {R} z WHERE {Z}) u(k), LATERAL (SELECT * FROM {R} y WHERE y.id = k OFFSET 0) y",
    "SELECT y FROM {R} y WHERE y.id IN (SELECT {?} UNION SELECT z.a FROM {R} z WHERE {Z})",
    "SELECT y FROM {R} x, LATERAL (SELECT x.a UNION ALL SELECT x.id + 1) u(k) JOIN {R} y ON y.id = k WHERE {X}",
    "SELECT x.id, (SELECT y FROM t0 y WHERE y.id = x.id) FROM t1 x WHERE x.id IN (1, 5, 6)",
    "SELECT k FROM (SELECT id FROM words WHERE id = 0 UNION ALL SELECT id FROM t1 WHERE id IN (5, 6)) u(k) \
     WHERE (SELECT n FROM t0 y WHERE y.id = k) > 0",
    // Columns that are used and not named.
    "SELECT to_jsonb(x) FROM {R} x",
    "SELECT to_jsonb(j) FROM (t0 JOIN (SELECT id AS k FROM {R} y) y ON k = id) j",
    "SELECT sum(c), sum(g) FROM (t0 CROSS JOIN (SELECT 1) one) j(p, q, c, r, u, v, g)",
    "SELECT count(*) FROM t0 x NATURAL JOIN t0 y",
    "SELECT * FROM {R} x",
    "TABLE {R}",
    "SELECT x.id, x.xmin::text FROM {R} x",
    "SELECT p FROM (SELECT * FROM t0) s(p, q, c) WHERE c NOT IN (SELECT y.id FROM t1 y WHERE y.id < 4)",
    "SELECT p FROM (SELECT * FROM t0) s(p, q, c, r, u, v, g) WHERE g = 0 AND p + 1 > 0",
    "SELECT q, c, r, g FROM {R} x(p, q, c, r, u, v, g)",
    "SELECT x.id, x.later FROM t2 x",
    "SELECT x.s FROM {R} x",
    "SELECT x.n FROM {R} x(a, id) WHERE x.id = {?}",
    // Equalities that are not the column's own.
    "SELECT x FROM {R} x WHERE x.s = {S}",
    "SELECT x FROM {R} x WHERE x.s = {S} COLLATE ci",
    "SELECT x FROM t0 x WHERE x.s = 'ANN' COLLATE ci",
    "SELECT x FROM {R} x WHERE x.s::varchar(1) = 'b'",
    "SELECT x FROM {R} x WHERE x.b = ({?})::text",
    "SELECT x FROM {R} x WHERE x.b = ANY (ARRAY['5', '6'])",
    "SELECT y FROM {R} x JOIN {R} y ON y.s = x.s WHERE {X}",
    "SELECT y FROM words x JOIN t0 y ON y.s = x.s WHERE x.id IN (0, 1)",
    "SELECT y FROM t0 x JOIN {R} y ON y.b = x.s::text WHERE {X}",
    "SELECT y FROM words x JOIN t0 y ON y.b = x.digit WHERE x.id IN (0, 1)",
    // More values than are followed by row.
    "SELECT x FROM {R} x WHERE x.id = ANY ({LONG})",
    "SELECT y FROM t0 x, LATERAL (SELECT * FROM {R} y WHERE y.id = x.a OFFSET 0) y WHERE x.id = ANY ({LONG})",
];

/// The first three narrow, if the column is followed.
const CONDITIONS: [&str; 14] = [
    "@.id = {?}",
    "@.id IN ({?}, {?})",
    "@.a = {?}",
    "@.{K} = {?}",
    "{?} = @.{K}",
    "@.{K} = ANY ({A})",
    "@.s = {S}",
    "@.s = {S} COLLATE ci",
    "@.{K}::text = ({?})::text",
    "@.e = '{M}'",
    "@.{K} IS NULL",
    "@.{K} > {?}",
    "@.{K} <> {?}",
    "@.n = 0",
];

pub struct Generator {
    random: StdRng,
    /// Chooses what a few seeds in a row must cover between them.
    seed: usize,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self { random: StdRng::seed_from_u64(seed), seed: seed as usize }
    }

    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices.choose(&mut self.random).unwrap()
    }

    fn number(&mut self) -> i32 {
        self.random.random_range(0..IDS)
    }

    pub fn chance(&mut self, share: f64) -> bool {
        self.random.random_bool(share)
    }

    pub fn schema(&mut self) -> String {
        let mut sql = TYPES.replace("{ci}", IGNORING_CASE);
        for (place, table) in TABLES.into_iter().enumerate() {
            let turn = (self.seed + place) % 4;
            let text = ["text", "text COLLATE ci", "varchar(9)", "citext"][turn];
            let reference = match place > 0 && self.chance(0.5) {
                true => "REFERENCES t0 ON UPDATE CASCADE ON DELETE",
                false => "",
            };
            let action =
                if reference.is_empty() { "" } else { self.pick(&["CASCADE", "SET NULL"]) };
            sql += &format!(
                "CREATE TABLE {table} (id int PRIMARY KEY, a int {reference} {action}, b bigint, d small, s {text}, e mood, n int)"
            );
            sql += &match turn {
                0 | 2 if place > 0 => format!(
                    " PARTITION BY RANGE (id); CREATE TABLE {table}_low PARTITION OF {table} FOR VALUES FROM (0) TO (4); \
                     CREATE TABLE {table}_rest PARTITION OF {table} DEFAULT;"
                ),
                // Its ids are its own, so that an order by id has no ties.
                3 if place == 2 => format!(
                    "; CREATE TABLE {table}_rest (PRIMARY KEY (id), CHECK (id >= {IDS})) INHERITS ({table}); \
                     ALTER TABLE {table} ADD CHECK (id <> {IDS}) NO INHERIT; \
                     INSERT INTO {table}_rest VALUES ({IDS}, 1, 1, 1, 'ann', 'sad', 0);"
                ),
                _ => ";".into(),
            };
            for index in ["(a)", "(b)", "(d, a)", "(s)", "(e)", "(b) WHERE n = 0"] {
                if self.chance(0.8) {
                    sql += &format!("CREATE INDEX ON {table} {index};");
                }
            }
        }
        sql + IN_EVERY_SCHEMA
    }

    /// One of each kind.
    pub fn queries(&mut self) -> Vec<Query> {
        let query = |template: &&str| {
            let mut arguments = Vec::new();
            Query(self.expand(template, &mut arguments), arguments)
        };
        QUERIES.iter().map(query).collect()
    }

    fn expand(&mut self, template: &str, arguments: &mut Vec<Arg>) -> String {
        let mut parts = template.split(['{', '}']);
        let mut sql = parts.next().unwrap().to_owned();
        while let (Some(hole), Some(rest)) = (parts.next(), parts.next()) {
            let mut bind = |argument| {
                arguments.push(argument);
                format!("${}", arguments.len())
            };
            sql += &match hole {
                "T" => self.pick(&["t0", "t0", "t1", "t1", "t2", "t2", "v0", "v1"]).into(),
                "R" => self.pick(&TABLES).into(),
                "K" => self.pick(&NUMBERS).into(),
                "O" => self.pick(&COLUMNS).into(),
                "M" => self.pick(&MOODS).into(),
                "?" if self.chance(0.3) => self.number().to_string(),
                // The name keeps sqlx from taking one prepared statement for both types.
                "?" if self.chance(0.3) => bind(Arg::Big(self.number().into())) + " /* big */",
                "?" | "P" => bind(Arg::Int(self.number())),
                "LONG" => bind(Arg::Ints((-1100..IDS).collect())),
                // So many that the next one's result has the number of the first argument.
                "SUBPLANS" => ["(SELECT 1)"; 101].join(" + "),
                "A" => bind(Arg::Ints(vec![self.number(), self.number()])),
                "S" if self.chance(0.5) => format!("'{}'", self.pick(&WORDS)),
                "S" => bind(Arg::Text(self.pick(&WORDS))),
                alias => {
                    let lower = alias.to_lowercase();
                    let choices = if alias == lower { &CONDITIONS } else { &CONDITIONS[..3] };
                    let condition = self.pick(choices).replace('@', &lower);
                    self.expand(&condition, arguments)
                }
            };
            sql += rest;
        }
        sql
    }

    fn value(&mut self, column: &str) -> String {
        match column {
            _ if column != "id" && self.chance(0.15) => "NULL".into(),
            "s" => format!("'{}'", self.pick(&WORDS)),
            "e" => format!("'{}'", self.pick(&MOODS)),
            "n" => (self.number() % 3).to_string(),
            _ => self.number().to_string(),
        }
    }

    pub fn insert(&mut self) -> String {
        let row = COLUMNS.map(|column| self.value(column));
        let conflict = self.pick(&["NOTHING", "UPDATE SET b = excluded.b, s = excluded.s"]);
        format!(
            "INSERT INTO {} VALUES ({}) ON CONFLICT (id) DO {conflict}",
            self.pick(&TABLES),
            row.join(", ")
        )
    }

    /// It may break a constraint, or name a partition that the schema lacks.
    pub fn write(&mut self) -> String {
        let table = self.pick(&["t0", "t0", "t0", "t1", "t1", "t2", "t2", "t1_low", "t2_rest"]);
        let filter = format!("{} = {}", self.pick(&["id", "id", "id", "a", "b"]), self.number());
        match self.random.random_range(0..100) {
            0 if self.chance(0.5) => format!("TRUNCATE {table} CASCADE"),
            0..2 => format!(
                "INSERT INTO {table} (id) SELECT generate_series(100, 1100); DELETE FROM {table} WHERE id >= 100; \
                 UPDATE {table} SET b = {}",
                self.number()
            ),
            2..14 => format!("DELETE FROM {table} WHERE {filter}"),
            14..34 => self.insert(),
            34..38 => format!("UPDATE t2 SET later = {} WHERE {filter}", self.number()),
            38..44 => format!(
                "UPDATE {table} SET s = CASE WHEN ascii(s) > 90 THEN initcap(s) ELSE lower(s) END"
            ),
            // It may move a row to another partition.
            44..52 => format!(
                "MERGE INTO {table} USING (VALUES ({}, {})) v(old, new) ON id = old \
                 WHEN MATCHED AND n = 2 THEN DELETE WHEN MATCHED THEN UPDATE SET id = new \
                 WHEN NOT MATCHED THEN INSERT (id, a) VALUES (old, new)",
                self.number(),
                self.number()
            ),
            _ => {
                let column = self.pick(&COLUMNS);
                format!("UPDATE {table} SET {column} = {} WHERE {filter}", self.value(column))
            }
        }
    }
}
