//! Waits for new processes that want to take over.

use std::time::Duration;

use tokio::sync::mpsc::{self, Receiver};

use super::without_state;
use crate::config::Settings;
use crate::handover::{StateDir, Successor};
use crate::stats;

const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub fn handover_failed(error: &crate::handover::Error) {
    tracing::warn!("a new process did not take over, and we go on serving: {error}");
    stats::node::handover("failed");
}

/// Greets those who call, apart from the main loop, so that one who says nothing holds up nobody.
pub fn await_successors(settings: &Settings, state_dir: Option<&StateDir>) -> Receiver<Successor> {
    let (sender, receiver) = mpsc::channel(1);
    let listener =
        state_dir.and_then(|dir| dir.listen_for_successors().inspect_err(|error| without_state(settings, error)).ok());
    tokio::spawn(async move {
        // The channel stays open, as its closing tells the main loop that this task has died.
        let Some(listener) = listener else { return sender.closed().await };
        let mut greetings = tokio::task::JoinSet::new();
        loop {
            tokio::select! {
                () = sender.closed() => return,
                call = listener.accept(), if greetings.len() < 4 => match call.and_then(|(s, _)| s.into_std()) {
                    Ok(stream) => drop(greetings.spawn_blocking(|| Successor::greet(stream))),
                    Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
                },
                Some(Ok(greeted)) = greetings.join_next() => match greeted {
                    Ok(successor) => drop(sender.send(successor).await),
                    Err(error) => handover_failed(&error),
                },
            }
        }
    });
    receiver
}
