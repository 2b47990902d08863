//! Reading many keys at once.

use std::pin::Pin;
use std::sync::Arc;

use foldhash::HashSet;

use super::{Body, boxed};
use crate::cache::{Bound, Cache};
use crate::codec::Comparer;
use crate::dependency::serve_stand_in;
use crate::key::{AnyKey, AnyValue, Erased, Key, Lookup, Value, peek, restore};
use crate::local::Reader;
use crate::read::{Caller, Read};
use crate::telemetry::{Warning, note_lookup};
use crate::transaction::Parameters;

pub(crate) struct Batch<K, V> {
    bound: Bound<K, V>,
    reader: Reader,
    parameters: Parameters,
    /// Whether a local copy may be taken at once.
    takes_copies: bool,
    given: HashSet<K>,
    hits: Vec<(K, V)>,
    /// Those that the local tier could not answer at once.
    keys: Vec<Key>,
    read: Option<Box<Read>>,
    loaded: Option<Vec<Option<Value>>>,
    is_rejected: bool,
}

impl<K: AnyKey, V: AnyValue> Batch<K, V> {
    pub(crate) fn new(cache: &Cache<K, V>, mut reader: Reader) -> Self {
        note_lookup();
        let bound = cache.bound().into_owned();
        reader.audits = reader.audits && bound.audit.picks();
        Self {
            takes_copies: !reader.audits && Read::may_skip(&bound.core),
            reader,
            parameters: Parameters::DIRECT,
            bound,
            given: HashSet::default(),
            hits: Vec::new(),
            keys: Vec::new(),
            read: None,
            loaded: None,
            is_rejected: false,
        }
    }

    pub(crate) fn key<Q: Lookup<K, Via> + ?Sized, Via>(&mut self, key: &Q) {
        let owned = key.to_key();
        if !self.given.insert(owned.clone()) {
            return;
        }
        let hit =
            if self.takes_copies { self.bound.local.hit(key, self.reader, Some) } else { None };
        match hit {
            Some(hit) => self.hits.extend(hit.map(|value| (owned, value))),
            None => self.keys.push(self.bound.key_to_read(owned)),
        }
    }

    pub(crate) fn given(&mut self, parameters: Parameters, comparer: Comparer) {
        self.parameters = parameters;
        self.bound.core.learn_to_compare(comparer);
    }

    fn start(&mut self) -> Option<&mut Read> {
        if self.keys.is_empty() {
            return None;
        }
        let parameters = std::mem::replace(&mut self.parameters, Parameters::DIRECT);
        let caller = Caller { parameters, ..Caller::new(self.reader) };
        let read = Read::new(self.bound.core.clone(), self.keys.iter().cloned(), caller);
        Some(self.read.insert(Box::new(read)))
    }

    pub(crate) async fn get(&mut self) {
        if let Some(read) = self.start() {
            boxed::get(read).await;
        }
    }

    pub(crate) async fn resolve(&mut self) {
        if let Some(read) = self.start() {
            boxed::resolve(read).await;
        }
    }

    fn answers(&self) -> impl Iterator<Item = (&K, Option<&Value>)> {
        let keys = self.keys.iter().map(|key| peek(&key.typed));
        keys.zip(self.read.iter().flat_map(|read| read.answers()))
    }

    /// The keys to load, each once, in the order given.
    pub(crate) fn missing(&self) -> impl Iterator<Item = &K> {
        self.answers().filter(|(_, answer)| answer.is_none()).map(|(key, _)| key)
    }

    /// Call it once.
    pub(crate) fn take_hits(&mut self) -> Vec<(K, V)> {
        let mut hits = std::mem::take(&mut self.hits);
        hits.extend(
            self.answers()
                .filter_map(|(key, answer)| Some((key.clone(), restore(answer?.clone()?)))),
        );
        hits
    }

    pub(crate) fn run<'a, F: Future>(&self, body: Pin<&'a mut F>) -> Body<'a, F> {
        Body::in_frame(self.read.as_deref().and_then(Read::frame), body)
    }

    /// `value_of` gives a missing key's value or absence, or `None` if it is not to be stored.
    pub(crate) fn loaded(&mut self, mut value_of: impl FnMut(&K) -> Option<Option<V>>) {
        let erase = |value: Option<V>| value.map(|value| Arc::new(value) as Erased);
        self.loaded = Some(self.missing().map(|key| value_of(key).map(erase)).collect());
    }

    /// The body gave a list whose rows are not one for each id, so none of them is stored.
    pub(crate) fn loaded_unmatched(&mut self) {
        self.loaded(|_| None);
        self.bound.core.misuse(
            Warning::Unmatched,
            "a batch returned two rows with one `id`, or a row that was not asked for, so nothing \
             is stored; for several rows to an id, return a map of `Vec`s",
        );
    }

    pub(crate) fn is_audited(&self) -> bool {
        self.read.as_deref().is_some_and(Read::is_audited)
    }

    pub(crate) fn only_audits(&self) -> bool {
        self.read.as_deref().is_some_and(Read::only_audits)
    }

    /// As [`Read::compare`].
    pub(crate) fn compare(&mut self, row: impl Fn(&K) -> Option<V>) -> bool {
        let mut value_of = |key: &Key| row(peek(&key.typed)).map(|it| Arc::new(it) as Erased);
        self.read.as_mut().is_some_and(|read| read.compare(&mut value_of))
    }

    /// As [`Read::retries_audit`].
    pub(crate) fn retries_audit(&mut self) -> bool {
        self.read.as_mut().is_some_and(|read| read.retries_audit())
    }

    pub(crate) fn is_rejected(&self) -> bool {
        self.is_rejected
    }

    /// A breaker rejected the load, so the result is a fallback.
    pub(crate) fn reject(&mut self) {
        if !self.only_audits() {
            serve_stand_in();
        }
        self.is_rejected = true;
        if let Some(read) = &mut self.read {
            read.give_up();
        }
    }

    /// Stores what was `loaded`. If nothing was, the load failed, and this returns whether
    /// `stale_if_error` has turned every missing key into a hit.
    pub(crate) async fn finish(&mut self) -> bool {
        let Some(read) = &mut self.read else { return false };
        match self.loaded.take() {
            Some(values) => {
                boxed::fill(read, values).await;
                false
            }
            None if self.is_rejected => boxed::rescue(read).await,
            None => boxed::fail(read).await,
        }
    }
}
