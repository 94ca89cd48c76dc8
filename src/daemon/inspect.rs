//! Answers the control socket. The main loop only picks out rows; dials, programs and large reports run beside it.

mod dial;
pub mod doctor;
mod explain;
mod lookup;
pub mod surroundings;
mod traffic;
mod verdict;

use tokio::sync::mpsc::Receiver;
use tokio::task::JoinSet;

use super::cluster_state::ClusterState;
use super::proxy::Proxy;
use super::{supervise, without_state};
use crate::admin::control::{self, Query, Reply};
use crate::config::Settings;
use crate::handover::StateDir;
use crate::intercept::Engine;
use doctor::{Patient, Serving};

pub fn listen(settings: &Settings, state_dir: Option<&StateDir>) -> Receiver<(Query, Reply)> {
    let listener = state_dir.map(|dir| dir.listen(control::SOCKET).inspect_err(|error| without_state(settings, error)));
    control::serve(listener.and_then(Result::ok))
}

pub fn answer(settings: &Settings, proxy: &Proxy, cluster: &ClusterState, (query, reply): (Query, Reply)) {
    match query {
        Query::Explain(target) => {
            let explanation = explain::begin(&target, settings, proxy, cluster);
            tokio::spawn(async move { reply.send(&explanation.await) });
        }
        Query::Doctor => {
            let serving = Some(Serving::of(settings, proxy, cluster));
            let patient = Patient { settings: settings.clone(), modes: proxy.listeners.modes.clone(), serving };
            tokio::spawn(async move { reply.send(&doctor::with_proxy(patient).await) });
        }
        Query::Traffic(detail) => {
            let (node, dataplane) = (settings.node_name.clone(), &proxy.listeners.dataplane);
            let ports = cluster
                .table
                .ports()
                .filter_map(|service_port| Some((service_port.clone(), dataplane.port(&service_port.key)?.clone())));
            let ports = ports.collect();
            tokio::task::spawn_blocking(move || reply.send(&traffic::report(node, ports, &detail)));
        }
    }
}

/// Answers for a process that has yet to get its first lists, which is when `doctor` is needed most. It stops when
/// the result is dropped.
pub fn while_waiting(settings: &Settings, state_dir: Option<&StateDir>, engine: &Engine) -> JoinSet<()> {
    let patient = Patient { settings: settings.clone(), modes: engine.modes().clone(), serving: None };
    let mut queries = listen(settings, state_dir);
    JoinSet::from_iter([async move {
        while let Some((query, reply)) = queries.recv().await {
            if matches!(query, Query::Doctor) {
                let patient = patient.clone();
                tokio::spawn(async move { reply.send(&doctor::with_proxy(patient).await) });
            } else {
                reply.decline("it is still waiting for the list of Services; `kube-splice doctor` says why");
            }
        }
        supervise::died("the task that serves the control socket");
    }])
}
