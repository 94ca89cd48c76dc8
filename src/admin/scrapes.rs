//! Renders the metrics once for all the scrapes that wait for them.

use std::sync::{Arc, Weak};
use std::time::Instant;

use hyper::body::Bytes;
use tokio::sync::Mutex;
use tokio::task::JoinError;

use super::limiter::ConnectionLimiter;
use super::state::State;

pub struct Scrapes {
    limiter: ConnectionLimiter,
    /// Scrapes take this lock in turn, and one holds it while it renders.
    latest: Mutex<Option<Rendering>>,
}

struct Rendering {
    began: Instant,
    /// The text lives only as long as a connection sends it.
    text: Weak<String>,
}

struct SharedText(Arc<String>);

impl AsRef<[u8]> for SharedText {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Scrapes {
    pub fn new(limiter: ConnectionLimiter) -> Self {
        Self { limiter, latest: Mutex::default() }
    }

    /// Returns metrics that are no older than the call.
    pub async fn render(&self, state: &State) -> Result<Bytes, JoinError> {
        let asked = Instant::now();
        let mut latest = self.latest.lock().await;
        if let Some(text) = latest.as_ref().filter(|it| it.began > asked).and_then(|it| it.text.upgrade()) {
            return Ok(Bytes::from_owner(SharedText(text)));
        }
        self.limiter.await_room().await;
        let began = Instant::now();
        let text = Arc::new(state.render_metrics().await?);
        *latest = Some(Rendering { began, text: Arc::downgrade(&text) });
        Ok(Bytes::from_owner(SharedText(text)))
    }
}
