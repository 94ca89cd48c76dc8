//! Where the command runs, and for whom it dials.

use std::cell::LazyCell;

use ipnet::IpNet;

use super::vantage::Vantage;
use crate::admin::control::report::{Client, Explanation};
use crate::intercept::Evidence;
use crate::intercept::diagnosis::{self, Neighbours};
use crate::model::{Host, PolicyMode};
use crate::sys;
use crate::sys::netlink::route;

pub struct Site {
    pub(super) host: Host,
    pub(super) vantage: Vantage,
    /// The report has NetworkPolicy's verdicts, or there is no policy.
    pub(super) knows_policies: bool,
    pub(super) programs: OtherPrograms,
}

/// Finding these takes a list of all chains, and HTTP requests. So each is sought at its first use, and kept.
pub(super) struct OtherPrograms {
    pub neighbours: LazyCell<Neighbours>,
    pub running_kube_proxy: LazyCell<Option<Evidence>>,
}

impl OtherPrograms {
    pub fn new() -> Self {
        Self {
            neighbours: LazyCell::new(diagnosis::neighbours),
            running_kube_proxy: LazyCell::new(diagnosis::running_kube_proxy),
        }
    }

    pub fn has_kube_proxy_rules(&self) -> bool {
        !self.neighbours.kube_proxy.is_empty()
    }
}

impl Site {
    /// For the report of a running proxy. The client is looked for where that says it is.
    pub fn with_proxy(explanation: &Explanation) -> Self {
        let addresses = route::own_addresses().unwrap_or_default();
        let mut host = Host { addresses, ..Host::default() };
        let mut ips: Vec<_> = explanation.ports.iter().filter_map(|port| port.client).collect();
        ips.dedup();
        ips.extend(&explanation.from_addresses);
        let vantage = match &explanation.from {
            _ if explanation.network_namespace != Some(sys::process::network_namespace()) => Ok(Vantage::Elsewhere),
            None => Ok(Vantage::Node),
            Some(Client::Pod(name)) if ips.is_empty() => Vantage::of_kubelets_pod(name),
            Some(_) => Vantage::with_addresses(&ips, &host),
        };
        let vantage = vantage.unwrap_or(Vantage::Elsewhere);
        host.pod_cidrs.extend(vantage.pod_ips().iter().copied().map(IpNet::from));
        let knows_policies = explanation.policy_mode != PolicyMode::Off && explanation.from.is_some();
        Self { host, vantage, knows_policies, programs: OtherPrograms::new() }
    }
}
