//! `doctor`'s check of the API server.

use std::path::PathBuf;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::or_fine;
use crate::admin::control::report::{Check, Finding, Level};
use crate::config::{Settings, Source};
use crate::source::api;

/// For the credential plugin and the requests together.
const API_TIMEOUT: Duration = Duration::from_secs(8);

/// Lists and watches each kind, as the proxy does.
pub async fn api_access(settings: &Settings) -> Vec<Check> {
    let findings = match settings.source.clone() {
        Source::Manifests(path) => {
            vec![Level::Ok.because(format!("not needed: Services come from {}", path.display()))]
        }
        Source::Api { kubeconfig, master } => match rights(kubeconfig, master, &settings.node_name).await {
            Ok(findings) => findings,
            Err(api::Error::NotInCluster(_)) => {
                vec![Level::Skipped.because("access was not checked; give --kubeconfig or --config")]
            }
            Err(error) => vec![Level::Fault.because(error.to_string())],
        },
    };
    findings.into_iter().map(|finding| Check { topic: "API server".into(), finding }).collect()
}

async fn rights(
    kubeconfig: Option<PathBuf>,
    master: Option<String>,
    node_name: &str,
) -> Result<Vec<Finding>, api::Error> {
    let deadline = Instant::now() + API_TIMEOUT;
    // In a running proxy, this thread has other work.
    let loading = timeout_at(deadline, spawn_blocking(|| api::Client::new(kubeconfig, master)));
    let loaded = loading.await.map_err(|_| api::Error::Setup("reading its files takes too long".into()))?;
    let client = loaded.map_err(|error| api::Error::Setup(error.to_string()))??;
    client.sign_in(API_TIMEOUT).await?;
    let results = timeout_at(deadline, api::check_access(&client, node_name)).await.or(Err(api::Error::Silent))?;

    let mut findings = Vec::new();
    for (kind, result) in results {
        if let Err(error) = result {
            findings.push(fault(kind, &error));
        }
    }
    findings.dedup();
    let host = client.host().await;
    Ok(or_fine(findings, &format!("{host} lets us list and watch Services, EndpointSlices and the Node")))
}

/// Names the kind only where the others may fare differently.
fn fault(kind: &str, error: &api::Error) -> Finding {
    match error {
        api::Error::Transport(_) | api::Error::Tls { .. } | api::Error::Silent => {
            Level::Fault.because(error.to_string()).remedy(
                "check the address and the certificate authority; the address must be the server's own, not the \
                 cluster IP, which needs a proxy first",
            )
        }
        _ if error.code() == Some(401) => Level::Fault.because(error.to_string()),
        _ => Level::Fault.because(format!("cannot follow {kind}: {error}")),
    }
}
