//! `doctor`'s check of the API server.

use std::path::PathBuf;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::cause::ApiCause;
use super::checks::{Checks, Topic};
use super::finding::{Finding, Wording};
use crate::admin::control::report::Check;
use crate::config::{Settings, Source};
use crate::source::api;

/// The time for the credential plugin and the requests together.
const API_TIMEOUT: Duration = Duration::from_secs(8);

/// Lists and watches each kind, as the proxy does.
pub async fn check_api_access(settings: &Settings, wording: Wording) -> Vec<Check> {
    let findings = match settings.source.clone() {
        Source::Manifests(path) => vec![Finding::ok(ApiCause::NotNeeded(path))],
        Source::Api { kubeconfig, master } => match try_requests(kubeconfig, master, &settings.node_name).await {
            Ok(findings) => findings,
            Err(api::Error::NotInCluster(_)) => vec![Finding::skipped(ApiCause::NotConfigured)],
            Err(error) => vec![Finding::fault(ApiCause::Unusable(error))],
        },
    };
    let mut checks = Checks::default();
    checks.add_all(Topic::ApiServer, findings);
    checks.report(wording)
}

async fn try_requests(
    kubeconfig: Option<PathBuf>,
    master: Option<String>,
    node_name: &str,
) -> Result<Vec<Finding>, api::Error> {
    let deadline = Instant::now() + API_TIMEOUT;
    // Reading the files may block, and in a running proxy this thread has other work.
    let Ok(Ok(client)) = timeout_at(deadline, spawn_blocking(|| api::Client::new(kubeconfig, master))).await else {
        return Ok(vec![Finding::fault(ApiCause::LoadingTimedOut)]);
    };
    let client = client?;
    client.sign_in(API_TIMEOUT).await?;
    let results = timeout_at(deadline, api::check_access(&client, node_name)).await.or(Err(api::Error::Silent))?;

    let mut findings = Vec::new();
    for (kind, result) in results {
        let Err(error) = result else { continue };
        // The first two causes hold for every kind, so they are given once.
        if matches!(error, api::Error::Transport(_) | api::Error::Tls { .. } | api::Error::Silent) {
            findings.push(Finding::fault(ApiCause::Unreachable(error)));
            break;
        }
        if error.code() == Some(401) {
            findings.push(Finding::fault(ApiCause::Unusable(error)));
            break;
        }
        findings.push(Finding::fault(ApiCause::KindRefused { kind, error }));
    }
    if findings.is_empty() {
        findings.push(Finding::ok(ApiCause::Granted(client.host().await)));
    }
    Ok(findings)
}
