//! Waits for new processes that want to take over.

use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::task::JoinSet;

use crate::handover::{self, Successor};
use crate::stats;

const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
/// Each greeting takes a thread until the caller speaks or times out.
const MAX_GREETINGS: usize = 4;

pub fn handover_failed(error: &handover::Error) {
    tracing::warn!("a new process did not take over, and we go on serving: {error}");
    stats::node::handover("failed");
}

/// Callers are greeted apart from the main loop, so that one who says nothing holds up nobody.
pub fn await_successors(listener: Option<UnixListener>) -> Receiver<Successor> {
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        match listener {
            Some(listener) => greet_callers(&listener, &sender).await,
            // The channel stays open, as its closing tells the main loop that this task has died.
            None => sender.closed().await,
        }
    });
    receiver
}

async fn greet_callers(listener: &UnixListener, successors: &Sender<Successor>) {
    let mut greetings = JoinSet::new();
    loop {
        tokio::select! {
            () = successors.closed() => return,
            accepted = listener.accept(), if greetings.len() < MAX_GREETINGS => {
                match accepted.and_then(|(stream, _)| stream.into_std()) {
                    Ok(stream) => {
                        greetings.spawn_blocking(|| Successor::greet(stream));
                    }
                    Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
                }
            }
            Some(Ok(greeted)) = greetings.join_next() => match greeted {
                Ok(successor) => {
                    let _ = successors.send(successor).await;
                }
                Err(error) => handover_failed(&error),
            },
        }
    }
}
