//! Behind PgBouncer in transaction mode.

use aftercommit::tracking::INSTALL_SQL;
use aftercommit::{CacheManager, transaction};
use aftercommit_tests::{PgBouncer, Postgres};
use futures_util::future::join_all;
use sqlx::PgConnection;

use crate::support::{App, BLOG, connect, empty_database, execute, query};

#[tokio::test]
#[cfg_attr(not(feature = "long"), ignore = "needs PgBouncer, which --long installs")]
async fn more_clients_than_server_connections_read_and_write() {
    let direct = empty_database(Postgres::shared()).await;
    let bouncer = PgBouncer::start(Postgres::shared(), direct.rsplit('/').next().unwrap());
    let pool = connect(&bouncer.url()).await;
    let users = "INSERT INTO users SELECT n, n::text, '' FROM generate_series(10, 17) n; \
        INSERT INTO articles SELECT id, name, id FROM users WHERE id >= 10";
    for migration in [BLOG, users, INSTALL_SQL, "SELECT aftercommit.track_all()"] {
        execute(&pool, migration).await;
    }
    let writer = App::on(&bouncer.url()).await;
    let manager = CacheManager::builder().build().await.unwrap();
    let reader = App::with(&bouncer.url(), manager, |cache| cache.strict()).await;

    let work = async |id| {
        let sql = "SELECT bio FROM articles a JOIN users u ON u.id = a.author WHERE a.id = $1";
        let (bio, edit) =
            (query(sql).int(id), query("UPDATE users SET bio = bio || '.' WHERE id = $1").int(id));
        for round in 0..20 {
            writer.fill(&bio).await;
            reader.fill(&bio).await;
            if round % 2 == 0 {
                edit.run(&writer.db).await.unwrap();
            } else {
                let write = async |tx: &mut PgConnection| edit.run(tx).await;
                transaction(&writer.db, write).await.unwrap();
            }
            assert!(!writer.hits(&bio).await && !reader.hits(&bio).await);
        }
    };
    join_all((10..18).map(work)).await;
    for stats in [writer.db.stats(), reader.db.stats()] {
        assert_eq!((stats.resets, stats.last_error), (0, None));
    }
    writer
        .follows(&query("SELECT bio FROM users"), "ALTER TABLE users ALTER bio TYPE text USING '!'")
        .await;
}
