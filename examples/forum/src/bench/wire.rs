//! A relay in front of PostgreSQL that counts round trips.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// It stops on drop.
pub struct Wire {
    /// It has one connection.
    pub pool: PgPool,
    /// On that connection, and on all later ones, such as the log's.
    counts: Arc<[AtomicU32; 2]>,
    _relay: JoinSet<()>,
}

impl Wire {
    /// To the server of `direct`, which it must reach by TCP.
    pub async fn open(direct: &PgPool) -> sqlx::Result<Self> {
        let options = (*direct.connect_options()).clone();
        let server = (options.get_host().to_owned(), options.get_port());
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let options = options.host("127.0.0.1").port(listener.local_addr()?.port());
        let counts = Arc::<[AtomicU32; 2]>::default();
        let (mut relay, shared) = (JoinSet::new(), counts.clone());
        relay.spawn(async move {
            let mut links = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let (server, counts, place) = (server.clone(), shared.clone(), links.len().min(1));
                links.spawn(async move {
                    pass(client, TcpStream::connect(server).await?, &counts[place]).await
                });
            }
        });
        let pool = PgPoolOptions::new().max_connections(1).test_before_acquire(false);
        Ok(Self { pool: pool.connect_with(options).await?, counts, _relay: relay })
    }

    /// The pool's round trips and the others, since the last call.
    pub fn take_counts(&self) -> [u32; 2] {
        self.counts.each_ref().map(|count| count.swap(0, SeqCst))
    }
}

/// A round trip is counted when the server begins to answer.
async fn pass(mut client: TcpStream, mut server: TcpStream, count: &AtomicU32) -> io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut question, mut answer) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    let mut is_asked = false;
    loop {
        let passed = tokio::select! {
            read = client.read(&mut question) => {
                let question = &question[..read?];
                is_asked = true;
                server.write_all(question).await?;
                question.len()
            }
            read = server.read(&mut answer) => {
                let answer = &answer[..read?];
                count.fetch_add(std::mem::take(&mut is_asked).into(), SeqCst);
                client.write_all(answer).await?;
                answer.len()
            }
        };
        if passed == 0 {
            return Ok(());
        }
    }
}
