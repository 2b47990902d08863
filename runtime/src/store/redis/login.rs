//! Credentials that the application renews.

use std::panic::{AssertUnwindSafe, RefUnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;

use super::connection::{Failure, refusal};
use crate::base::background::{self, sleep, within};
use crate::base::clock::Tick;

/// How long the provider, or the server that checks its answer, may take.
const LIMIT: Duration = Duration::from_secs(30);
/// How long a new connection waits for it, if there is an earlier answer to use.
const PATIENCE: Duration = Duration::from_millis(300);
/// Connections that open together, or again and again in an outage, share one answer.
const SHARED_FOR: Duration = Duration::from_secs(1);

/// A user and a password.
pub(super) type Credentials = (String, String);
type Asked = BoxFuture<'static, Result<Credentials, String>>;

pub(crate) struct Login {
    provider: Box<dyn Fn() -> Asked + Send + Sync>,
    pub(super) every: Duration,
    asked: Mutex<Option<(Shared<Asked>, Tick)>>,
    last: Mutex<Option<Credentials>>,
}

// The provider's panics are caught here. The manager's builder holds this, and is unwind-safe.
impl RefUnwindSafe for Login {}

impl Login {
    pub(crate) fn new(
        every: Duration,
        provider: impl Fn() -> Asked + Send + Sync + 'static,
    ) -> Self {
        Self {
            provider: Box::new(provider),
            every,
            asked: Mutex::default(),
            last: Mutex::default(),
        }
    }

    /// The question goes on if its caller gives up, so a slow provider still gets to answer.
    fn ask(self: &Arc<Self>) -> Shared<Asked> {
        let mut asked = self.asked.lock();
        if let Some((answer, since)) = &*asked
            && (answer.peek().is_none() || since.elapsed() < SHARED_FOR.min(self.every / 2))
        {
            return answer.clone();
        }
        let (login, (sender, answer)) = (self.clone(), tokio::sync::oneshot::channel());
        background::spawn(async move {
            let call = AssertUnwindSafe(async { (login.provider)().await }).catch_unwind();
            let result = match within(LIMIT, call).await {
                Some(Ok(result)) => result,
                Some(Err(_)) => Err("it panicked".into()),
                None => Err(Failure::Silent(LIMIT).to_string()),
            };
            match &result {
                Ok(credentials) => *login.last.lock() = Some(credentials.clone()),
                Err(cause) => tracing::warn!(cause, "the provider of Redis credentials failed"),
            }
            drop(sender.send(result));
        });
        let answer = answer.map(|it| it.unwrap_or(Err("it was cancelled".into()))).boxed().shared();
        // So that it is done even if nobody waits for it.
        background::spawn(answer.clone().map(drop));
        asked.insert((answer, Tick::now())).0.clone()
    }

    /// The provider's answer, or its last one if it fails or is slow.
    pub(super) async fn current(self: &Arc<Self>) -> Result<Credentials, Failure> {
        let (last, answer) = (self.last.lock().clone(), self.ask());
        match last {
            Some(last) => Ok(within(PATIENCE, answer).await.and_then(Result::ok).unwrap_or(last)),
            None => answer.await.map_err(|cause| {
                Failure::Refused(format!("the provider of credentials failed: {cause}"))
            }),
        }
    }

    /// Logs `connection` in again whenever the credentials change. A refusal leaves it as it was.
    pub(super) async fn renew(
        self: Arc<Self>,
        mut connection: MultiplexedConnection,
        mut used: Credentials,
    ) {
        loop {
            // Instances that started together should not all log in at once.
            sleep(self.every.mul_f64(rand::random_range(0.8..=1.0))).await;
            let Some(next) = self.ask().await.ok().filter(|next| *next != used) else { continue };
            let mut auth = redis::cmd("AUTH");
            auth.arg(&next.0).arg(&next.1);
            if let Some(Ok(reply)) = within(LIMIT, connection.send_packed_command(&auth)).await {
                match refusal(&reply) {
                    Some((code, _)) => {
                        tracing::warn!(code, "Redis refused the renewed credentials")
                    }
                    None => used = next,
                }
            }
        }
    }
}
