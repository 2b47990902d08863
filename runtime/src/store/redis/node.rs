//! One primary: whether it is in use, and the task that keeps connecting to it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{Notify, watch};

use super::Shared;
use super::connection::{Connection, Failure, in_time, is_cross_slot};
use super::endpoint::Address;
use super::readers::Readers;
use super::session::{Opened, Session};
use super::{heartbeat, read_queues};
use crate::base::background::{sleep, within};
use crate::base::clock::Tick;

/// The pause after a failed attempt to connect.
pub(super) const RETRY: Duration = Duration::from_millis(100);
/// How long an attempt may hang before another starts beside it.
const OVERLAP: Duration = Duration::from_millis(750);

#[derive(Clone)]
pub(super) enum State {
    /// It has not failed yet, or only closed a connection, so writes wait for it.
    Trying,
    Up(Arc<Session>),
    Down,
}

pub(super) struct Node {
    pub(super) address: Address,
    /// Its place in `Liveness`.
    pub(super) place: u8,
    pub(super) state: watch::Sender<State>,
    /// When the last answered heartbeat was sent.
    pub(super) confirmed: AtomicU64,
    /// The same for one that renewed the read leases.
    pub(super) leased: AtomicU64,
    pub(super) readers: Readers,
    /// Its last epoch, and when it was first seen with nothing lost since.
    epoch: parking_lot::Mutex<(u64, Tick)>,
    /// Asks for a heartbeat now.
    pub(super) poke: Notify,
    /// Whether it has taken writes of ours, which a successor may lack.
    pub(super) written: AtomicBool,
    /// Whether it may hold entries that we evicted on its predecessor.
    pub(super) suspect: AtomicBool,
    /// Whether it has been seen to drop keys for lack of memory.
    pub(super) lossy: AtomicBool,
    /// Keeps writes in order while they wait for a connection.
    turn: tokio::sync::Mutex<()>,
}

impl Node {
    pub(super) fn new(address: Address, place: u8) -> Self {
        Self {
            address,
            place,
            state: watch::Sender::new(State::Trying),
            confirmed: AtomicU64::new(0),
            leased: AtomicU64::new(0),
            readers: Readers::default(),
            epoch: Default::default(),
            poke: Notify::new(),
            written: AtomicBool::new(false),
            suspect: AtomicBool::new(false),
            lossy: AtomicBool::new(false),
            turn: tokio::sync::Mutex::new(()),
        }
    }

    pub(super) fn session(&self) -> Option<Arc<Session>> {
        match &*self.state.borrow() {
            State::Up(session) => Some(session.clone()),
            _ => None,
        }
    }

    pub(super) fn epoch(&self) -> (u64, Tick) {
        *self.epoch.lock()
    }

    /// With `is_whole`, a new epoch has all that the last one had.
    pub(super) fn note_epoch(&self, epoch: u64, is_whole: bool) {
        let mut known = self.epoch.lock();
        *known = (epoch, if is_whole || known.0 == epoch { known.1 } else { Tick::now() });
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(*self.state.borrow(), State::Down)
    }

    /// The connection for steps. Callers get it in the order in which they asked.
    pub(super) async fn writer(&self, shared: &Shared) -> Option<(Arc<Session>, Connection)> {
        let _turn = self.turn.lock().await;
        let mut state = self.state.subscribe();
        let settled = async {
            loop {
                drop(state.wait_for(|state| !matches!(state, State::Trying)).await);
                let session = self.session()?;
                match session.commands().await {
                    Ok(connection) => return Some((session, connection)),
                    Err(failure) => self.fail(shared, &session, &failure),
                }
            }
        };
        let writer = in_time(shared.timeout, settled.map(Ok)).await.ok();
        if writer.is_none() {
            shared.complain(&self.address.name, &Failure::Silent(shared.timeout));
            self.state.send_replace(State::Down);
        }
        writer.flatten()
    }

    /// Ends `session`, if it is still the one in use.
    pub(super) fn fail(&self, shared: &Shared, session: &Arc<Session>, failure: &Failure) {
        let ended = self.state.send_if_modified(|state| {
            let current = matches!(state, State::Up(up) if Arc::ptr_eq(up, session));
            if current {
                let closed = matches!(failure, Failure::Closed(_));
                *state = if closed { State::Trying } else { State::Down };
            }
            current
        });
        if ended {
            self.note_loss(shared, failure);
        }
    }

    fn note_loss(&self, shared: &Shared, failure: &Failure) {
        shared.last_loss.store(Tick::now().0, Relaxed);
        // The server may have lost the leases, and a writer that starts now would not know.
        self.leased.store(0, Relaxed);
        shared.publish_liveness();
        self.note_demotion(failure);
        shared.complain(&self.address.name, failure);
        shared.remap.notify_waiters();
    }

    pub(super) async fn keep_connected(self: Arc<Self>, shared: Arc<Shared>) {
        let (mut history, mut trail) = (None, None);
        loop {
            let began = Tick::now();
            let opened = self.connect(&shared).await;
            match Session::begin(&shared, &self, opened, &mut history, trail.as_ref())
                .await
                .map(Arc::new)
            {
                Ok(session) => {
                    drop(trail);
                    self.serve(&shared, session.clone(), &mut history).await;
                    trail = session.into_trail();
                }
                Err(failure) => self.refused(&shared, &failure),
            }
            sleep((began + RETRY).remaining()).await;
        }
    }

    /// Starts a new session if the server has gained shards, since its probe will find them.
    pub(super) fn note_resharding(
        &self,
        shared: &Shared,
        session: &Arc<Session>,
        reply: &redis::Value,
    ) {
        if is_cross_slot(reply) {
            self.fail(shared, session, &Failure::Closed(Failure::unexpected(reply).to_string()));
        }
    }

    /// A replica takes another server's data, and may be promoted again without a restart.
    fn note_demotion(&self, failure: &Failure) {
        if matches!(failure, Failure::Refused(why) if why.contains("READONLY")) {
            self.suspect.fetch_or(self.written.load(SeqCst), SeqCst);
        }
    }

    fn refused(&self, shared: &Shared, failure: &Failure) {
        self.note_demotion(failure);
        self.state.send_replace(State::Down);
        shared.fail_to_start(shared.complain(&self.address.name, failure));
    }

    /// Attempts overlap, so that one whose packets were lost does not hold up recovery.
    async fn connect(self: &Arc<Self>, shared: &Arc<Shared>) -> Opened {
        let mut attempts = FuturesUnordered::new();
        loop {
            attempts.push(Opened::open(shared, self));
            match within(OVERLAP, attempts.next()).await.flatten() {
                Some(Ok(opened)) => return opened,
                Some(Err(failure)) => {
                    self.refused(shared, &failure);
                    // Without the pause, each attempt that times out would start one more.
                    let pause = if attempts.is_empty() { RETRY } else { OVERLAP };
                    if let Some(Ok(opened)) = within(pause, next_or_wait(&mut attempts)).await {
                        return opened;
                    }
                }
                None => {}
            }
        }
    }

    async fn serve(&self, shared: &Shared, session: Arc<Session>, history: &mut Option<String>) {
        // Copies that may have missed a message must go before any is confirmed.
        if !session.continues {
            shared.tell(|listener| listener.gap());
        }
        self.state.send_replace(State::Up(session.clone()));
        self.confirm(shared, &session, session.began, false);
        shared.caution(&session);
        shared.note_start();
        shared.tell(|listener| listener.reconnected());
        tracing::debug!(server = self.address.name, "connected to Redis");

        let mut state = self.state.subscribe();
        let _closing = read_queues::Closing(&session.queues);
        let confirm_when_readable = async {
            sleep(session.readable_from.remaining()).await;
            self.poke.notify_one();
            std::future::pending().await
        };
        let failure = tokio::select! {
            never = confirm_when_readable, if session.continues => never,
            _ = state.wait_for(|state| !matches!(state, State::Up(_))) => return,
            failure = heartbeat::run(shared, self, &session, history) => failure,
            failure = read_queues::run(shared, &session) => failure,
        };
        if session.is_unsubscribed() {
            // Writes keep its other connection until that fails too, or the next session begins.
            session.hears.store(false, SeqCst);
            self.note_loss(shared, &failure);
        } else {
            self.fail(shared, &session, &failure);
        }
    }

    pub(super) fn confirm(&self, shared: &Shared, session: &Session, sent: Tick, leased: bool) {
        // Copies from before an outage wait for the other instances' queues, as reads do.
        if session.hears.load(SeqCst) && (!session.continues || session.readable_from <= sent) {
            self.confirmed.store(sent.0, Relaxed);
            if leased {
                self.leased.store(sent.0, Relaxed);
            }
            shared.publish_liveness();
        }
    }

    /// Takes over from a primary whose last writes may not have reached this one.
    pub(super) fn succeed(&self, predecessor: &Node) {
        if predecessor.written.load(SeqCst) || predecessor.suspect.load(SeqCst) {
            self.distrust();
        }
    }

    /// Stops reads until the salt has been replaced.
    pub(super) fn distrust(&self) {
        self.suspect.store(true, SeqCst);
        self.poke.notify_one();
    }
}

async fn next_or_wait<F: Future>(attempts: &mut FuturesUnordered<F>) -> F::Output {
    match attempts.next().await {
        Some(output) => output,
        None => std::future::pending().await,
    }
}
