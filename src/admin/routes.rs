//! The HTTP routes, with kube-proxy's paths, bodies and headers.

use std::sync::Arc;
use std::time::Instant;

use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue, SERVER, X_CONTENT_TYPE_OPTIONS};
use serde_json::{Map, Value, json};

use super::health::Health;
use super::limiter::{Request, Response};
use super::scrapes::Scrapes;
use super::state::State;
use crate::model::SERVER_NAME;
use crate::stats;

const TEXT: &str = "text/plain; charset=utf-8";

/// What a server is for, which decides its routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// The server is on `healthzBindAddress`.
    NodeHealth,
    /// The server is on `metricsBindAddress`.
    Metrics,
    /// The server is on the `healthCheckNodePort` of a Service.
    ServiceHealth,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Probe {
    Healthz,
    Livez,
    /// This is `/livez?exclude=rules`, which passes while changes wait for rules that keep failing.
    LivezWithoutRules,
}

/// Answers a request to the server on `port`.
pub async fn answer(
    state: Arc<State>,
    scrapes: Arc<Scrapes>,
    purpose: Purpose,
    port: u16,
    request: Request,
) -> Response {
    match (purpose, request.uri().path()) {
        (Purpose::ServiceHealth, _) => service_health(&state.health(), port),
        (Purpose::NodeHealth, "/healthz") => node_health(&state.health(), Probe::Healthz),
        (Purpose::NodeHealth, "/livez") => node_health(&state.health(), livez_probe(&request)),
        (Purpose::Metrics, "/metrics") => metrics(scrapes).await,
        (Purpose::Metrics, "/healthz") => respond(StatusCode::OK, TEXT, "ok"),
        (Purpose::Metrics, "/proxyMode") => respond(StatusCode::OK, TEXT, "userspace"),
        (Purpose::Metrics, "/configz") => {
            respond_json(StatusCode::OK, &json!({"kubeproxy.config.k8s.io": state.config}))
        }
        _ => not_found(),
    }
}

/// As in kube-apiserver, `exclude` may be repeated, and the name of a check that does not exist is no error.
fn livez_probe(request: &Request) -> Probe {
    let mut parameters = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
    let excludes_rules = parameters.any(|(name, value)| name == "exclude" && value == "rules");
    if excludes_rules { Probe::LivezWithoutRules } else { Probe::Livez }
}

fn node_health(health: &Health, probe: Probe) -> Response {
    let now = Instant::now();
    let process_is_healthy = match probe {
        Probe::Healthz => health.is_healthy(now),
        Probe::Livez => health.is_live(now),
        Probe::LivezWithoutRules => health.is_responsive(now),
    };
    let mut healthy = process_is_healthy;
    let mut families = Map::new();
    for &family in &health.families {
        let has_failed = probe == Probe::Healthz && health.has_failed_in(family, now);
        if has_failed {
            healthy = false;
        }
        let status =
            json!({"lastUpdated": health.last_updated.to_string(), "healthy": process_is_healthy && !has_failed});
        families.insert(family.name().to_owned(), status);
    }
    let passes = healthy && (probe != Probe::Healthz || health.is_eligible());
    let current_time = jiff::Timestamp::now();
    let mut body = json!({
        "lastUpdated": if passes { current_time } else { health.last_updated }.to_string(),
        "currentTime": current_time.to_string(),
        "healthy": healthy,
        "status": families,
    });
    if probe == Probe::Healthz {
        body["nodeEligible"] = health.is_eligible().into();
        if health.is_stale {
            body["stale"] = true.into();
        }
        if health.unserved_ports > 0 {
            body["unservedServicePorts"] = health.unserved_ports.into();
        }
    }
    stats::node::health_answered(probe != Probe::Healthz, passes);
    respond_json(check_status(passes), &body)
}

fn service_health(health: &Health, port: u16) -> Response {
    let Some((name, check)) = health.check_on(port) else { return not_found() };
    let now = Instant::now();
    let healthy = health.serves(name, check, now);
    let body = json!({"service": name, "localEndpoints": check.local_endpoints, "serviceProxyHealthy": healthy});
    let mut response = respond_json(check_status(healthy && check.local_endpoints > 0), &body);
    response.headers_mut().insert("x-load-balancing-endpoint-weight", check.local_endpoints.into());
    response
}

async fn metrics(scrapes: Arc<Scrapes>) -> Response {
    match scrapes.join().await {
        Ok(text) => respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text),
        Err(error) => respond(StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string()),
    }
}

fn check_status(passes: bool) -> StatusCode {
    if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

fn respond_json(status: StatusCode, body: &Value) -> Response {
    respond(status, "application/json", body.to_string())
}

fn not_found() -> Response {
    respond(StatusCode::NOT_FOUND, TEXT, "404 page not found\n")
}

fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(SERVER, HeaderValue::from_static(SERVER_NAME));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
