//! Follows NetworkPolicies, and Pods and Namespaces for as long as any policy exists.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::sync::watch;
use tokio::time::timeout;

use super::client::Client;
use super::review;
use super::watcher::Watcher;
use crate::policy::objects::{NamespaceObject, PodObject, PolicyObject, Report, Update};
use crate::services::Entry;
use crate::source::event::Event;

/// The Pods are followed for this long after the last policy, so that replacing it does not make every node list them
/// again while its clients wait.
const LINGER: Duration = Duration::from_secs(3);

/// Runs for ever. The rights are checked first, so that a process without them never has a complete state.
pub async fn follow(client: &Arc<Client>, node_name: &str, events: &Sender<Event>) {
    if let Some(missing) = review::missing_rights(client).await {
        // `watch_all` ends once the receiver has gone.
        let _ = events.send(Event::MissingRights(missing.clone())).await;
        review::await_rights(client, missing).await;
        tracing::info!("the rights for NetworkPolicy have been granted");
    }
    let (sender, receiver) = mpsc::channel(1);
    let policies = Watcher::<PolicyObject>::new(client, node_name, &sender);
    let any_exists = watch::Sender::new(false);
    tokio::select! {
        () = policies.run() => {}
        () = pass_on(receiver, events, &any_exists) => {}
        () = follow_pods(client, node_name, events, any_exists.subscribe()) => {}
    }
}

/// Passes the events of the policies on, and keeps `any_exists` current.
async fn pass_on(mut policies: Receiver<Event>, events: &Sender<Event>, any_exists: &watch::Sender<bool>) {
    let mut names = HashSet::new();
    while let Some(event) = policies.recv().await {
        match &event {
            Event::Policies(Report::Policies(Update::All(list))) => {
                names = list.iter().map(|(name, _)| name.clone()).collect();
            }
            Event::Policies(Report::Policies(Update::One(name, Entry::Absent))) => drop(names.remove(name)),
            Event::Policies(Report::Policies(Update::One(name, _))) => drop(names.insert(name.clone())),
            _ => {}
        }
        // The table must lose its last policy before it loses the Pods.
        let _ = events.send(event).await;
        any_exists.send_replace(!names.is_empty());
    }
}

async fn follow_pods(client: &Arc<Client>, node_name: &str, events: &Sender<Event>, mut wanted: watch::Receiver<bool>) {
    while wanted.wait_for(|is_wanted| *is_wanted).await.is_ok() {
        tracing::info!("following Pods and Namespaces, as a NetworkPolicy exists");
        let pods = Watcher::<PodObject>::new(client, node_name, events);
        let namespaces = Watcher::<NamespaceObject>::new(client, node_name, events);
        tokio::select! {
            () = pods.run() => {}
            () = namespaces.run() => {}
            () = until_unwanted(&mut wanted) => {}
        }
        tracing::info!("no longer following Pods and Namespaces, as the last NetworkPolicy has gone");
        let _ = events.send(Report::PodsUnwatched.into()).await;
    }
}

async fn until_unwanted(wanted: &mut watch::Receiver<bool>) {
    while wanted.wait_for(|is_wanted| !is_wanted).await.is_ok() {
        if timeout(LINGER, wanted.wait_for(|is_wanted| *is_wanted)).await.is_err() {
            return;
        }
    }
}
