//! A cache's state in a manager, with its types.

use std::any::type_name;
use std::sync::Arc;
use std::time::Duration;

use super::share::Share;
use crate::codec::{Codec, Failure, Gaps, Output, SerdeView, SharedValue};
use crate::config::Config;
use crate::instance::{Core, Engine, Typed};
use crate::key::{AnyKey, AnyValue, Erased, Key, Target, Unnameable, fingerprint, peek};
use crate::local::{Local, Weigher};

type Decode<V> = fn(Codec, &[u8]) -> Result<(V, Gaps), Failure>;

/// Spells a key for Redis. A `Cache::local` has none.
pub(super) type Namer<K> = fn(&K, &mut String) -> Result<(), Unnameable>;

/// What needs serde of a value: Redis and the audit.
pub(super) struct Serde<V> {
    encode: fn(Codec, &V, usize) -> Result<Output, Failure>,
    decode: Decode<V>,
    view: fn() -> SerdeView,
}

impl<V: SharedValue + 'static> Serde<V> {
    pub(super) const NEW: Self =
        Self { encode: Codec::encode, decode: Codec::decode, view: SerdeView::of::<V> };
}

/// The typed part of a declaration.
pub(super) struct Hooks<K, V> {
    pub(super) namer: Option<Namer<K>>,
    pub(super) serde: Option<Serde<V>>,
    pub(super) weigher: Option<Weigher<K, V>>,
    pub(super) ttl_from: Option<fn(&V) -> Duration>,
}

macro_rules! copy {
    ($($type:ident<$($of:ident),*>),*) => {$(
        impl<$($of),*> Copy for $type<$($of),*> {}

        impl<$($of),*> Clone for $type<$($of),*> {
            fn clone(&self) -> Self {
                *self
            }
        }
    )*};
}

copy!(Serde<V>, Hooks<K, V>);

impl<K: Eq + 'static, V: Send + Sync + 'static> Typed for Hooks<K, V> {
    fn same_key(&self, one: &Erased, other: &Erased) -> bool {
        peek::<K>(one) == peek::<K>(other)
    }

    fn key_type(&self) -> &'static str {
        type_name::<K>()
    }

    fn has_own_lives(&self) -> bool {
        self.ttl_from.is_some()
    }

    fn ttl_of(&self, value: &Erased) -> Option<Duration> {
        self.ttl_from.map(|ttl| ttl(peek(value)))
    }

    fn encode(&self, codec: Codec, value: &Erased, limit: usize) -> Result<Output, Failure> {
        (self.serde.ok_or("the cache is local")?.encode)(codec, peek(value), limit)
    }

    fn decode(&self, codec: Codec, bytes: &[u8]) -> Result<(Erased, Gaps), Failure> {
        let (value, gaps) = (self.serde.ok_or("the cache is local")?.decode)(codec, bytes)?;
        Ok((Arc::new(value), gaps))
    }

    fn serde_view(&self) -> Option<SerdeView> {
        Some((self.serde?.view)())
    }
}

pub(crate) struct Bound<K, V> {
    pub(crate) core: Arc<Core>,
    pub(crate) local: Local<K, V>,
    pub(crate) audit: Share,
    namer: Option<Namer<K>>,
}

impl<K, V> Clone for Bound<K, V> {
    fn clone(&self) -> Self {
        Self { core: self.core.clone(), local: self.local.clone(), ..*self }
    }
}

impl<K: AnyKey, V: AnyValue> Bound<K, V> {
    pub(super) fn new(
        name: &'static str,
        config: Config,
        hooks: Hooks<K, V>,
        engine: &Arc<Engine>,
    ) -> Self {
        let mut local = None;
        let mut copies = |parts| local.insert(Local::new(&config, hooks.weigher, parts)).copies();
        let core =
            Core::new(name, config, engine, hooks.namer.is_some(), Box::new(hooks), &mut copies);
        let audit = Share::new(engine.options.audit_of(&config));
        Self { core, local: local.expect("the core built it"), audit, namer: hooks.namer }
    }

    pub(crate) fn key(&self, key: K) -> Key {
        let key = self.key_to_read(key);
        self.core.compare_spelling(&key);
        key
    }

    /// As `key`. A read compares the spelling only if it misses, which spares a hit that work.
    pub(crate) fn key_to_read(&self, key: K) -> Key {
        match self.namer {
            Some(namer) if self.core.is_shared() => {
                let (target, usable) = self.core.name_key(&|name| namer(&key, name));
                Key { target, fingerprint: fingerprint(&key), typed: Arc::new(key), usable }
            }
            _ => Key {
                target: Target::unnamed(&key),
                typed: Arc::new(key),
                fingerprint: 0,
                usable: true,
            },
        }
    }

    /// A key in the process that equals `key` and is spelt differently, so that a write misses it.
    pub(crate) fn twin(&self, key: &Key) -> Option<Key> {
        if !self.core.is_shared() {
            return None;
        }
        let twin = self.local.twin(peek(&key.typed), key.target.id)?;
        self.core.warn_of_two_spellings();
        Some(self.key(twin))
    }
}
