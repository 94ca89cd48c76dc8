//! `doctor`'s check of the API server.

use std::time::Duration;

use super::or_fine;
use crate::admin::control::report::{Check, Finding, Level};
use crate::config::{Settings, Source};
use crate::source::api;

const API_PATIENCE: Duration = Duration::from_secs(8);

/// Lists and watches each kind, as the proxy does.
pub async fn api_access(settings: &Settings) -> Vec<Check> {
    let findings = match settings.source.clone() {
        Source::Manifests(path) => {
            vec![Level::Ok.because(format!("not needed: Services come from {}", path.display()))]
        }
        Source::Api { kubeconfig, master } => {
            let attempt = async { Ok(rights(&api::Client::new(kubeconfig, master)?, &settings.node_name).await) };
            match tokio::time::timeout(API_PATIENCE, attempt).await.unwrap_or(Err(api::Error::Silent)) {
                Ok(findings) => findings,
                Err(api::Error::NotInCluster(_)) => {
                    vec![Level::Skipped.because("access was not checked; give --kubeconfig or --config")]
                }
                Err(error) => vec![Level::Fault.because(error.to_string())],
            }
        }
    };
    findings.into_iter().map(|finding| Check { topic: "API server".into(), finding }).collect()
}

async fn rights(client: &api::Client, node_name: &str) -> Vec<Finding> {
    let failures = api::check_access(client, node_name).await.into_iter().filter_map(|(kind, result)| {
        Some(match result.err()? {
            error @ (api::Error::Transport(_) | api::Error::Silent) => Level::Fault.because(error.to_string()).remedy(
                "check the address and the certificate authority; the address must be the server's own, not the \
                 cluster IP, which needs a proxy first",
            ),
            error @ api::Error::Status { code: 401, .. } => Level::Fault.because(error.to_string()),
            error => Level::Fault.because(format!("cannot follow {kind}: {error}")),
        })
    });
    let mut findings: Vec<_> = failures.collect();
    findings.dedup();
    or_fine(findings, &format!("{} lets us list and watch Services, EndpointSlices and the Node", client.host))
}
