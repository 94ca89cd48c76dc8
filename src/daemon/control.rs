//! Answers the queries of the control socket. The main loop only takes a snapshot, and a task does the rest.

use tokio::net::UnixListener;
use tokio::task::JoinSet;

use super::supervise;
use crate::admin::control::{self, Query, Reply};
use crate::config::Settings;
use crate::diagnose::{DoctorInput, ProxyView, Wording, doctor, explain, traffic};
use crate::intercept::InterceptModes;

pub const TASK: &str = "the task that serves the control socket";

pub fn answer(proxy: &ProxyView, query: Query, reply: Reply, wording: Wording) {
    match query {
        Query::Explain(target) => {
            let input = proxy.for_explain(target);
            tokio::spawn(async move { reply.send(&explain::run(input, wording).await) });
        }
        Query::Doctor => answer_doctor(proxy.for_doctor(), reply, wording),
        Query::Traffic(detail) => {
            let node = proxy.settings.node_name.clone();
            let input = proxy.for_traffic();
            tokio::task::spawn_blocking(move || reply.send(&traffic::report(node, input, &detail)));
        }
    }
}

/// Answers for a process that has yet to get its first lists, which is when `doctor` is needed most. It stops when
/// the result is dropped.
pub fn answer_while_syncing(
    listener: Option<UnixListener>,
    settings: &Settings,
    modes: &InterceptModes,
    wording: Wording,
) -> JoinSet<()> {
    let settings = settings.clone();
    let modes = modes.clone();
    let mut queries = control::serve(listener);
    let mut task = JoinSet::new();
    task.spawn(async move {
        while let Some((query, reply)) = queries.recv().await {
            if matches!(query, Query::Doctor) {
                let input = DoctorInput { settings: settings.clone(), modes: modes.clone(), serving: None };
                answer_doctor(input, reply, wording);
            } else {
                reply.decline("it is still waiting for the list of Services; `kube-splice doctor` says why");
            }
        }
        supervise::died(TASK);
    });
    task
}

fn answer_doctor(input: DoctorInput, reply: Reply, wording: Wording) {
    tokio::spawn(async move {
        if let Some(checkup) = doctor::with_proxy(input, wording).await {
            reply.send(&checkup);
        }
    });
}
