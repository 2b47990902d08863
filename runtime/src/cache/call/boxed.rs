//! The protocol's steps, behind boxes. A future is compiled in the crate that polls or boxes it, so
//! without these the whole protocol would be compiled again in each of the user's crates.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::breaker::places_held;
use crate::key::Value;
use crate::read::Read;
use crate::write::Call;

pub(super) fn get(read: &mut Read) -> BoxFuture<'_, ()> {
    read.get().boxed()
}

pub(super) fn resolve(read: &mut Read) -> BoxFuture<'_, Option<Value>> {
    read.caller().breakers = places_held();
    read.resolve().boxed()
}

pub(super) fn fill(read: &mut Read, values: Vec<Option<Value>>) -> BoxFuture<'_, ()> {
    read.fill(values).boxed()
}

pub(super) fn fail(read: &mut Read) -> BoxFuture<'_, bool> {
    read.fail().boxed()
}

/// For a load that was given up.
pub(super) fn rescue(read: &mut Read) -> BoxFuture<'_, bool> {
    read.rescue().boxed()
}

/// Ends the load of one key, which has `failed` or else has `made` a value or an absence. Gives
/// what, if anything, takes the place of that.
pub(super) fn finish(
    mut read: Box<Read>,
    failed: bool,
    made: Value,
    store: bool,
) -> BoxFuture<'static, Option<Value>> {
    if failed {
        return async move { if read.fail().await { read.into_answer() } else { None } }.boxed();
    }
    let is_audited = read.is_audited();
    if is_audited {
        read.compare(&mut |_| made.clone());
    }
    let value = (store && read.wants_values()).then_some(made);
    Box::pin(async move {
        read.fill(vec![value]).await;
        if is_audited { read.into_answer() } else { None }
    })
}

pub(super) fn before(call: &mut Call) -> BoxFuture<'_, ()> {
    call.before().boxed()
}

pub(super) fn after(call: &mut Call) -> BoxFuture<'_, ()> {
    call.after().boxed()
}
