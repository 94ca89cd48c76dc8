//! Answers the queries of the control socket. The main loop only takes a snapshot, and a task does the rest.

use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::supervise;
use crate::admin::control::{self, Query, Reply};
use crate::config::Settings;
use crate::diagnose::{DoctorInput, Progress, ProxyView, Wording, doctor, explain, traffic};
use crate::intercept::InterceptModes;

pub const TASK: &str = "the task that serves the control socket";

pub fn answer(proxy: &ProxyView, query: Query, reply: Reply, wording: Wording) {
    match query {
        Query::Explain(target, from) => {
            let input = proxy.for_explain(target, from);
            tokio::spawn(async move { reply.send(&explain::run(input, wording).await) });
        }
        Query::Doctor => answer_doctor(proxy.for_doctor(), reply, wording),
        Query::Traffic(detail) => {
            let input = proxy.for_traffic();
            tokio::task::spawn_blocking(move || reply.send(&traffic::report(input, &detail)));
        }
        Query::Connections(query) => {
            let input = proxy.for_connections();
            tokio::task::spawn_blocking(move || reply.send_or_decline(traffic::connections::list(input, query)));
        }
        Query::Clients(counted) => {
            let input = proxy.for_connections();
            tokio::task::spawn_blocking(move || reply.send_or_decline(traffic::connections::clients(input, counted)));
        }
    }
}

pub struct EarlyQueries {
    /// The answers name these kinds as the ones that the process waits for.
    pub missing_lists: watch::Sender<Vec<&'static str>>,
    _task: JoinSet<()>,
}

/// Answers for a process that has yet to get its first lists, which is when `doctor` is needed most. It stops when
/// the result is dropped.
pub fn answer_while_syncing(
    listener: Option<UnixListener>,
    settings: &Settings,
    modes: &InterceptModes,
    wording: Wording,
) -> EarlyQueries {
    let settings = settings.clone();
    let modes = modes.clone();
    let mut queries = control::serve(listener);
    let (missing_lists, latest) = watch::channel(Vec::new());
    let mut task = JoinSet::new();
    task.spawn(async move {
        while let Some((query, reply)) = queries.recv().await {
            let kinds = latest.borrow().clone();
            if matches!(query, Query::Doctor) {
                let input = DoctorInput {
                    settings: settings.clone(),
                    modes: modes.clone(),
                    progress: Progress::AwaitingLists(kinds),
                };
                answer_doctor(input, reply, wording);
            } else {
                reply.decline(&format!(
                    "it is still waiting for the list of {}; `kube-splice doctor` says why",
                    kinds.join(", ")
                ));
            }
        }
        supervise::died(TASK);
    });
    EarlyQueries { missing_lists, _task: task }
}

fn answer_doctor(input: DoctorInput, reply: Reply, wording: Wording) {
    tokio::spawn(async move {
        if let Some(checkup) = doctor::with_proxy(input, wording).await {
            reply.send(&checkup);
        }
    });
}
