//! Renders the metrics once for all the scrapes that wait for them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::future::{BoxFuture, FutureExt, Shared};
use hyper::body::Bytes;
use tokio::task::JoinError;

use super::limiter::ConnectionLimiter;
use super::state::State;

type Rendered = Result<Bytes, Arc<JoinError>>;
/// Any scrape that waits for it drives it on, so none is set back when another is closed.
type Rendering = Shared<BoxFuture<'static, Rendered>>;

pub struct Scrapes {
    state: Arc<State>,
    limiter: ConnectionLimiter,
    /// The rendering that has yet to begin. A scrape that joined an earlier one could miss what happened before it
    /// asked.
    next: Mutex<Option<Rendering>>,
    /// A rendering holds this, so that the next one looks for room only once it has taken its own.
    turn: tokio::sync::Mutex<()>,
}

impl Scrapes {
    pub fn new(state: Arc<State>, limiter: ConnectionLimiter) -> Self {
        Self { state, limiter, next: Mutex::default(), turn: tokio::sync::Mutex::default() }
    }

    /// Returns metrics that are no older than the call.
    pub async fn join(self: Arc<Self>) -> Rendered {
        let rendering = self.next().get_or_insert_with(|| self.clone().render().boxed().shared()).clone();
        rendering.await
    }

    async fn render(self: Arc<Self>) -> Rendered {
        let _turn = self.turn.lock().await;
        self.limiter.await_room().await;
        *self.next() = None;
        Ok(self.state.render_metrics().await?.into())
    }

    fn next(&self) -> MutexGuard<'_, Option<Rendering>> {
        self.next.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
