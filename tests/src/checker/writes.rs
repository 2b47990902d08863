//! Random writes in every style, each recorded as it happens.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aftercommit::CommitGuard;
use rand::RngExt;
use tokio::time::{sleep, timeout};

use super::database::{ByHand, GROUPS, KEYS, Sql};
use super::history::{Action, Row, STATEMENTS_PER_WRITE, Step, Style, Table, WriteId};
use super::reads::Inside;
use super::subject::Body;
use super::worker::{HOT, Worker, hand_over, pause};

/// One update of a write.
#[derive(Clone, Copy)]
struct Statement {
    action: Action,
    key: i32,
}

impl Statement {
    fn keys(self) -> Vec<i32> {
        match self.action {
            Action::Clear => (0..KEYS).collect(),
            Action::EvictTag => (0..KEYS).filter(|key| key % GROUPS == self.key % GROUPS).collect(),
            _ => vec![self.key],
        }
    }
}

impl Worker {
    pub async fn keep_writing(mut self) -> anyhow::Result<()> {
        while !self.shared.stopping.load(Relaxed) {
            self.write().await?;
            sleep(self.up_to_ms(40)).await;
        }
        Ok(())
    }

    fn statements(&mut self, style: Style) -> Vec<Statement> {
        let action: &[Action] = match self.random.random_range(0..1000) {
            0..2 => return vec![Statement { action: Action::Clear, key: 0 }],
            2..22 => {
                return vec![Statement { action: Action::EvictTag, key: self.key_to_read() | 1 }];
            }
            // A commit inside the function can fence only a key that is known by then.
            _ if style == Style::Around => &[Action::Evict, Action::Put, Action::EvictAndFail],
            22..150 => &[Action::EvictAndFail, Action::PutAndFail],
            _ => &[
                Action::Evict,
                Action::Evict,
                Action::Put,
                Action::PutByResult,
                Action::PutByReading,
            ],
        };
        let count = if style.is_one_statement() { 1 } else { self.random.random_range(1..=3) };
        let mut statements: Vec<_> = (0..count)
            .map(|_| Statement {
                action: action[self.random.random_range(0..action.len())],
                key: self.key_to_write(),
            })
            .collect();
        statements.sort_by_key(|statement| statement.key);
        statements
    }

    async fn write(&mut self) -> anyhow::Result<()> {
        let write = self.shared.next_write.fetch_add(1, Relaxed);
        let style = match self.random.random_range(0..16) {
            0..3 => Style::Autocommit,
            3..8 => Style::Commit,
            8 => Style::Prepare,
            9 | 10 => Style::Begin,
            11 => Style::Beside,
            12 | 13 => Style::Around,
            14 => Style::Untold,
            _ => Style::Mark,
        };
        let (table, statements) = (self.table(0.33), self.statements(style));
        // A write that lands after its cancellation has no fence if the library did not send the
        // commit, or if the key was to come from the result.
        let keyless = style.is_one_statement() && statements[0].action == Action::PutByResult;
        // A cancelled write keeps its keys uncached for a lease, which would end the races on hot ones.
        let share = if statements[0].key < HOT { 0.002 } else { 0.05 };
        let cancel = !style.commits_unseen() && !keyless && self.random.random_bool(share);
        let patience = if cancel { self.up_to_ms(12) } else { Duration::MAX };

        self.shared.recorder.step(write, Step::Began(style));
        self.shared.operations.fetch_add(1, Relaxed);
        let work = async {
            match style {
                Style::Autocommit => self.autocommit(write, table, statements[0], cancel).await,
                Style::Beside => {
                    let _rolled_back = aftercommit::begin(ByHand).await?;
                    self.autocommit(write, table, statements[0], cancel).await
                }
                Style::Around => self.around(write, table, statements[0], cancel).await,
                Style::Begin => self.begin(write, table, &statements, cancel).await,
                _ => self.transaction(write, style, table, &statements, cancel).await,
            }
        };
        match timeout(patience, work).await {
            Ok(step) => self.shared.recorder.step(write, step?),
            Err(_) => {
                self.shared.recorder.step(write, Step::Cancelled);
                self.session.run(Sql::Plain("ROLLBACK")).await?;
            }
        }
        // A read straight after the write is the likeliest to be stale.
        self.read(table, statements[0].key, None).await.map(drop)
    }

    /// Sends the statement that commits. One that is to be cancelled may land well afterwards.
    fn land(
        &mut self,
        write: WriteId,
        sql: Sql,
        late: bool,
        may_die: bool,
    ) -> impl Future<Output = sqlx::Result<Vec<Row>>> + use<> {
        let delay = if late && self.random.random() { self.up_to_ms(80) } else { Duration::ZERO };
        let (session, sender, shared) =
            (self.session.clone(), self.shared.clone(), self.shared.clone());
        let before = async move {
            pause(delay).await;
            sender.recorder.step(write, Step::Committing);
        };
        let after = move || {
            shared.recorder.step(write, Step::Landed);
            if may_die && shared.doomed.load(Relaxed) {
                shared.recorder.close("dying");
            }
        };
        async move { session.run_between(before, sql, after).await }
    }

    async fn autocommit(
        &mut self,
        write: WriteId,
        table: Table,
        statement: Statement,
        late: bool,
    ) -> anyhow::Result<Step> {
        let sql = Sql::Update(table, statement.keys(), write * STATEMENTS_PER_WRITE);
        let (update, hesitation) = (self.land(write, sql, late, false), self.hesitation());
        let body = async { Ok(hand_over(update.await?[0], hesitation).await) };
        self.call(write, table, statement, body).await
    }

    async fn around(
        &mut self,
        write: WriteId,
        table: Table,
        statement: Statement,
        late: bool,
    ) -> anyhow::Result<Step> {
        let update = Sql::Update(table, statement.keys(), write * STATEMENTS_PER_WRITE);
        let commit = self.land(write, Sql::Plain("COMMIT"), late, true);
        let hesitation = self.hesitation();
        let body = async {
            let mut tx = aftercommit::begin(ByHand).await?;
            self.session.run(Sql::Plain("BEGIN")).await?;
            let rows = self.session.run(update).await?;
            *tx.inner() = Some(Box::pin(async { commit.await.map(drop) }));
            tx.commit().await?;
            Ok(hand_over(rows[0], hesitation).await)
        };
        self.call(write, table, statement, body).await
    }

    /// Runs a `body` that commits by itself, as the statement's attributed function.
    async fn call(
        &self,
        write: WriteId,
        table: Table,
        statement: Statement,
        body: impl Body,
    ) -> anyhow::Result<Step> {
        self.shared.recorder.step(write, Step::Does(statement.action));
        self.shared.subject.write(statement.action, table, statement.key, body).await?;
        self.shared.subject.after_commit(table, &statement.keys()).await?;
        Ok(Step::Finished)
    }

    async fn transaction(
        &mut self,
        write: WriteId,
        style: Style,
        table: Table,
        statements: &[Statement],
        late: bool,
    ) -> anyhow::Result<Step> {
        let guard = CommitGuard::new();
        let mut inside = Inside { write, versions: HashMap::new() };
        self.session.run(Sql::Plain("BEGIN")).await?;
        for (index, &statement) in statements.iter().enumerate() {
            if self.random.random_bool(0.85) {
                guard.scope(self.update(table, statement, index, &mut inside)).await?;
            } else {
                self.savepoint(&guard, table, statement, index, &mut inside).await?;
            }
        }
        for key in [statements[0].key, self.key_to_write()] {
            if self.random.random_bool(0.3) {
                guard.scope(self.read(table, key, Some(&inside))).await?;
            }
        }
        if style == Style::Prepare && guard.prepare().await.is_ok() {
            self.shared.recorder.step(write, Step::Fenced);
        }
        if self.random.random_bool(0.1) {
            self.session.run(Sql::Plain("ROLLBACK")).await?;
            guard.rollback().await;
            return Ok(Step::RolledBack);
        }

        let commit = self.land(write, Sql::Plain("COMMIT"), late, !style.commits_unseen());
        let hesitation = self.hesitation();
        let commit = async {
            commit.await?;
            pause(hesitation).await;
            Ok::<_, sqlx::Error>(())
        };
        if style.commits_unseen() {
            commit.await?;
            if style == Style::Mark {
                guard.mark_committed();
            }
            drop(guard);
        } else {
            guard.commit(commit).await?;
        }
        let keys: Vec<_> = statements.iter().flat_map(|statement| statement.keys()).collect();
        self.shared.subject.after_commit(table, &keys).await?;
        Ok(Step::Finished)
    }

    async fn begin(
        &mut self,
        write: WriteId,
        table: Table,
        statements: &[Statement],
        late: bool,
    ) -> anyhow::Result<Step> {
        let mut tx = aftercommit::begin(ByHand).await?;
        let mut inside = Inside { write, versions: HashMap::new() };
        self.session.run(Sql::Plain("BEGIN")).await?;
        for (index, &statement) in statements.iter().enumerate() {
            self.update(table, statement, index, &mut inside).await?;
        }
        for key in [statements[0].key, self.key_to_write()] {
            self.read(table, key, Some(&inside)).await?;
        }
        if self.random.random_bool(0.1) {
            self.session.run(Sql::Plain("ROLLBACK")).await?;
            return Ok(Step::RolledBack);
        }
        let commit = self.land(write, Sql::Plain("COMMIT"), late, true);
        *tx.inner() = Some(Box::pin(async { commit.await.map(drop) }));
        tx.commit().await?;
        let keys: Vec<_> = statements.iter().flat_map(|statement| statement.keys()).collect();
        self.shared.subject.after_commit(table, &keys).await?;
        Ok(Step::Finished)
    }

    async fn savepoint(
        &mut self,
        guard: &CommitGuard,
        table: Table,
        statement: Statement,
        index: usize,
        inside: &mut Inside,
    ) -> anyhow::Result<()> {
        let (child, versions) = (guard.savepoint(), inside.versions.clone());
        self.session.run(Sql::Plain("SAVEPOINT step")).await?;
        child.scope(self.update(table, statement, index, inside)).await?;
        if self.random.random() {
            child.commit(self.session.run(Sql::Plain("RELEASE step"))).await?;
        } else {
            self.session.run(Sql::Plain("ROLLBACK TO step")).await?;
            child.rollback().await;
            inside.versions = versions;
        }
        Ok(())
    }

    async fn update(
        &self,
        table: Table,
        statement: Statement,
        index: usize,
        inside: &mut Inside,
    ) -> sqlx::Result<Row> {
        let id = inside.write * STATEMENTS_PER_WRITE + index as i64;
        self.shared.recorder.step(inside.write, Step::Does(statement.action));
        let body = async {
            let rows = self.session.run(Sql::Update(table, statement.keys(), id)).await?;
            inside.versions.extend(rows.iter().map(|row| (row.key, row.version)));
            Ok(rows[0])
        };
        self.shared.subject.write(statement.action, table, statement.key, body).await
    }
}
