//! Which writes end a value, and which leave it.

use aftercommit::tracking::Following;

use crate::support::{App, Arg, BLOG, Query, query};

const ARTICLE: &str =
    "SELECT a.title, u.name FROM articles a JOIN users u ON u.id = a.author WHERE slug = $1";

#[tokio::test]
async fn a_join_along_keys_ends_only_with_its_own_rows() {
    let app = App::new(BLOG).await;
    let one = query(ARTICLE).text("one");
    app.survives(&one, "UPDATE users SET name = 'Bob' WHERE id = 2").await;
    app.survives(&one, "INSERT INTO articles VALUES (3, 'three', 1, 'Three')").await;
    app.follows(&one, "UPDATE users SET name = 'Ann' WHERE id = 1").await;
    app.follows(&one, "UPDATE articles SET author = 2 WHERE id = 1").await;
    app.follows(&one, "UPDATE users SET name = 'Robert' WHERE id = 2").await;
    app.survives(&one, "UPDATE users SET name = 'Anne' WHERE id = 1").await;
    app.follows(&one, "UPDATE articles SET slug = 'first' WHERE id = 1").await;
    assert_eq!(
        app.following(&one, "users"),
        (Following::ByRow, "by \"id\", joined from articles".into())
    );
}

#[tokio::test]
async fn a_read_that_found_nothing_ends_when_its_row_appears() {
    let app = App::new(BLOG).await;
    let nine = query(ARTICLE).text("nine");
    app.survives(&nine, "INSERT INTO articles VALUES (3, 'three', 1, 'Three')").await;
    app.follows(&nine, "INSERT INTO articles VALUES (9, 'nine', 1, 'Nine')").await;
}

#[tokio::test]
async fn lists_and_counts_of_one_parent_are_followed_by_row() {
    let app = App::new(BLOG).await;
    let reads = [
        query("SELECT count(*) FROM comments WHERE article = $1").int(1),
        query("SELECT c.body FROM comments c JOIN articles a ON a.id = c.article WHERE a.slug = $1").text("one"),
        query("SELECT (SELECT count(*) FROM comments WHERE article = a.id) FROM articles a WHERE slug = 'one'"),
        query("SELECT (SELECT title FROM articles WHERE id = $1), (SELECT count(*) FROM comments WHERE article = $1)").int(1),
        query("SELECT c.id FROM users u LEFT JOIN articles a ON a.author = u.id LEFT JOIN comments c ON c.article = a.id WHERE u.name = $1").text("ann"),
        Query("SELECT id FROM comments WHERE article = ANY ($1)".into(), vec![Arg::Ints(vec![1, 7])]),
        Query("SELECT id FROM comments WHERE article = $1".into(), vec![Arg::Big(1)]),
        query("SELECT id FROM comments WHERE article IN ($1, $2)").int(1).int(7),
    ];
    for (place, read) in reads.iter().enumerate() {
        app.survives(read, &format!("INSERT INTO comments VALUES (10 + {place}, 2, '')")).await;
        app.follows(read, &format!("INSERT INTO comments VALUES (30 + {place}, 1, '')")).await;
    }
}

#[tokio::test]
async fn a_whole_table_survives_updates_of_columns_that_it_does_not_use() {
    let app = App::new(BLOG).await;
    let titles = query("SELECT count(*), max(title) FROM articles WHERE title LIKE 'T%'");
    app.survives(&titles, "UPDATE articles SET views = views + 1").await;
    app.survives(&titles, "UPDATE articles SET title = title").await;
    app.follows(&titles, "UPDATE articles SET title = 'Ten' WHERE id = 1").await;
    app.follows(&titles, "DELETE FROM articles WHERE id = 1").await;
    assert_eq!(app.following(&titles, "articles").0, Following::Whole);
}

#[tokio::test]
async fn the_report_names_the_index_that_would_narrow_a_read() {
    let app = App::new(BLOG).await;
    let by_title = query("SELECT id FROM articles WHERE title = $1").text("One");
    app.fill(&by_title).await;
    let expected = "rows: SELECT id FROM articles WHERE title = $1\n  articles  as a whole  \"title\" is \
        not followed; give it an index and run `SELECT aftercommit.track('articles')`\n";
    assert_eq!(app.db.report().to_string(), expected);

    app.write("CREATE UNIQUE INDEX ON articles (title)").await;
    app.fill(&by_title).await;
    assert_eq!(app.db.report().to_string(), expected.replace("give it an index and ", ""));

    app.write("SELECT aftercommit.track('articles'); SELECT").await;
    app.survives(&by_title, "UPDATE articles SET title = 'Deux' WHERE id = 2").await;
    assert_eq!(app.following(&by_title, "articles").0, Following::ByRow);
}

#[tokio::test]
async fn too_many_rows_stand_for_the_whole_table() {
    let app = App::new(BLOG).await;
    let one = query("SELECT title FROM articles WHERE id = 2000");
    app.follows(
        &one,
        "INSERT INTO articles SELECT n, n::text, 1, '' FROM generate_series(10, 2000) n",
    )
    .await;
    app.follows(&one, "UPDATE articles SET title = 'all'").await;

    let joined =
        "SELECT c.body FROM articles a JOIN comments c ON c.article = a.id WHERE a.author = 1";
    app.follows(&query(joined), "INSERT INTO comments VALUES (9, 2000, 'last')").await;
    let many = Query(
        "SELECT title FROM articles WHERE id = ANY ($1)".into(),
        vec![Arg::Ints((1..=2000).collect())],
    );
    app.follows(&many, "UPDATE articles SET title = 'last' WHERE id = 2000").await;
}

#[tokio::test]
async fn keys_of_other_types_are_followed_by_row() {
    let app =
        App::new("CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN code AS varchar(8)")
            .await;
    let keys = [
        ("uuid", "'00000000-0000-0000-0000-000000000001'", "gen_random_uuid()"),
        ("numeric", "1.0", "2"),
        ("smallint", "-5", "5"),
        ("date", "'2020-02-02'", "'2020-02-03'"),
        ("timestamptz", "'2020-02-02 10:00+01'", "'2020-02-02 10:00+02'"),
        ("varchar(9)", "'it''s \\'", "'its'"),
        ("char(4)", "'ab'", "'abc'"),
        ("mood", "'sad'", "'glad'"),
        ("code", "'x'", "'y'"),
    ];
    for (place, (kind, own, other)) in keys.into_iter().enumerate() {
        app.write(&format!(
            "CREATE TABLE t{place} (k {kind} UNIQUE); SELECT aftercommit.track_all()"
        ))
        .await;
        let read = query(&format!("SELECT count(*) FROM t{place} WHERE k = {own}"));
        app.survives(&read, &format!("INSERT INTO t{place} VALUES ({other})")).await;
        app.follows(
            &read,
            &format!("INSERT INTO t{place} VALUES ({})", own.replace("1.0", "1.00")),
        )
        .await;
    }
}
