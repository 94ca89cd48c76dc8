//! The part of the reports that says whether a Service port's traffic is kube-proxy's or ours. A proxy in
//! kube-proxy's place sends none.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Path {
    /// The path of the client that was asked about, or else of any client that has no fallback of its own.
    pub via: Via,
    pub reason: PathReason,
    /// How many single clients are taken, including those that `fallbacks` has no room for.
    pub taken_clients: usize,
    pub fallbacks: Vec<FallbackReport>,
}

impl Path {
    pub fn has_fallback(&self) -> bool {
        self.reason == PathReason::TakenWhole || self.taken_clients > 0
    }

    /// Whether any of the traffic in question comes to the proxy.
    pub fn leads_to_proxy(&self) -> bool {
        self.via == Via::Proxy || self.has_fallback()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Via {
    Kernel,
    Proxy,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PathReason {
    /// A client that gets no answer will be taken.
    Watched,
    Never,
    /// The intercept mode can't do what the Service asks for.
    Unsupported,
    /// The port is UDP, and silence is no failure until it has been seen to answer.
    NoAnswerSeen,
    /// The proxy can't see which connections get no answer.
    WatchFails,
    LeaseLost,
    /// The proxy is draining, and has given its traffic back.
    Stopping,
    Labelled,
    Always,
    TakenWhole,
    /// The client that was asked about is taken.
    TakenClient,
    /// No proxy runs on the node.
    NotInstalled,
    /// A proxy of a later release has sent this.
    #[serde(untagged)]
    Other(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FallbackReport {
    /// There is none if the port is taken whole.
    pub client: Option<IpAddr>,
    /// The name of the likely cause. There is none until the proxy has served the client.
    pub cause: Option<String>,
    /// How long it is until the kernel is tried again.
    pub remaining_seconds: u64,
}
