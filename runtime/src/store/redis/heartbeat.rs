//! Proves that evictions can reach a subscription, and looks out for a change of identity.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use redis::Value;
use tokio::sync::watch;

use super::Shared;
use super::connection::{Failure, is_redirection, refusal, text};
use super::endpoint::Topology;
use super::identity::{Identity, is_first};
use super::info::Info;
use super::node::Node;
use super::probe::FIRST_BEAT;
use super::read_leases;
use super::script::Script;
use super::server_clock::Offset;
use super::session::Session;
use crate::base::background::sleep;
use crate::base::clock::Tick;
use crate::store::read_leases::Wanted;

static BEAT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("beat.lua").into()));

/// `INFO` costs the server more than the rest, so quick heartbeats mostly go without.
const SIGN_EVERY: Duration = Duration::from_millis(200);
/// Its reply is large, so while its sign stays the same it is fetched only for the statistics.
const INFO_EVERY: Duration = Duration::from_secs(15);
/// An instance that has not used the server for this long, and has no local copy, dozes.
const DOZE_AFTER: Duration = Duration::from_secs(10);
const DOZING_INTERVAL: Duration = Duration::from_secs(2);
const DOZING_INFO_EVERY: Duration = Duration::from_secs(120);

/// Beats until the session fails.
pub(super) async fn run(
    shared: &Shared,
    node: &Node,
    session: &Session,
    history: &mut Option<String>,
) -> Failure {
    let began = session.began;
    let mut wanted = shared.read_leases.wanted.subscribe();
    if !wanted.borrow().is_empty() {
        wanted.mark_changed();
    }
    let mut heart = Heart {
        shared,
        node,
        session,
        history,
        number: FIRST_BEAT,
        sign: (String::new(), began),
        informed: began,
        used: began,
        dozing: false,
        sharded: Default::default(),
        wanted,
    };
    let mut echo = session.echo.clone();
    tokio::select! {
        // The client takes the end of a sharded subscription for the reply to its next command.
        biased;
        _ = echo.wait_for(Option::is_none) => Failure::Closed("the subscription ended".into()),
        Err(failure) = heart.run() => failure,
    }
}

/// What a heartbeat found.
#[derive(PartialEq, Eq)]
enum Beat {
    Same,
    /// It came back, but the server's identity may have changed.
    Changed,
    /// The salt's slot has moved, so nothing was published.
    Redirected,
}

struct Heart<'a> {
    shared: &'a Shared,
    node: &'a Node,
    session: &'a Session,
    history: &'a mut Option<String>,
    number: u64,
    /// The script's last hash of `INFO`, and when that was asked for.
    sign: (String, Tick),
    informed: Tick,
    used: Tick,
    dozing: bool,
    /// In a cluster: the salt that the sharded channel was chosen for, and that channel if the
    /// server allows one.
    sharded: (String, Option<String>),
    wanted: watch::Receiver<Wanted>,
}

impl Heart<'_> {
    async fn run(&mut self) -> Result<std::convert::Infallible, Failure> {
        let Self { shared, node, session, .. } = *self;
        let mut sent = session.began;
        loop {
            let poked = self.rest(sent).await;
            self.wanted.mark_unchanged();
            sent = Tick::now();
            // First, so that the beat comes back behind every write that did not see these leases.
            let renew = read_leases::renew(shared, node, session);
            let leased = session.in_time(shared.timeout, Duration::ZERO, renew).await?;
            let beat =
                session.in_time(shared.timeout, Duration::ZERO, self.beat(sent, poked)).await?;
            let mut same = beat == Beat::Same;
            if same && self.informed == sent {
                same = session.in_time(shared.timeout, Duration::ZERO, self.inform()).await?;
            }
            if !same {
                session.in_time(shared.open_timeout, Duration::ZERO, self.identify()).await?;
            }
            if beat != Beat::Redirected {
                node.confirm(shared, session, sent, leased && same);
            }
        }
    }

    /// Waits until the next beat is due, and returns whether it was asked for.
    async fn rest(&mut self, last: Tick) -> bool {
        let Self { shared, node, session, .. } = *self;
        let woken = session.woken.notified();
        if session.used.swap(false, SeqCst) {
            self.used = last;
        }
        self.dozing = last - self.used >= DOZE_AFTER
            && shared.listener.upgrade().is_some_and(|listener| !listener.holds_copies());
        let interval = if self.dozing { DOZING_INTERVAL } else { shared.liveness.interval() };
        tokio::select! {
            () = sleep((last + interval).remaining()) => false,
            () = woken, if self.dozing => false,
            _ = self.wanted.changed() => false,
            () = node.poke.notified() => true,
        }
    }

    /// Sets `informed` to `sent` if `INFO` is due.
    async fn beat(&mut self, sent: Tick, poked: bool) -> Result<Beat, Failure> {
        let Self { shared, node, session, .. } = *self;
        let hears = session.hears.load(SeqCst) || self.subscribe().await?;
        let known = session.identity.lock().clone();
        self.number += 1;
        if hears && shared.topology == Topology::Cluster && self.sharded.0 != known.salt_key {
            self.sharded = (known.salt_key.clone(), self.subscribe_in_slot(&known.salt_key).await?);
        }
        let signs = known.history.is_some() && sent - self.sign.1 >= SIGN_EVERY;
        let call = |with_source| {
            let mut call = BEAT.call(with_source);
            call.arg(1)
                .arg(&known.salt_key)
                .arg(&session.pulse)
                .arg(self.number)
                .arg(u8::from(signs))
                .arg(&self.sharded.1);
            call
        };
        let mut subscriber = session.subscriber.clone();
        let mut reply = subscriber.ask(&call(self.number == FIRST_BEAT + 1)).await?;
        if matches!(refusal(&reply), Some(("NOSCRIPT", _))) {
            reply = subscriber.ask(&call(true)).await?;
        }
        let (salt, time, sign) = match &reply {
            Value::Array(parts) if parts.len() == 3 => {
                (text(&parts[0]), &parts[1], text(&parts[2]))
            }
            _ if is_redirection(&reply) => return Ok(Beat::Redirected),
            _ => return Err(Failure::of_script(&reply)),
        };
        session.clock.observe(Offset::of_reply(sent, time)?);
        let number = Some(self.number);
        if hears && session.echo.clone().wait_for(|heard| *heard == number).await.is_err() {
            return Err(Failure::Closed("the subscription ended".into()));
        }

        // There is no sign where scripts cannot run `INFO`.
        let sign = sign.unwrap_or_default();
        let news = signs && (sign.is_empty() || sign != self.sign.0);
        if signs {
            self.sign = (sign.into(), sent);
        }
        let every = if self.dozing { DOZING_INFO_EVERY } else { INFO_EVERY };
        if news || known.informs && sent - self.informed >= every {
            self.informed = sent;
        }
        // A new slot map pokes.
        let moved = poked && !is_first(shared, node, &known.salt_key);
        let same = salt == Some(&known.salt) && !node.suspect.load(SeqCst) && !moved;
        Ok(if same { Beat::Same } else { Beat::Changed })
    }

    /// Returns whether the server's identity is as it was.
    async fn inform(&self) -> Result<bool, Failure> {
        let Self { shared, node, session, .. } = *self;
        let reply = session.subscriber.clone().ask(&redis::cmd("INFO")).await?;
        let info = Info::of(&reply);
        info.check(&shared.topology)?;
        session.note_usage(shared, node, info.usage());
        let history = session.identity.lock().history.clone();
        Ok(info.get("master_replid") == history.as_deref() && !node.suspect.load(SeqCst))
    }

    async fn subscribe(&self) -> Result<bool, Failure> {
        let Self { shared, session, .. } = *self;
        let channels = shared.channels(&session.pulse);
        let hears = session.subscriber.clone().subscribe(&channels).await?;
        if hears {
            shared.tell(|listener| listener.gap());
            session.hears.store(true, SeqCst);
        }
        Ok(hears)
    }

    /// A cluster passes a `PUBLISH` to every node, and an `SPUBLISH` only within its shard.
    ///
    /// A former channel is kept: if its slot moved as we left it, two replies would come for one
    /// command. Keeping it costs one reconnection, if that slot ever moves.
    async fn subscribe_in_slot(&self, salt_key: &str) -> Result<Option<String>, Failure> {
        let tag = salt_key.rfind('{').map_or("", |start| &salt_key[start..]);
        let channel = format!("{}:{tag}", self.session.pulse);
        let mut subscriber = self.session.subscriber.clone();
        let reply = subscriber.ask(redis::cmd("SSUBSCRIBE").arg(&channel)).await?;
        Ok(refusal(&reply).is_none().then_some(channel))
    }

    async fn identify(&mut self) -> Result<(), Failure> {
        let Self { shared, node, session, .. } = *self;
        let (known, mut connection) = (session.identity.lock().clone(), session.subscriber.clone());
        let (found, usage, _) =
            Identity::find(shared, node, &mut connection, self.history, Some(&known)).await?;
        if found != known {
            let is_whole = found.only_renames(&known);
            if !is_whole {
                session.clock.unsettle();
            }
            node.note_epoch(found.epoch(), is_whole);
            // First, so that no reader pairs the new epoch with one that has become void.
            session.former_epoch.store(if is_whole { &known } else { &found }.epoch(), SeqCst);
            session.epoch.store(found.epoch(), SeqCst);
            *session.identity.lock() = found;
            if !is_whole {
                shared.tell(|listener| listener.gap());
            }
        }
        session.note_usage(shared, node, usage);
        Ok(())
    }
}
