//! Local copies of tracked values, for a read that must ask Redis.
//!
//! Redis has no entry for such a value. It does have the marks of hand-written evictions, and so
//! can tell whether one is still on its way here.

use crate::clock::Tick;
use crate::dependency::{Dependencies, Watchlist};
use crate::instance::Core;
use crate::key::Key;
use crate::local::LocalCopy;

/// The copies of `keys`, by their places. If Redis cannot vouch for all of them, none.
pub(super) async fn tracked_copies(
    core: &Core,
    keys: Vec<(usize, &Key)>,
) -> Vec<(usize, LocalCopy)> {
    // Read first: it vouches only for the removals that came before it.
    let heard = core.engine().liveness.all();
    let mut since = Tick::NEVER;
    let mut sources = Vec::new();
    let mut copies = Vec::new();
    for (place, key) in keys {
        let Some(copy) = core.local().copies().find_tracked(key) else { continue };
        since = since.min(heard.max(copy.fetched));
        sources.extend(core.space().sources_of(&key.target));
        copies.push((place, copy));
    }
    let watchlists = copies.iter().flat_map(|(_, copy)| &copy.held.watchlist).collect();
    let watched = Watchlist::sources_of(watchlists);
    sources.extend(watched.into_iter().filter(|source| source.marks_last().is_some()));
    if !copies.is_empty() && !Dependencies::are_unwritten(sources, since, core.token_life()).await {
        copies.clear();
    }
    copies
}
