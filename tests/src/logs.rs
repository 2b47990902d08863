//! What the library logs.

use std::io;
use std::sync::{Arc, Mutex, Once, Weak};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

type Lines = Mutex<Vec<String>>;

static CAPTURES: Mutex<Vec<Weak<Lines>>> = Mutex::new(Vec::new());

/// Every line that `aftercommit` has logged, at any level, since [`Logs::capture`].
///
/// The library logs from a thread of its own, so this takes the global subscriber and also sees
/// the tests running beside yours: look for a name that only your test uses.
#[derive(Debug)]
pub struct Logs(Arc<Lines>);

impl Logs {
    /// Starts capturing.
    pub fn capture() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            let layer = tracing_subscriber::fmt::layer()
                .with_ansi(false)
                .without_time()
                .with_writer(|| Writer)
                .with_filter(Targets::new().with_target("aftercommit", Level::TRACE));
            tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))
                .expect("another global subscriber is installed");
            // A line that another thread first reached during that call would stay switched off.
            tracing::callsite::rebuild_interest_cache();
        });
        let lines = Arc::default();
        CAPTURES.lock().unwrap().push(Arc::downgrade(&lines));
        Self(lines)
    }

    /// The lines that contain `text`. Each has its level, target, message and fields.
    pub fn containing(&self, text: &str) -> Vec<String> {
        self.0.lock().unwrap().iter().filter(|line| line.contains(text)).cloned().collect()
    }
}

struct Writer;

impl io::Write for Writer {
    // The formatter writes each event in one call.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(event);
        let mut captures = CAPTURES.lock().unwrap();
        captures.retain(|lines| lines.strong_count() > 0);
        for lines in captures.iter().filter_map(Weak::upgrade) {
            lines.lock().unwrap().push(line.trim().to_owned());
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
