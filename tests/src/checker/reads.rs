//! Random reads, each recorded as it happens.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use aftercommit::CommitGuard;
use futures_util::future::join_all;
use rand::RngExt;
use tokio::time::{sleep, timeout};

use super::database::{KEYS, Sql};
use super::history::{Event, Read, Table, WriteId, now};
use super::worker::{Worker, hand_over};

/// A transaction, as its own reads need to know it.
pub(super) struct Inside {
    pub write: WriteId,
    pub versions: HashMap<i32, i32>,
}

impl Worker {
    pub async fn keep_reading(mut self) -> anyhow::Result<()> {
        while !self.shared.stopping.load(Relaxed) {
            for _ in 0..24 {
                let (table, key) = (self.table(0.1), self.key_to_read());
                match self.random.random_range(0..200) {
                    0 => self.peek(table).await,
                    3 => self.read_only(table, key).await?,
                    1 | 2 => {
                        let patience = self.up_to_ms(3);
                        timeout(patience, self.read(table, key, None)).await.ok().transpose()?;
                    }
                    _ => drop(self.read(table, key, None).await?),
                }
            }
            sleep(self.up_to_ms(4)).await;
        }
        Ok(())
    }

    /// Looks up every key at once, over and over, so that an old value is seen however briefly it
    /// is cached.
    pub async fn keep_watching(mut self) -> anyhow::Result<()> {
        while !self.shared.stopping.load(Relaxed) {
            let (table, derived) = (self.table(0.3), self.random.random_bool(0.3));
            join_all((0..KEYS).map(|key| self.get(table, key, derived))).await;
            sleep(self.up_to_ms(40)).await;
        }
        Ok(())
    }

    async fn get(&self, table: Table, key: i32, derived: bool) {
        let began = now();
        if let Some(row) = self.shared.subject.get(table, key, derived).await {
            let (ended, loaded, inside, own_version) = (now(), false, None, None);
            self.record(Read { table, key, began, ended, row, loaded, inside, own_version });
        }
    }

    /// Reads every row, and says how many were not cached.
    pub async fn sweep(&mut self) -> anyhow::Result<usize> {
        let mut loads = 0;
        for table in Table::ALL {
            for key in 0..KEYS {
                for derived in [false, true] {
                    // Audited reads would be so slow that entries expired between two sweeps.
                    if self.shared.subject.lacks(table, key, derived).await {
                        loads += 1;
                        self.read_as(table, key, None, derived).await?;
                    }
                    self.get(table, key, derived).await;
                }
            }
        }
        Ok(loads)
    }

    pub async fn read(
        &mut self,
        table: Table,
        key: i32,
        inside: Option<&Inside>,
    ) -> anyhow::Result<bool> {
        let derived = self.random.random_bool(0.3);
        self.read_as(table, key, inside, derived).await
    }

    /// Reads from an old snapshot. That read may be stale, but what it stores must not be.
    async fn read_only(&mut self, table: Table, key: i32) -> anyhow::Result<()> {
        let (guard, hesitation, derived) =
            (CommitGuard::new(), self.up_to_ms(20), self.random.random());
        guard.mark_read_only();
        let snapshot = self.session.run(Sql::Select(table, vec![key])).await?[0];
        let row = hand_over(snapshot, hesitation).await;
        let read = self.shared.subject.read(table, key, true, derived, async { Ok(row) });
        guard.scope(read).await.map(drop)
    }

    /// Says whether the read went to the database.
    async fn read_as(
        &mut self,
        table: Table,
        key: i32,
        inside: Option<&Inside>,
        derived: bool,
    ) -> anyhow::Result<bool> {
        let hesitation = self.hesitation();
        let mut loaded = false;
        let body = async {
            loaded = true;
            let rows = self.session.run(Sql::Select(table, vec![key])).await?;
            Ok(hand_over(rows[0], hesitation).await)
        };
        let began = now();
        let row = self.shared.subject.read(table, key, inside.is_some(), derived, body).await?;
        let ended = now();
        let own_version = inside.and_then(|inside| inside.versions.get(&key).copied());
        let inside = inside.map(|inside| inside.write);
        self.record(Read { table, key, began, ended, row, loaded, inside, own_version });
        Ok(loaded)
    }

    async fn peek(&mut self, table: Table) {
        let keys = [(); 4].map(|()| self.key_to_read());
        let began = now();
        let rows = self.shared.subject.peek(table, &keys).await;
        let (ended, loaded, inside, own_version) = (now(), false, None, None);
        for (key, row) in rows {
            self.record(Read { table, key, began, ended, row, loaded, inside, own_version });
        }
    }

    fn record(&self, read: Read) {
        self.shared.recorder.record(&Event::Read(read));
        self.shared.operations.fetch_add(1, Relaxed);
    }
}
