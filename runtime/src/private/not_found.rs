//! `not_found`: an error that stands for absence.
//!
//! The steps of a read see an [`OrAbsent`] in place of the function's result. To them, and to a
//! breaker, such an error is then what `None` is.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::breaker::Fallible;
use super::check::Typed;
use super::verdict::{Verdict, check};
use crate::cache::Outcome;
use crate::cache::call::{Body, Load};
use crate::key::AnyValue;

pub enum OrAbsent<R> {
    /// A value, or an error that is a failure.
    Other(R),
    /// The error that the body has just returned, which its own caller gets as it is.
    NotFound(R),
    Remembered,
}

impl<V, E> OrAbsent<Result<V, E>> {
    fn of(result: Result<V, E>, means_absence: fn(&E) -> bool) -> Self {
        if result.as_ref().is_err_and(means_absence) {
            Self::NotFound(result)
        } else {
            Self::Other(result)
        }
    }

    #[inline]
    pub fn into_returned(self) -> Result<Result<V, E>, NeedsError<V, E>> {
        match self {
            Self::Other(result) | Self::NotFound(result) => Ok(result),
            Self::Remembered => Err(NeedsError(PhantomData)),
        }
    }
}

/// Takes the error for a remembered absence, so that one of a wrong type is blamed itself.
pub struct NeedsError<V, E>(PhantomData<fn(E) -> V>);

impl<V, E> NeedsError<V, E> {
    #[inline]
    pub fn with_error(self, error: E) -> Result<V, E> {
        Err(error)
    }
}

#[diagnostic::do_not_recommend]
impl<V, E> Outcome<V> for OrAbsent<Result<V, E>> {
    #[inline]
    fn from_value(value: V) -> Self {
        Self::Other(Ok(value))
    }

    #[inline]
    fn absent() -> Option<Self> {
        Some(Self::Remembered)
    }

    fn value(&self) -> Option<&V> {
        match self {
            Self::Other(Ok(value)) => Some(value),
            _ => None,
        }
    }

    fn into_value(self) -> Result<V, Self> {
        match self {
            Self::Other(Ok(value)) => Ok(value),
            other => Err(other),
        }
    }

    fn failed(&self) -> bool {
        matches!(self, Self::Other(Err(_)))
    }
}

/// Requests for rows that do not exist must not be able to open a breaker.
impl<V, E: 'static> Fallible for OrAbsent<Result<V, E>> {
    type Value = Self;
    type Error = E;

    fn into_result(self) -> Result<Self, E> {
        match self {
            Self::Other(Err(failure)) => Err(failure),
            answer => Ok(answer),
        }
    }

    fn from_result(result: Result<Self, E>) -> Self {
        result.unwrap_or_else(|failure| Self::Other(Err(failure)))
    }
}

/// A [`Body`] whose result is an [`OrAbsent`].
pub struct BodyOrAbsent<'a, F, E> {
    body: Body<'a, F>,
    means_absence: fn(&E) -> bool,
}

impl<F: Future<Output = Result<V, E>>, V, E> Future for BodyOrAbsent<'_, F, E> {
    type Output = OrAbsent<Result<V, E>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { body, means_absence } = self.get_mut();
        Pin::new(body).poll(cx).map(|result| OrAbsent::of(result, *means_absence))
    }
}

impl<V: AnyValue> Load<V> {
    pub fn run_or_absent<'a, F: Future<Output = Result<V, E>>, E>(
        &self,
        body: Pin<&'a mut F>,
        means_absence: fn(&E) -> bool,
    ) -> BodyOrAbsent<'a, F, E> {
        BodyOrAbsent { body: self.run(body), means_absence }
    }

    pub fn call_or_absent<E>(
        &self,
        body: impl FnOnce() -> Result<V, E>,
        means_absence: fn(&E) -> bool,
    ) -> OrAbsent<Result<V, E>> {
        OrAbsent::of(self.call(body), means_absence)
    }
}

check! {
    #[diagnostic::on_unimplemented(
        message = "`not_found` needs the return type `Result<{V}, E>`, and this is `{Self}`",
        label = "this return type",
        note = "a function that returns an `Option` needs no `not_found`: its `None` is remembered"
    )]
    ReturnsResult<V> if ResultOf<V>
}

pub trait ResultOf<V> {}

impl<V, E> ResultOf<V> for Result<V, E> {}

impl<'a, K, V> Typed<'a, K, V> {
    #[inline]
    pub fn returning_or_absent<R: ReturnsResult<V, W>, W: Verdict>(
        &self,
    ) -> W::Of<Typed<'a, K, V, OrAbsent<R>>> {
        W::pass(Typed(self.0, PhantomData))
    }
}
