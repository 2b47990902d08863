//! Reading one key.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::{Body, boxed};
use crate::cache::{Cache, Outcome};
use crate::codec::Comparer;
use crate::context;
use crate::dependency::{FRAME, serve_stand_in};
use crate::instance::Core;
use crate::key::{AnyKey, AnyValue, Erased, Key, Lookup, Value, restore};
use crate::local::Reader;
use crate::read::{Caller, Mode, Read};
use crate::telemetry::{Warning, note_lookup};
use crate::transaction::Parameters;

pub enum Probe<R, V> {
    Hit(R),
    Miss(Miss<V>),
}

/// A key that the local tier could not answer at once.
pub struct Miss<V>(Box<Read>, PhantomData<fn() -> V>);

pub enum Resolved<R, V> {
    Ready(R),
    Load(Load<V>),
    /// A result to return now, and a reload to run in the background.
    Refresh(R, Load<V>),
}

/// The duty to run the body. Dropping it passes that to whoever waits.
pub struct Load<V>(Option<Box<Read>>, PhantomData<fn() -> V>);

/// Tries the local tier with a borrowed key, and owns the key only if that fails.
#[inline]
pub fn probe<K: AnyKey, V: AnyValue, Q, Via, R>(
    cache: &Cache<K, V>,
    key: &Q,
    mut reader: Reader,
) -> Probe<R, V>
where
    Q: Lookup<K, Via> + ?Sized,
    R: Outcome<V>,
{
    if let Some(bound) = cache.bound_plainly() {
        reader.audits = reader.audits && bound.audit.picks();
        if !reader.audits
            && let Some(hit) = bound.local.hit(key, reader, R::from_cached)
        {
            return Probe::Hit(hit);
        }
        return probe_in_context(cache, key, reader, true);
    }
    probe_in_context(cache, key, reader, false)
}

#[inline(never)]
fn probe_in_context<K: AnyKey, V: AnyValue, Q, Via, R>(
    cache: &Cache<K, V>,
    key: &Q,
    mut reader: Reader,
    has_drawn: bool,
) -> Probe<R, V>
where
    Q: Lookup<K, Via> + ?Sized,
    R: Outcome<V>,
{
    note_lookup();
    let bound = cache.bound();
    reader.audits = reader.audits && (has_drawn || bound.audit.picks());
    if !context::is_plain()
        && !reader.audits
        && Read::may_skip(&bound.core)
        && let Some(hit) = bound.local.hit(key, reader, R::from_cached)
    {
        return Probe::Hit(hit);
    }
    let read = read_of(&bound.core, bound.key_to_read(key.to_key()), reader, R::absent().is_some());
    Probe::Miss(Miss(read, PhantomData))
}

fn read_of(core: &Arc<Core>, key: Key, reader: Reader, takes_absence: bool) -> Box<Read> {
    Box::new(Read::new(core.clone(), [key], Caller { takes_absence, ..Caller::new(reader) }))
}

fn typed<R: Outcome<V>, V: AnyValue>(value: Value) -> R {
    R::from_cached(value.map(restore)).expect("absence is served only where it can be returned")
}

fn erased<R: Outcome<V>, V: AnyValue>(result: &R) -> Value {
    result.value().map(|value| Arc::new(value.clone()) as Erased)
}

/// Finishes a step that cannot wait, because it involves only the process.
fn at_once<T>(step: impl Future<Output = T>) -> T {
    tokio::task::coop::unconstrained(step).now_or_never().expect("an in-process step does not wait")
}

impl<V: AnyValue> Miss<V> {
    pub fn given(&mut self, parameters: Parameters, caches_below: usize) {
        let caller = self.0.caller();
        caller.parameters = parameters;
        caller.caches_below = caches_below;
    }

    pub fn compares_by(&self, comparer: Comparer) {
        self.0.core().learn_to_compare(comparer);
    }

    pub fn in_background(&mut self) {
        self.0.caller().mode = Mode::Background;
        let core = self.0.core();
        let idle = core.config().stale_for.is_zero() && core.config().refresh_ahead.is_zero();
        // Not a panic: an operator may switch those off through the settings.
        if idle && core.config().holds_values() {
            let what = "`background` has no effect, because the cache has no `stale_for` or \
                        `refresh_ahead`";
            if core.telemetry().may_warn(Warning::Background) {
                tracing::error!(cache = core.name(), "{what}");
            }
            core.deny(what);
        }
    }

    pub(crate) async fn get(mut self) -> Option<V> {
        boxed::get(&mut self.0).await;
        self.0.into_answer().flatten().map(restore)
    }

    pub async fn resolve<R: Outcome<V>>(mut self) -> Resolved<R, V> {
        let meanwhile = boxed::resolve(&mut self.0).await;
        self.resolved(meanwhile)
    }

    fn resolved<R: Outcome<V>>(self, meanwhile: Option<Value>) -> Resolved<R, V> {
        match meanwhile {
            _ if self.0.is_answered() => {
                Resolved::Ready(typed(self.0.into_answer().expect("answered")))
            }
            Some(value) => Resolved::Refresh(typed(value), Load(Some(self.0), PhantomData)),
            None => Resolved::Load(Load(Some(self.0), PhantomData)),
        }
    }

    pub fn resolve_now<R: Outcome<V>>(mut self) -> Resolved<R, V> {
        self.0.caller().mode = Mode::Blocking;
        at_once(self.resolve())
    }
}

impl<V: AnyValue> Load<V> {
    /// Runs the body as if there were no cache.
    pub fn bypass() -> Self {
        Self(None, PhantomData)
    }

    pub fn run<'a, F: Future>(&self, body: Pin<&'a mut F>) -> Body<'a, F> {
        Body::in_frame(self.0.as_deref().and_then(Read::frame), body)
    }

    /// Runs a body that is not async. As `FnOnce`, unlike `FnMut`, it may return what it borrows.
    pub fn call<R>(&self, body: impl FnOnce() -> R) -> R {
        let frame = self.0.as_deref().and_then(Read::frame);
        let mut body = Some(body);
        let mut result = None;
        context::during(&FRAME, &frame, &mut || result = body.take().map(|body| body()));
        result.expect("it has run")
    }

    /// Stores and shares `result`, or replaces an error with an entry that `stale_if_error` allows.
    pub async fn finish<R: Outcome<V>>(self, result: R, store: bool) -> R {
        let Some(read) = self.0 else { return result };
        let failed = result.failed();
        // Moved and taken back, so that a value which nothing keeps is never copied.
        let made = result.into_value().map(|value| Arc::new(value) as Erased);
        let instead = boxed::finish(read, failed, made.as_ref().ok().cloned(), store).await;
        match (instead, made) {
            (Some(value), _) => typed(value),
            (None, Ok(value)) => typed(Some(value)),
            (None, Err(result)) => result,
        }
    }

    /// For how long it is worth finishing after its caller has gone, if its result would be stored.
    pub fn outlives_for(&self) -> Option<Duration> {
        let read = self.0.as_ref().filter(|read| read.is_leading())?;
        Some(read.core().options().load_wait)
    }

    pub fn is_audited(&self) -> bool {
        matches!(&self.0, Some(read) if read.is_audited())
    }

    /// As `Rows` has it, for the breaker's code. With one key, there is nothing else to load.
    pub fn only_audits(&self) -> bool {
        self.is_audited()
    }

    /// Whether an audit wants the body to run once more. It asks for that only once.
    pub fn runs_again<R: Outcome<V>>(&mut self, result: &R) -> bool {
        match &mut self.0 {
            Some(read) if result.failed() => read.retries_audit(),
            Some(read) if read.is_audited() => read.compare(&mut |_| erased(result)),
            _ => false,
        }
    }

    pub fn finish_now<R: Outcome<V>>(self, result: R, store: bool) -> R {
        at_once(self.finish(result, store))
    }

    /// A breaker rejected the load. Without a result from here, the caller uses its fallback.
    pub async fn rescue<R: Outcome<V>>(self) -> Option<R> {
        if !self.is_audited() {
            serve_stand_in();
        }
        let mut read = self.0?;
        read.give_up();
        if boxed::rescue(&mut read).await { read.into_answer().map(typed) } else { None }
    }
}
