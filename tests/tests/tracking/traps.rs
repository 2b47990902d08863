//! Where a plan, or the obvious trigger, would mislead.

use aftercommit::tracking::Following;

use crate::support::{App, BLOG, IGNORING_CASE, as_role, connect, execute, query, scalar};

#[tokio::test]
async fn the_condition_of_a_partial_index_counts_as_used() {
    let app =
        App::new(&format!("{BLOG}; CREATE INDEX ON articles (lower(title)) WHERE views = 0")).await;
    let unread = query("SELECT count(*) FROM articles WHERE views = 0 AND lower(title) > 'a'");
    app.follows(&unread, "UPDATE articles SET views = 1 WHERE id = 1").await;
    app.write("CREATE INDEX ON comments (id) WHERE body = 'first'").await;
    let first = query("SELECT id FROM comments WHERE body = 'first'");
    app.follows(&first, "UPDATE comments SET body = '' WHERE id = 1").await;
}

#[tokio::test]
async fn a_whole_row_or_a_system_column_uses_every_column() {
    let app = App::new(BLOG).await;
    for sql in [
        "SELECT to_jsonb(a) FROM articles a",
        "SELECT to_jsonb(j) FROM (articles JOIN (SELECT id AS uid FROM users) u ON uid = author) j",
        "SELECT xmin::text FROM articles",
        "SELECT * FROM articles",
        "TABLE articles",
        "SELECT sum(e) FROM (articles CROSS JOIN users) j(a, b, c, d, e)",
        "SELECT sum(e) FROM (SELECT * FROM articles) s(a, b, c, d, e)",
    ] {
        app.follows(&query(sql), "UPDATE articles SET views = views + 1 WHERE id = 1").await;
    }
}

#[tokio::test]
async fn a_join_to_a_union_is_not_narrowed_by_its_first_branch() {
    let app = App::new(BLOG).await;
    let both = query(
        "SELECT u.name FROM (SELECT author FROM articles WHERE id = 1 \
         UNION ALL SELECT article FROM comments WHERE id = 2) s JOIN users u ON u.id = s.author",
    );
    app.follows(&both, "UPDATE users SET name = 'Bob' WHERE id = 2").await;
    let chain = query(
        "WITH RECURSIVE r AS (SELECT id FROM articles WHERE id = 1 UNION SELECT id + 1 FROM r WHERE id < 2) \
         SELECT u.name FROM r JOIN users u ON u.id = r.id",
    );
    app.follows(&chain, "UPDATE users SET name = 'Robert' WHERE id = 2").await;
}

#[tokio::test]
async fn nor_by_a_first_branch_that_is_an_argument_a_constant_or_an_outer_column() {
    let app = App::new(BLOG).await;
    let second = "SELECT author FROM articles WHERE slug = 'two'";
    let join = |first: &str, second: &str, column: &str| {
        query(&format!(
            "SELECT bio FROM ({first} UNION ALL {second}) s(k) JOIN users ON {column} = k"
        ))
    };
    for read in [
        query(&format!("SELECT bio FROM users WHERE id IN (SELECT $1 UNION {second})")).int(1),
        join("SELECT $1", second, "id").int(1),
        join("SELECT 1", second, "id"),
        join("SELECT $1::varchar", "SELECT 'bob'::varchar FROM articles WHERE id = 2", "name")
            .text("ann"),
        query(
            "SELECT u.bio FROM articles a, LATERAL (SELECT a.author UNION ALL SELECT a.id + 1) p(k) \
             JOIN users u ON u.id = p.k WHERE a.id = 1",
        ),
    ] {
        app.follows(&read, "UPDATE users SET bio = bio || '.' WHERE id = 2").await;
    }
}

/// The branches share one subplan, which a plan prints with the arguments of the first.
#[tokio::test]
async fn nor_is_a_subquery_that_runs_for_each_branch_or_partition() {
    let app = App::new(&format!(
        "{BLOG}; CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); \
         CREATE TABLE one PARTITION OF p FOR VALUES IN (1); CREATE TABLE two PARTITION OF p FOR VALUES IN (2); \
         INSERT INTO p VALUES (1), (2)"
    ))
    .await;
    let is_even = "(SELECT length(bio) FROM users WHERE id = k) % 2 = 0";
    let second = "SELECT author FROM articles WHERE slug = 'two'";
    for read in [
        query("SELECT (SELECT bio FROM users u WHERE u.id = p.id) FROM p WHERE id IN (1, 2)"),
        query(&format!("SELECT k FROM (SELECT $1 UNION ALL {second}) s(k) WHERE {is_even}")).int(1),
        query(&format!(
            "SELECT k FROM (SELECT id FROM comments WHERE id = 1 UNION ALL {second}) s(k) WHERE {is_even}"
        )),
    ] {
        app.follows(&read, "UPDATE users SET bio = bio || '.' WHERE id = 2").await;
    }
}

#[tokio::test]
async fn a_row_that_merge_moves_to_another_partition_is_seen() {
    let app = App::new(
        "CREATE TABLE p (id int PRIMARY KEY, n int) PARTITION BY RANGE (id); \
         CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10); \
         CREATE TABLE high PARTITION OF p FOR VALUES FROM (10) TO (20); \
         INSERT INTO p VALUES (1, 0), (3, 0), (11, 0)",
    )
    .await;
    let moved = query("SELECT n FROM p WHERE id = $1").int(2);
    app.survives(&moved, "DELETE FROM p WHERE id = 3").await;
    app.survives(&moved, "UPDATE p SET n = 1 WHERE id = 1").await;
    let has_merge = "current_setting('server_version_num')::int >= 150000";
    let write = if scalar(&app.plain, has_merge).await == "true" {
        "MERGE INTO p USING (VALUES (11, 2), (1, 4)) s(a, b) ON id = a WHEN MATCHED THEN UPDATE SET id = b"
    } else {
        "UPDATE p SET id = 2 WHERE id = 11"
    };
    app.follows(&moved, write).await;
}

#[tokio::test]
async fn the_result_of_a_subplan_is_no_parameter() {
    let app = App::new(BLOG).await;
    let read = query(
        "SELECT (SELECT title FROM articles WHERE id = $1), name FROM users \
         WHERE id = (SELECT author FROM articles WHERE slug = 'two')",
    );
    app.follows(&read.int(1), "UPDATE users SET name = 'Bob' WHERE id = 2").await;
}

/// Before version 17 a plan prints only `NOT (hashed SubPlan 1)`.
#[tokio::test]
async fn a_column_that_is_tested_against_a_subplan_counts_as_used() {
    let app = App::new(BLOG).await;
    for sql in [
        "SELECT title FROM articles WHERE views NOT IN (SELECT id FROM users WHERE id = 1)",
        "SELECT d FROM (SELECT * FROM articles) s(a, b, c, d, e) WHERE e NOT IN (SELECT id FROM users WHERE id = 1)",
    ] {
        app.follows(&query(sql), "UPDATE articles SET views = 1 - views").await;
    }
}

#[tokio::test]
async fn a_column_has_changed_if_its_bytes_have() {
    let app = App::new(
        "CREATE EXTENSION citext; CREATE TABLE t (name citext UNIQUE, doc json, price numeric); \
         INSERT INTO t VALUES ('ann', '{}', 1.0)",
    )
    .await;
    app.follows(&query("SELECT name FROM t"), "UPDATE t SET name = 'Ann'").await;
    app.follows(&query("SELECT doc FROM t"), "UPDATE t SET doc = '{ }'").await;
    app.follows(&query("SELECT price FROM t"), "UPDATE t SET price = 1.00").await;
    app.survives(&query("SELECT doc FROM t"), "UPDATE t SET price = 2").await;
    let bob = query("SELECT count(*) FROM t WHERE name = $1::citext").text("bob");
    app.survives(&bob, "INSERT INTO t VALUES ('eve')").await;
    app.follows(&bob, "INSERT INTO t VALUES ('BOB')").await;
}

#[tokio::test]
async fn only_a_columns_own_collation_narrows() {
    let app = App::new(&format!(
        "{IGNORING_CASE}; CREATE DOMAIN loose AS text COLLATE ci; \
         CREATE TABLE a (id int PRIMARY KEY, name text COLLATE ci UNIQUE); CREATE TABLE b (name text); \
         CREATE INDEX ON b (name); INSERT INTO a VALUES (1, 'ann')"
    ))
    .await;
    for read in [
        query("SELECT b.name FROM a JOIN b ON b.name = a.name WHERE a.id = 1"),
        query("SELECT name FROM b WHERE name = $1 COLLATE ci").text("ann"),
        query("SELECT name FROM b WHERE name = $1::loose").text("ann"),
    ] {
        app.follows(&read, "INSERT INTO b VALUES ('ANN')").await;
    }
    let bob = query("SELECT id FROM a WHERE name = $1").text("bob");
    app.survives(&bob, "INSERT INTO a VALUES (2, 'eve')").await;
    app.follows(&bob, "INSERT INTO a VALUES (3, 'BOB')").await;
}

#[tokio::test]
async fn only_a_columns_own_equality_narrows() {
    let app = App::new("CREATE TABLE t (n int UNIQUE, day date UNIQUE, s text UNIQUE)").await;
    app.follows(
        &query("SELECT n FROM t WHERE n = $1::numeric").int(1),
        "INSERT INTO t (n) VALUES (1)",
    )
    .await;
    let day = query("SELECT day FROM t WHERE day = '2020-02-02 00:00'::timestamp");
    app.follows(&day, "INSERT INTO t (day) VALUES ('2020-02-02')").await;
    app.follows(&query("SELECT s FROM t WHERE s::int = 7"), "INSERT INTO t (s) VALUES ('007')")
        .await;
    app.follows(
        &query("SELECT s FROM t WHERE s::varchar(1) = '8'"),
        "INSERT INTO t (s) VALUES ('88')",
    )
    .await;
}

#[tokio::test]
async fn calls_that_a_plan_omits_are_found_in_the_statement_and_its_views() {
    let app = App::new(&format!(
        "{BLOG}; CREATE FUNCTION most() RETURNS bigint LANGUAGE plpgsql STABLE \
         AS 'BEGIN RETURN (SELECT count(*) FROM users); END'; \
         CREATE VIEW few AS SELECT id FROM articles LIMIT most(); CREATE VIEW outer_few AS TABLE few"
    ))
    .await;
    app.refuses(&query("SELECT id FROM articles LIMIT most()"), "`most()` may read tables").await;
    app.refuses(&query("VALUES (1), (most())"), "`most()`").await;
    app.refuses(&query("SELECT * FROM outer_few"), "`most()`").await;
    app.refuses(&query("VALUES (NULL), (current_date)"), "`current_date`").await;
}

#[tokio::test]
async fn every_member_of_a_tree_logs_under_its_root() {
    let app = App::new(
        "CREATE TABLE p (id int PRIMARY KEY, v int) PARTITION BY RANGE (id); \
         CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10); \
         CREATE TABLE high (v int, id int NOT NULL); ALTER TABLE p ATTACH PARTITION high FOR VALUES FROM (10) TO (20); \
         CREATE TABLE parent (id int PRIMARY KEY); CREATE TABLE child (extra int) INHERITS (parent)",
    )
    .await;
    let eleven = query("SELECT v FROM p WHERE id = $1").int(11);
    app.survives(&eleven, "INSERT INTO high VALUES (0, 12)").await;
    app.follows(&eleven, "INSERT INTO high VALUES (0, 11)").await;
    app.follows(&query("SELECT v FROM low WHERE id = 1"), "UPDATE p SET id = 1 WHERE id = 11")
        .await;
    app.follows(&query("SELECT count(*) FROM p"), "TRUNCATE low").await;
    app.follows(&query("SELECT id FROM parent WHERE id = 1"), "INSERT INTO child VALUES (1, 1)")
        .await;
    app.follows(&query("SELECT extra FROM child"), "UPDATE child SET extra = 2").await;
    app.follows(&query("SELECT extra FROM child"), "DELETE FROM parent").await;

    app.write("CREATE TABLE later PARTITION OF p FOR VALUES FROM (20) TO (30)").await;
    app.refuses(&eleven, "run `SELECT aftercommit.track('p')`").await;
    app.write("SELECT aftercommit.track('p');SELECT").await;
    app.follows(&query("SELECT v FROM p WHERE id = 21"), "INSERT INTO later VALUES (21, 0)").await;
}

#[tokio::test]
async fn a_write_under_logical_replication_is_logged() {
    let source = App::new(BLOG).await;
    let app = App::new(BLOG).await;
    let (from, to) = (as_role(&source.url, "postgres"), as_role(&app.url, "postgres"));
    let (publisher, subscriber) = (connect(&from).await, connect(&to).await);
    let name = query("SELECT name FROM users WHERE id = 1");
    execute(&publisher, "CREATE PUBLICATION everything FOR ALL TABLES").await;
    execute(&publisher, "SELECT pg_create_logical_replication_slot('tracking', 'pgoutput')").await;
    let subscribe = format!(
        "CREATE SUBSCRIPTION tracking CONNECTION '{from}' PUBLICATION everything \
         WITH (create_slot = false, copy_data = false)"
    );
    execute(&subscriber, &subscribe).await;
    app.fill(&name).await;

    source.write("UPDATE users SET name = 'Ann' WHERE id = 1").await;
    let has_arrived = async || app.try_read(&name).await.unwrap().0 == ["Ann"];
    aftercommit_tests::eventually("the replicated write ends the value", has_arrived).await;
    execute(&subscriber, "DROP SUBSCRIPTION tracking").await;
}

#[tokio::test]
async fn an_alias_that_swaps_the_names_of_columns_is_not_believed() {
    let app = App::new("CREATE TABLE t (a int UNIQUE, b int UNIQUE, c int)").await;
    let swapped = query("SELECT c FROM t x(b, a) WHERE a = 1");
    app.follows(&swapped, "INSERT INTO t VALUES (2, 1, 0)").await;
    assert_eq!(app.following(&swapped, "t").0, Following::Whole);
}

#[tokio::test]
async fn a_row_without_a_partner_matters_to_outer_and_anti_joins() {
    let app = App::new(BLOG).await;
    for (place, sql) in [
        "SELECT u.id FROM users u LEFT JOIN articles a ON a.author = u.id AND a.slug = 'one' WHERE a.title IS NULL",
        "SELECT u.id FROM users u WHERE NOT EXISTS (SELECT FROM articles a WHERE a.author = u.id AND a.id = 1)",
        "SELECT u.id FROM users u FULL JOIN (SELECT * FROM articles WHERE id = 1) a ON a.author = u.id",
        "SELECT id FROM users WHERE id = 1 OR bio = ''",
    ]
    .into_iter()
    .enumerate()
    {
        app.follows(&query(sql), &format!("INSERT INTO users VALUES (10 + {place}, NULL, '')")).await;
    }
}

#[tokio::test]
async fn a_join_does_not_narrow_a_scan_below_a_limit() {
    let app = App::new(BLOG).await;
    let least_viewed = query(
        "SELECT c.body FROM (SELECT id FROM articles ORDER BY views, id LIMIT 1) a \
         JOIN comments c ON c.article = a.id WHERE c.id = 1",
    );
    app.follows(&least_viewed, "UPDATE articles SET views = -1 WHERE id = 2").await;
}

#[tokio::test]
async fn odd_names_are_quoted() {
    let app = App::new(
        r#"CREATE TABLE "a ""T"" $$;'%" ("the Key'%s" int PRIMARY KEY, "select" text, loop int UNIQUE, changed int, name int);
           CREATE TABLE "Other" ("a""b" int REFERENCES "a ""T"" $$;'%", "$1" text)"#,
    )
    .await;
    let read = query(
        r#"SELECT '$1 é', t."select", o."$1" -- $2
           FROM "a ""T"" $$;'%" t LEFT JOIN "Other" o ON o."a""b" = t."the Key'%s" WHERE "the Key'%s" = $1;"#,
    )
    .int(1);
    app.survives(&read, r#"INSERT INTO "a ""T"" $$;'%" VALUES (2)"#).await;
    app.follows(&read, r#"INSERT INTO "a ""T"" $$;'%" VALUES (1)"#).await;
    app.survives(&read, r#"INSERT INTO "Other" VALUES (2, 'x')"#).await;
    app.follows(&read, r#"INSERT INTO "Other" VALUES (1, 'x')"#).await;
}
