//! Decides when a credential plugin runs again.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use rustls::ClientConfig;

use super::backoff::Backoff;
use super::credential::Credential;
use super::plugin::{Plugin, PluginError};

/// The outcome of the plugin's last run.
struct Run {
    result: Result<Arc<Credential>, PluginError>,
    finished: Instant,
    /// When to run again, if the run failed or the server has rejected its credential.
    retry_at: Option<Instant>,
}

impl Run {
    fn is_current(&self) -> bool {
        let expires = self.result.as_ref().ok().and_then(|credential| credential.expires);
        expires.is_none_or(|time| Timestamp::now() < time) && self.retry_at.is_none_or(|time| Instant::now() < time)
    }
}

/// Keeps a credential until it expires or is rejected. Runs that bring no good one are spaced by a backoff.
#[derive(Default)]
pub struct CredentialCache {
    last: Option<Run>,
    backoff: Backoff,
}

impl CredentialCache {
    pub async fn get(&mut self, plugin: &Plugin, tls: &ClientConfig) -> Result<Arc<Credential>, PluginError> {
        if let Some(run) = &self.last
            && run.is_current()
        {
            return run.result.clone();
        }
        let result = plugin.run(tls).await.map(Arc::new);
        self.last = Some(Run { result: result.clone(), finished: Instant::now(), retry_at: None });
        if result.is_err() {
            self.reject();
        }
        result
    }

    /// Notes that the last run brought nothing that the server takes.
    pub fn reject(&mut self) {
        if let Some(run) = &mut self.last
            && run.retry_at.is_none()
        {
            run.retry_at = Some(run.finished + self.backoff.next_delay());
        }
    }
}
