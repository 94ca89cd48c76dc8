//! Lists and watches Services, EndpointSlices and our Node, with nothing but kube-proxy's rights. `policies` adds
//! what NetworkPolicy takes, and `event_recorder` posts Events.
//!
//! A request passes from `watcher` (kube's list and watch of one kind) through `requests` (resource versions and
//! retries) and `client` (credentials, shared by all kinds) to `transport` (connections). `access` tells the client
//! where the server is and who we are. See `docs/api-server.md`.

mod access;
mod auth_provider;
mod backoff;
mod body;
mod client;
mod contact;
mod credential;
mod credential_cache;
mod discovery;
mod error;
mod event_limit;
mod event_recorder;
mod identity;
mod kinds;
mod known;
mod kubeconfig;
mod listing;
mod message;
mod object;
mod page;
mod plugin;
mod policies;
mod probe;
mod requests;
mod retry;
mod review;
mod server;
mod setup_error;
mod status;
mod token;
mod transport;
mod url;
mod watcher;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use tokio::sync::mpsc::Sender;
use tokio::time::timeout;

pub use access::Origin;
pub use client::{Client, Purpose};
pub use contact::Contact;
pub use discovery::served_kinds;
pub use error::Error;
pub use event_recorder::EventRecorder;
pub use listing::{list_nodes, list_pod, list_policies, list_services};
pub use probe::{Existence, any_exists, check_access, check_policy_access};
pub use server::Server;
use watcher::Watcher;

use super::event::Event;
use crate::model::PolicyMode;
use crate::services::objects::{NodeObject, ServiceObject, SliceObject};

/// The Node's zone decides between endpoints, so it should be known first; but Services wait no longer than this.
const NODE_TIMEOUT: Duration = Duration::from_secs(5);

/// What the caller keeps of the watches, which run on their own.
pub struct Watches {
    pub server: Server,
    pub contact: Contact,
    pub recorder: EventRecorder,
}

/// Sends every change to `events`, from a thread of its own, as parsing a large list would delay the caller's.
///
/// This fails only if the client can't be set up. From then on every fault is waited out. If any watcher ends all the
/// same, the others end with it and `events` is dropped.
pub fn watch(
    kubeconfig: Option<PathBuf>,
    master: Option<String>,
    node_name: String,
    policy_mode: PolicyMode,
    events: Sender<Event>,
) -> Result<Watches, Error> {
    let client = Arc::new(Client::new(kubeconfig, master, Purpose::Serving)?);
    let (server, contact) = (client.server.clone(), client.contact.clone());
    let no_thread = |error: io::Error| Error::Thread(error.into());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(no_thread)?;
    let (recorder, to_post) = EventRecorder::new();
    runtime.spawn(event_recorder::post_all(client.clone(), node_name.clone(), to_post));
    let run = move || runtime.block_on(watch_all(&client, &node_name, policy_mode, events));
    thread::Builder::new().name("api".into()).spawn(run).map_err(no_thread)?;
    Ok(Watches { server, contact, recorder })
}

/// Runs all watchers in one task, so that none can outlive another.
async fn watch_all(client: &Arc<Client>, node_name: &str, policy_mode: PolicyMode, events: Sender<Event>) {
    let node = Watcher::<NodeObject>::new(client, node_name, &events);
    let services = Watcher::<ServiceObject>::new(client, node_name, &events);
    let slices = Watcher::<SliceObject>::new(client, node_name, &events);
    let after_the_node = async {
        let _ = timeout(NODE_TIMEOUT, node.first_attempt()).await;
        tokio::select! {
            () = services.run() => {}
            () = slices.run() => {}
        }
    };
    tokio::select! {
        () = node.run() => {}
        () = after_the_node => {}
        () = policies::follow(client, node_name, &events), if policy_mode != PolicyMode::Off => {}
        () = events.closed() => {}
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    /// A closed channel is the one end that a test can bring about.
    #[tokio::test]
    async fn the_end_of_one_task_leaves_no_sender() {
        let silent_server = TcpListener::bind("127.0.0.1:0").unwrap();
        let master = format!("https://{}", silent_server.local_addr().unwrap());
        let kubeconfig = tempfile::NamedTempFile::new().unwrap();
        let text = "current-context: x\ncontexts: [{name: x, context: {cluster: c}}]\n\
                    clusters: [{name: c, cluster: {insecure-skip-tls-verify: true}}]";
        std::fs::write(&kubeconfig, text).unwrap();
        let (sender, receiver) = tokio::sync::mpsc::channel(1);
        let senders = sender.downgrade();
        watch(Some(kubeconfig.path().into()), Some(master), "node".into(), PolicyMode::Enforce, sender).unwrap();
        assert_eq!(senders.strong_count(), 1);
        drop(receiver);
        let all_dropped = async {
            while senders.strong_count() > 0 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        timeout(Duration::from_secs(30), all_dropped).await.unwrap();
    }
}
