//! The time for which one subscription to a primary lasts, and the connections that share it.

use std::pin::pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{PushInfo, PushKind, Value};
use tokio::sync::{Notify, watch};

use super::Shared;
use super::bus::{self, News};
use super::connection::{Connection, Failure, in_time, text};
use super::endpoint::{Address, Topology};
use super::identity::Identity;
use super::info::Usage;
use super::node::Node;
use super::pieces::Freight;
use super::probe::{self, Split};
use super::read_queues::ReadQueues;
use super::script::Guard;
use super::server_clock::ServerClock;
use super::{inquiry, read_leases, readers};
use crate::base::background::{self, within};
use crate::base::clock::{Tick, nanos};
use crate::store::Origin;

/// After an outage, reads wait this long for other instances to deliver their queued writes.
const GRACE: Duration = Duration::from_millis(400);

/// The number of the last heartbeat that came back, or `None` once the subscription has ended.
pub(super) type Echo = watch::Receiver<Option<u64>>;

/// A connection, and whether the server has closed it.
struct Watched(Connection, Arc<AtomicBool>);

impl Watched {
    async fn open(address: &Address) -> Result<Self, Failure> {
        let closed = Arc::new(AtomicBool::new(false));
        let flag = closed.clone();
        let on_push = move |push: PushInfo| {
            flag.fetch_or(push.kind == PushKind::Disconnection, Relaxed);
        };
        Ok(Self(Connection::open(address, on_push).await?, closed))
    }
}

/// A new pair of connections, one of them subscribed.
pub(super) struct Opened {
    commands: Watched,
    subscriber: Connection,
    hears: bool,
    pulse: String,
    echo: Echo,
}

impl Opened {
    pub(super) async fn open(shared: &Arc<Shared>, node: &Arc<Node>) -> Result<Self, Failure> {
        let number = format!("{:016x}", rand::random::<u64>());
        let pulse = format!("{}:{number}", shared.preamble.channel);
        let (heard, echo) = watch::channel(Some(0));
        let ear = Ear { shared: Arc::downgrade(shared), node: Arc::downgrade(node), number, heard };
        let open = async {
            let mut subscriber =
                Connection::open(&node.address, move |push| ear.hear(push)).await?;
            let hears = subscriber.subscribe(&shared.channels(&pulse)).await?;
            Ok((subscriber, hears))
        };
        let open = futures_util::future::try_join(open, Watched::open(&node.address));
        let ((subscriber, hears), commands) = in_time(shared.open_timeout, open).await?;
        Ok(Self { commands, subscriber, hears, pulse, echo })
    }
}

/// Handles what is pushed to a subscriber, in order.
struct Ear {
    shared: Weak<Shared>,
    node: Weak<Node>,
    /// The end of its heartbeat channel's name.
    number: String,
    heard: watch::Sender<Option<u64>>,
}

impl Ear {
    fn hear(&self, push: PushInfo) {
        let Some(shared) = self.shared.upgrade() else { return };
        match (push.kind, &push.data[..]) {
            // A cluster ends a sharded subscription when its slot moves.
            (PushKind::Disconnection | PushKind::SUnsubscribe, _) => {
                self.heard.send_replace(None);
            }
            (PushKind::Message, [channel, Value::BulkString(message)])
                if text(channel) == Some(&shared.preamble.channel) =>
            {
                self.pass_on(&shared, message);
            }
            (PushKind::Message, [channel, call]) if text(channel) == Some(&shared.calls) => {
                if let Some(call) = text(call).and_then(bus::read_call) {
                    shared.tell(|listener| listener.called(call));
                } else if let Some(summary) = text(call).and_then(|it| it.strip_prefix('=')) {
                    read_leases::learn(&shared, summary);
                } else if let Some((node, question)) = self.node.upgrade().zip(text(call)) {
                    inquiry::heard_question(&shared, &node, question);
                }
            }
            (PushKind::Message | PushKind::SMessage, [_, beat]) => {
                if let Some(beat) = text(beat).and_then(|beat| beat.lines().next()?.parse().ok()) {
                    self.heard.send_replace(Some(beat));
                } else if let Some((node, message)) = self.node.upgrade().zip(text(beat)) {
                    readers::hear(&shared, &node, &self.number, message)
                        .or_else(|| shared.inquiries.heard_answer(message));
                }
            }
            _ => {}
        }
    }

    fn pass_on(&self, shared: &Shared, message: &[u8]) {
        let Some(listener) = shared.listener.upgrade() else { return };
        let news = bus::read(message, &shared.preamble.greeting);
        if matches!(news.first(), Some(News::Written(_))) && bus::names_database(message) {
            shared.inquiries.heard_write(bus::sender(message).unwrap_or_default());
        }
        for news in news {
            match news {
                News::Written(name) => listener.written(name),
                News::LeaseEnded(name) => listener.lease_ended(name),
                News::NewSalt => self.node.upgrade().iter().for_each(|node| node.poke.notify_one()),
                News::Unreadable => return listener.gap(),
            }
        }
    }
}

/// The subscription of a session that has failed. After a mere stall it still has every message.
pub(super) struct Trail {
    _subscriber: Connection,
    pulse: String,
    echo: Echo,
    epoch: u64,
    since: Tick,
}

impl Trail {
    /// Whether it has heard all that was published until now.
    async fn is_whole(&self, commands: &mut Connection) -> bool {
        let (number, mut echo) = (rand::random::<u64>(), self.echo.clone());
        let probe = async {
            let reply = commands.ask(redis::cmd("PUBLISH").arg(&self.pulse).arg(number)).await?;
            let ends = |heard: &Option<u64>| heard.is_none_or(|heard| heard == number);
            Ok(reply != Value::Int(0) && echo.wait_for(ends).await.is_ok_and(|it| it.is_some()))
        };
        in_time(GRACE / 2, probe).await.unwrap_or(false)
    }
}

pub(super) struct Session {
    address: Address,
    place: u8,
    /// Nothing published after this has been missed.
    pub(super) began: Tick,
    pub(super) readable_from: Tick,
    /// Whether the last session's subscription missed nothing before this one began.
    pub(super) continues: bool,
    pub(super) subscriber: Connection,
    /// False until a full server takes the subscription, and once that has ended. Evictions cannot
    /// wait for a new one, so the session is used meanwhile, but confirms no local copy.
    pub(super) hears: AtomicBool,
    /// A channel that only `subscriber` listens to.
    pub(super) pulse: String,
    pub(super) echo: Echo,
    commands: tokio::sync::Mutex<Watched>,
    pub(super) identity: Mutex<Identity>,
    pub(super) epoch: AtomicU64,
    pub(super) former_epoch: AtomicU64,
    pub(super) usage: Mutex<Usage>,
    pub(super) clock: ServerClock,
    pub(super) split: Split,
    /// Until when the server counts as full, having refused to store.
    pub(super) full_until: AtomicU64,
    /// Whether it has been read or written since the last heartbeat, which `woken` announces.
    pub(super) used: AtomicBool,
    pub(super) woken: Notify,
    /// The time, in nanoseconds, that large requests in flight may add to anyone's wait.
    backlog: AtomicU64,
    /// When the connection for commands last gave an answer.
    answered: AtomicU64,
    pub(super) freight: Freight,
    pub(super) queues: ReadQueues,
}

impl Session {
    /// `history` is the replication id that this address last had.
    pub(super) async fn begin(
        shared: &Shared,
        node: &Node,
        Opened { commands, subscriber, hears, pulse, echo }: Opened,
        history: &mut Option<String>,
        trail: Option<&Trail>,
    ) -> Result<Self, Failure> {
        let began = Tick::now();
        // One deadline for all of these would keep a slow link from ever connecting.
        let mut connection = commands.0.each_within(shared.slow_timeout);
        let (identity, usage, offset) =
            Identity::find(shared, node, &mut connection, history, None).await?;
        if hears {
            same_server(&mut connection, &pulse).await?;
        }
        read_leases::look_ahead(shared, &mut connection, &identity.salt_key).await?;
        let bus = (&*pulse, hears.then(|| echo.clone()));
        let split = probe::run(shared, node, &mut connection, bus).await?;
        node.note_epoch(identity.epoch(), false);
        node.lossy.fetch_or(usage.has_dropped_keys(), SeqCst);
        let trail = trail.filter(|trail| hears && trail.epoch == identity.epoch());
        let continues = match trail {
            Some(trail) => trail.is_whole(&mut connection).await,
            None => false,
        };
        let grace = match trail.filter(|_| continues) {
            _ if shared.start.borrow().is_none() => Duration::ZERO,
            // After a brief stall the others are back as quickly.
            Some(trail) => (trail.since.elapsed() / 4).clamp(GRACE / 4, GRACE),
            None => GRACE,
        };
        Ok(Self {
            address: node.address.clone(),
            place: node.place,
            began,
            readable_from: Tick::now() + grace,
            continues,
            subscriber,
            hears: hears.into(),
            pulse,
            echo,
            commands: commands.into(),
            epoch: identity.epoch().into(),
            former_epoch: identity.epoch().into(),
            identity: identity.into(),
            usage: usage.into(),
            clock: ServerClock::new(offset),
            split,
            full_until: AtomicU64::new(0),
            used: AtomicBool::new(false),
            woken: Notify::new(),
            backlog: AtomicU64::new(0),
            answered: AtomicU64::new(0),
            freight: Freight::default(),
            queues: ReadQueues::default(),
        })
    }

    pub(super) fn origin(&self) -> Origin {
        let (epoch, former) = (self.epoch.load(SeqCst), self.former_epoch.load(SeqCst));
        Origin { epoch, former, node: self.place }
    }

    /// The end of `pulse`, by which other instances know it.
    pub(super) fn pulse_number(&self) -> &str {
        self.pulse.rsplit(':').next().unwrap_or_default()
    }

    /// Sends each message to the heartbeat channel with that number, and does not wait.
    pub(super) fn publish(&self, shared: &Shared, messages: Vec<(String, String)>) {
        let mut pipeline = redis::pipe();
        for (number, message) in messages {
            pipeline
                .cmd("PUBLISH")
                .arg(format!("{}:{number}", shared.preamble.channel))
                .arg(message);
        }
        if !pipeline.is_empty() {
            let (mut connection, limit) = (self.subscriber.clone(), shared.timeout);
            background::spawn(async move { drop(within(limit, connection.send(&pipeline)).await) });
        }
    }

    /// Ends a doze of the heartbeat.
    pub(super) fn note_use(&self) {
        if !self.used.load(Relaxed) && !self.used.swap(true, SeqCst) {
            self.woken.notify_waiters();
        }
    }

    pub(super) fn note_usage(&self, shared: &Shared, node: &Node, usage: Usage) {
        // What was stored since the first key was dropped may have trusted a missing mark.
        if usage.has_dropped_keys() && !node.lossy.swap(true, SeqCst) && !shared.guest {
            node.distrust();
        }
        *self.usage.lock() = usage;
        shared.caution(self);
    }

    pub(super) fn guard(&self, node: &Node) -> Guard {
        let lasting_fences = self.usage.lock().spares_lasting_keys();
        Guard { lasting_fences, lossy: node.lossy.load(SeqCst) }
    }

    /// What works on this server, but at a price.
    pub(super) fn cautions(&self, shared: &Shared) -> Vec<String> {
        let hides_shards = (self.split.scripts && shared.topology != Topology::Cluster).then(|| {
            "one address stands for several shards, so a failover of one of them can go unnoticed \
             and bring old values back; connect with `cluster` if the service offers that"
                .to_owned()
        });
        let all = [self.usage.lock().caution(), self.identity.lock().caution(), hides_shards];
        all.into_iter().flatten().chain(self.address.caution()).collect()
    }

    pub(super) fn is_unsubscribed(&self) -> bool {
        self.echo.borrow().is_none()
    }

    pub(super) fn is_readable(&self) -> bool {
        self.readable_from <= Tick::now()
    }

    /// The background thread's connection. Servers close idle ones, which is no outage.
    pub(super) async fn commands(&self) -> Result<Connection, Failure> {
        let mut commands = self.commands.lock().await;
        if commands.1.load(Relaxed) {
            let mut opened = Watched::open(&self.address).await?;
            same_server(&mut opened.0, &self.pulse).await?;
            *commands = opened;
        }
        Ok(commands.0.clone())
    }

    /// Opens a further connection, on the runtime that polls it.
    pub(super) fn another(&self) -> impl Future<Output = Result<Connection, Failure>> + use<> {
        let (address, pulse) = (self.address.clone(), self.pulse.clone());
        async move {
            let mut connection = Connection::open(&address, drop).await?;
            same_server(&mut connection, &pulse).await?;
            Ok(connection)
        }
    }

    /// Waits for `work`, which may need `extra` time for its size, as may the work ahead of it.
    pub(super) async fn in_time<T>(
        &self,
        timeout: Duration,
        extra: Duration,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        struct Share<'a>(&'a AtomicU64, u64);
        impl Drop for Share<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(self.1, Relaxed);
            }
        }
        let ahead = Duration::from_nanos(self.backlog.fetch_add(nanos(extra), Relaxed));
        let _share = Share(&self.backlog, nanos(extra));
        in_time(timeout + ahead + extra, work).await
    }

    /// As `in_time` for a request on the connection for commands, which also goes on waiting while
    /// the requests ahead of it are being answered.
    pub(super) async fn in_turn<T>(
        &self,
        timeout: Duration,
        extra: Duration,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let mut work = pin!(work);
        let mut result = self.in_time(timeout, extra, &mut work).await;
        while let Err(Failure::Silent(limit)) = result {
            let left = (Tick(self.answered.load(Relaxed)) + timeout).remaining();
            if left.is_zero() {
                return Err(Failure::Silent(limit));
            }
            result = in_time(left, &mut work).await.map_err(|failure| match failure {
                Failure::Silent(more) => Failure::Silent(limit + more),
                other => other,
            });
        }
        result.inspect(|_| self.answered.store(Tick::now().0, Relaxed))
    }

    pub(super) fn into_trail(self: Arc<Self>) -> Option<Trail> {
        let (pulse, echo, epoch) = (self.pulse.clone(), self.echo.clone(), self.epoch.load(SeqCst));
        let _subscriber = self.subscriber.clone();
        self.hears.load(SeqCst).then(|| Trail {
            _subscriber,
            pulse,
            echo,
            epoch,
            since: Tick::now(),
        })
    }
}

/// Checks that `connection` leads to the very process that holds the subscription, and not to a
/// restarted or different one at the same address.
async fn same_server(connection: &mut Connection, pulse: &str) -> Result<(), Failure> {
    match connection.ask(redis::cmd("PUBLISH").arg(pulse).arg("")).await? {
        Value::Int(0) => Err(Failure::Closed("the subscription is not on this server".into())),
        Value::Int(_) => Ok(()),
        other => {
            Err(Failure::unexpected(&other)
                .advise("PUBLISH failed", "allow it, as evictions need it"))
        }
    }
}
