//! The HTTP routes, with kube-proxy's paths, bodies and headers.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderValue, SERVER, X_CONTENT_TYPE_OPTIONS};
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::health::Health;
use super::server::{self, Request, Response};
use crate::config::Settings;
use crate::model::{Family, SERVER_NAME};
use crate::stats::{self, Registry};

const TEXT: &str = "text/plain; charset=utf-8";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Health,
    Metrics,
    ServiceHealth,
}

pub struct State {
    /// The runtime of the HTTP thread.
    pub(super) runtime: Handle,
    health: Mutex<Health>,
    registry: Arc<Registry>,
    config: Value,
    /// Rendering thousands of Services takes a core for a while, so scrapes take turns.
    scraping: Arc<Semaphore>,
}

impl State {
    pub fn start(settings: &Settings, registry: Arc<Registry>) -> io::Result<Self> {
        Ok(Self {
            runtime: server::start_thread()?,
            health: Health::new(settings.sync_period, Instant::now()).into(),
            registry,
            config: json!({"kubeproxy.config.k8s.io": settings.effective}),
            scraping: Semaphore::new(1).into(),
        })
    }

    /// Health checks wait for this lock, so hold it across nothing slow: no log line, system call or long loop.
    pub fn health(&self) -> MutexGuard<'_, Health> {
        self.health.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn describe(&self, purpose: Purpose, port: u16) -> String {
        match (purpose, self.health().checks.iter().find(|(_, check)| check.node_port == port)) {
            (Purpose::Metrics, _) => "metrics".into(),
            (Purpose::ServiceHealth, Some((name, _))) => format!("the healthCheckNodePort of Service {name}"),
            _ => "health checks".into(),
        }
    }

    pub(super) fn health_ports(&self) -> BTreeSet<u16> {
        self.health().checks.values().map(|check| check.node_port).collect()
    }

    fn node_health(&self, livez: bool) -> Response {
        let (health, now) = (self.health(), jiff::Timestamp::now());
        let is_well = if livez { health.is_live(Instant::now()) } else { health.is_healthy(Instant::now()) };
        let is_well_in = |family: &Family| is_well && (livez || !health.has_failed_in(*family, Instant::now()));
        let healthy = is_well && health.families.iter().all(is_well_in);
        let passes = healthy && (livez || health.is_eligible());
        let status = |family| json!({"lastUpdated": health.last_updated.to_string(), "healthy": is_well_in(family)});
        let mut body = json!({
            "lastUpdated": if passes { now } else { health.last_updated }.to_string(),
            "currentTime": now.to_string(),
            "healthy": healthy,
            "status": health.families.iter().map(|family| (family.name(), status(family))).collect::<Value>(),
        });
        if !livez {
            body["nodeEligible"] = health.is_eligible().into();
        }
        stats::node::health_answered(livez, passes);
        verdict(passes, &body)
    }

    fn service_health(&self, port: u16) -> Response {
        let health = self.health();
        let Some((name, check)) = health.checks.iter().find(|(_, check)| check.node_port == port) else {
            return not_found();
        };
        let now = Instant::now();
        let healthy = health.is_serving(now) && !check.families.iter().any(|family| health.has_failed_in(*family, now));
        let body = json!({"service": name, "localEndpoints": check.local_endpoints, "serviceProxyHealthy": healthy});
        let mut response = verdict(healthy && check.local_endpoints > 0, &body);
        response.headers_mut().insert("x-load-balancing-endpoint-weight", check.local_endpoints.into());
        response
    }

    async fn metrics(&self) -> Response {
        let (turn, registry) = (self.scraping.clone().acquire_owned().await, self.registry.clone());
        match tokio::task::spawn_blocking(move || (registry.render(), turn).0).await {
            Ok(text) => respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text),
            Err(error) => respond(StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string()),
        }
    }
}

pub async fn answer(state: Arc<State>, purpose: Purpose, port: u16, request: Request) -> Response {
    match (purpose, request.uri().path()) {
        (Purpose::ServiceHealth, _) => state.service_health(port),
        (Purpose::Health, "/healthz") => state.node_health(false),
        (Purpose::Health, "/livez") => state.node_health(true),
        (Purpose::Metrics, "/metrics") => state.metrics().await,
        (Purpose::Metrics, "/healthz") => respond(StatusCode::OK, TEXT, "ok".into()),
        (Purpose::Metrics, "/proxyMode") => respond(StatusCode::OK, TEXT, "userspace".into()),
        (Purpose::Metrics, "/configz") => verdict(true, &state.config),
        _ => not_found(),
    }
}

fn verdict(passes: bool, body: &Value) -> Response {
    respond(if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, "application/json", body.to_string())
}

fn not_found() -> Response {
    respond(StatusCode::NOT_FOUND, TEXT, "404 page not found\n".into())
}

fn respond(status: StatusCode, content_type: &'static str, body: String) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(SERVER, HeaderValue::from_static(SERVER_NAME));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
