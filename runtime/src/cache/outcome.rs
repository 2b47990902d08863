/// What a cached function may return for a cache of `V`: `V`, `Option<V>`, `Result<V, E>` or
/// `Result<Option<V>, E>`.
///
/// `None` is remembered as absence. An error is never stored, though the option `not_found` of
/// [`#[cacheable]`](macro@crate::cacheable) takes one for absence. The trait is not for implementing.
#[diagnostic::on_unimplemented(
    message = "the return type `{Self}` does not fit a cache of `{V}`",
    label = "this return type",
    note = "return `{V}`, `Option<{V}>`, `Result<{V}, E>` or `Result<Option<{V}>, E>`"
)]
pub trait Outcome<V>: Sized {
    #[doc(hidden)]
    fn from_value(value: V) -> Self;

    /// How this type says that there is no such row, if it can.
    #[doc(hidden)]
    fn absent() -> Option<Self>;

    #[doc(hidden)]
    fn value(&self) -> Option<&V>;

    /// Gives itself back if it has no value.
    #[doc(hidden)]
    fn into_value(self) -> Result<V, Self>;

    #[doc(hidden)]
    fn failed(&self) -> bool;

    #[doc(hidden)]
    #[inline]
    fn from_cached(cached: Option<V>) -> Option<Self> {
        cached.map(Self::from_value).or_else(Self::absent)
    }
}

macro_rules! outcome {
    (<$($generic:ident),*> $shape:ty, $value:ident => $wrapped:expr, $absent:expr, $found:pat, $failed:pat $(if $never:expr)?) => {
        #[diagnostic::do_not_recommend]
        impl<$($generic),*> Outcome<V> for $shape {
            #[inline]
            fn from_value($value: V) -> Self {
                $wrapped
            }

            #[inline]
            fn absent() -> Option<Self> {
                $absent
            }

            #[allow(unreachable_patterns, clippy::match_as_ref, clippy::manual_ok_err)]
            fn value(&self) -> Option<&V> {
                match self {
                    $found => Some($value),
                    _ => None,
                }
            }

            #[allow(unreachable_patterns)]
            fn into_value(self) -> Result<V, Self> {
                match self {
                    $found => Ok($value),
                    other => Err(other),
                }
            }

            #[allow(clippy::redundant_pattern_matching)]
            fn failed(&self) -> bool {
                matches!(self, $failed $(if $never)?)
            }
        }
    };
}

outcome!(<V> V, value => value, None, value, _ if false);
outcome!(<V> Option<V>, value => Some(value), Some(None), Some(value), _ if false);
outcome!(<V, E> Result<V, E>, value => Ok(value), None, Ok(value), Err(_));
outcome!(<V, E> Result<Option<V>, E>, value => Ok(Some(value)), Some(Ok(None)), Ok(Some(value)), Err(_));
