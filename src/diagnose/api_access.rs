//! `doctor`'s checks of the source: access to the API server, and the policies that it or the manifests have. `explain`
//! looks a Pod up here.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout, timeout_at};

use super::cause::ApiCause;
use super::checks::{Checks, Topic};
use super::finding::{Finding, Wording};
use super::policy_objects;
use super::setup_checks::Annotations;
use crate::admin::control::report::{Check, Client};
use crate::config::{Settings, Source};
use crate::model::{Node, PolicyMode};
use crate::source::api;

/// The time for the credential plugin and the requests together.
const API_TIMEOUT: Duration = Duration::from_secs(8);
/// `explain` can do without the answer, so it waits less.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

/// Lists and watches each kind, as the proxy does.
pub async fn check_api_access(settings: &Settings, wording: Wording) -> Vec<Check> {
    let mut checks = Checks::default();
    let findings = match settings.source.clone() {
        Source::Manifests(path) => {
            let on_policy = policy_objects::in_manifests(path.clone(), settings.network_policy).await;
            checks.add_all(Topic::NetworkPolicy, on_policy);
            vec![Finding::ok(ApiCause::NotNeeded(path))]
        }
        Source::Api { kubeconfig, master } => match try_requests(kubeconfig, master, settings, &mut checks).await {
            Ok(findings) => findings,
            Err(api::Error::NotInCluster(_)) => vec![Finding::skipped(ApiCause::NotConfigured)],
            Err(error) => vec![Finding::fault(ApiCause::Unusable(error))],
        },
    };
    checks.add_all(Topic::ApiServer, findings);
    checks.report(wording)
}

/// The annotations that a proxy would warn of, for a node on which none runs. [`check_api_access`] tells of any failure.
pub async fn check_annotations(settings: &Settings, wording: Wording) -> Vec<Check> {
    let mut checks = Checks::default();
    if let Source::Api { kubeconfig, master } = settings.source.clone()
        && let Ok(client) = api::Client::new(kubeconfig, master, api::Purpose::Diagnosis)
        && let Ok(Ok(table)) = timeout(API_TIMEOUT, api::list_services(&client, "", Node::default(), None)).await
    {
        checks.add_all(Topic::Annotations, Annotations::of(&table).findings());
    }
    checks.report(wording)
}

/// The addresses of a client that is a Pod, if the source is an API server that tells them in time.
pub async fn look_up_pod(source: Source, client: Option<&Client>) -> Vec<IpAddr> {
    let (Source::Api { kubeconfig, master }, Some(Client::Pod(name))) = (source, client) else { return Vec::new() };
    let request = async {
        let client =
            spawn_blocking(|| api::Client::new(kubeconfig, master, api::Purpose::Diagnosis)).await.ok()?.ok()?;
        api::list_pod(&client, "", name).await.ok()?
    };
    timeout(LOOKUP_TIMEOUT, request).await.ok().flatten().map(|pod| pod.ips.to_vec()).unwrap_or_default()
}

/// Returns the findings on access. Those on policies go into `checks`.
async fn try_requests(
    kubeconfig: Option<PathBuf>,
    master: Option<String>,
    settings: &Settings,
    checks: &mut Checks,
) -> Result<Vec<Finding>, api::Error> {
    let deadline = Instant::now() + API_TIMEOUT;
    // Reading the files may block, and in a running proxy this thread has other work.
    let Ok(Ok(client)) =
        timeout_at(deadline, spawn_blocking(|| api::Client::new(kubeconfig, master, api::Purpose::Diagnosis))).await
    else {
        return Ok(vec![Finding::fault(ApiCause::LoadingTimedOut)]);
    };
    let client = client?;
    client.sign_in(API_TIMEOUT).await?;
    let mode = settings.network_policy;
    let requests = async {
        let mut results = api::check_access(&client, &settings.node_name).await;
        if mode != PolicyMode::Off {
            results.extend(api::check_policy_access(&client).await);
        }
        results
    };
    let results = timeout_at(deadline, requests).await.or(Err(api::Error::Silent))?;

    let mut findings = Vec::new();
    for (kind, result) in results {
        let Err(error) = result else { continue };
        // The first two causes hold for every kind, so they are given once.
        if matches!(error, api::Error::Transport(_) | api::Error::Tls { .. } | api::Error::Silent) {
            findings.push(Finding::fault(ApiCause::Unreachable(error)));
            return Ok(findings);
        }
        if error.code() == Some(401) {
            findings.push(Finding::fault(ApiCause::Unusable(error)));
            return Ok(findings);
        }
        findings.push(Finding::fault(ApiCause::KindRefused { kind, error }));
    }
    if findings.is_empty() {
        findings.push(Finding::ok(ApiCause::Granted { host: client.host().await, mode }));
    }
    checks.add_all(Topic::NetworkPolicy, policy_objects::in_cluster(&client, mode).await);
    Ok(findings)
}
