//! Guesses why a connection through kube-proxy's rules failed. A fallback's Event and `explain` both ask here.

use std::net::IpAddr;

use crate::model::{Endpoint, FallbackCause, Family, Host, KernelPath, any_contains};

pub struct Evidence<'a> {
    pub host: &'a Host,
    /// The Service port's endpoints. For a packet that was dropped, these are the ones that it may have been for.
    pub endpoints: &'a [Endpoint],
    pub client: IpAddr,
    pub path: KernelPath,
    pub endpoint_state: EndpointState,
    pub settings: &'a NodeSettings,
    pub filters: Filters,
}

/// What a direct dial has shown of the endpoint that the connection was for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndpointState {
    /// It answers, or nothing is known against it.
    Well,
    Refuses,
    Dead,
    /// The way to its node is broken.
    CutOff,
}

impl EndpointState {
    pub fn fault(self) -> Option<FallbackCause> {
        match self {
            Self::Well => None,
            Self::Refuses => Some(FallbackCause::TargetPort),
            Self::Dead => Some(FallbackCause::DeadEndpoint),
            Self::CutOff => Some(FallbackCause::Overlay),
        }
    }
}

/// What the node's firewall rules do to the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filters {
    /// They were not read, or can't be judged.
    MayStop,
    Pass,
    StopInForward,
    StopElsewhere,
}

/// The settings on which one client's way through the node depends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeSettings {
    pub forwards: bool,
    pub bridges_call_netfilter: bool,
    pub hairpin: HairpinMode,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HairpinMode {
    /// The client is on no bridge, or is no endpoint.
    Irrelevant,
    On,
    Off {
        port: Option<String>,
        /// On some kernels a promiscuous bridge does as well as hairpin mode.
        is_promiscuous: bool,
    },
}

pub fn likely_cause(evidence: &Evidence<'_>) -> FallbackCause {
    let Evidence { host, client, settings, .. } = *evidence;
    let is_an_endpoint = evidence.endpoints.iter().any(|endpoint| endpoint.address.ip() == client);
    let lacks_hairpin = is_an_endpoint && matches!(settings.hairpin, HairpinMode::Off { .. });
    match (evidence.path, evidence.filters) {
        (KernelPath::Untranslated, _) => FallbackCause::NoRule,
        (_, Filters::StopInForward) => FallbackCause::Forward,
        (_, Filters::StopElsewhere) => FallbackCause::Firewall,
        (KernelPath::Sent { endpoint, is_masqueraded }, _) => {
            match evidence.endpoints.iter().find(|listed| listed.address == endpoint) {
                Some(endpoint) => evidence.after_sending(endpoint, is_masqueraded),
                None => FallbackCause::NoRule,
            }
        }
        (KernelPath::Dropped, _) if !settings.forwards && !host.owns(client) => FallbackCause::Forward,
        // A bridge drops a packet for the port that it came from before conntrack has made the entry, and so does the
        // node if nobody answers ARP for the endpoint. A refusal deletes the entry.
        (KernelPath::Dropped, _) if lacks_hairpin && settings.bridges_call_netfilter => FallbackCause::Hairpin,
        (KernelPath::Dropped, _) if let Some(cause) = evidence.endpoint_state.fault() => cause,
        (KernelPath::Dropped | KernelPath::AnswerDropped { .. }, Filters::Pass) => FallbackCause::Unknown,
        (KernelPath::Dropped | KernelPath::AnswerDropped { .. }, Filters::MayStop) => FallbackCause::Forward,
    }
}

/// Whether an endpoint of another node is in the pod network, and not on that node's own address.
pub fn is_remote_pod(host: &Host, endpoint: &Endpoint) -> bool {
    let ip = endpoint.address.ip();
    let family = Family::of(ip);
    if host.cluster_cidrs.iter().any(|net| family.holds(net)) {
        return !endpoint.local && any_contains(&host.cluster_cidrs, ip);
    }
    let uplink = host.stable_address(family);
    !endpoint.local && endpoint.has_node && uplink.is_none_or(|own| !own.subnet.contains(&ip))
}

impl Evidence<'_> {
    fn after_sending(&self, endpoint: &Endpoint, is_masqueraded: bool) -> FallbackCause {
        let ip = endpoint.address.ip();
        // The pod takes a packet from its own address for its own, so it needs a masquerade besides hairpin mode.
        if ip == self.client && !is_masqueraded && self.settings.hairpin != HairpinMode::On {
            return FallbackCause::Hairpin;
        }
        if let Some(cause) = self.endpoint_state.fault() {
            return cause;
        }
        if is_masqueraded {
            return FallbackCause::Unknown;
        }
        let share_a_link = self.links_of(self.client).any(|link| self.links_of(ip).any(|other| other == link));
        // The pod network carries answers between pods, and nothing else is sure to come back through this node.
        let is_between_pods =
            is_remote_pod(self.host, endpoint) && self.host.is_pod(self.client) && !self.host.owns(self.client);
        if ip == self.client {
            FallbackCause::Masquerade
        } else if endpoint.local && share_a_link && !self.settings.bridges_call_netfilter {
            FallbackCause::BridgeNetfilter
        } else if !endpoint.local && !is_between_pods {
            FallbackCause::Masquerade
        } else {
            FallbackCause::Unknown
        }
    }

    /// The node's interfaces whose subnets have this other host.
    fn links_of(&self, ip: IpAddr) -> impl Iterator<Item = u32> {
        let links = self.host.addresses.iter().filter(move |own| own.subnet.contains(&ip) && !self.host.owns(ip));
        links.map(|own| own.interface)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Address;
    use EndpointState::*;
    use FallbackCause::*;

    const NEAR: &str = "10.244.1.2";
    const FAR: &str = "10.244.2.2";
    const POD: &str = "10.244.1.4";
    const NODE: &str = "192.0.2.11";
    const OTHER_NODE: &str = "192.0.2.12";
    const OUTSIDER: &str = "192.0.2.100";

    fn sent(endpoint: &str, is_masqueraded: bool) -> KernelPath {
        KernelPath::Sent { endpoint: (endpoint.parse::<IpAddr>().unwrap(), 80).into(), is_masqueraded }
    }

    /// A node whose only flaw is that its bridge lacks hairpin mode.
    fn usual() -> NodeSettings {
        NodeSettings {
            forwards: true,
            bridges_call_netfilter: true,
            hairpin: HairpinMode::Off { port: None, is_promiscuous: false },
        }
    }

    fn cause(
        client: &str,
        path: KernelPath,
        endpoint_state: EndpointState,
        settings: &NodeSettings,
        filters: Filters,
    ) -> FallbackCause {
        let address = |net: &str, interface| {
            let subnet: ipnet::IpNet = net.parse().unwrap();
            Address { ip: subnet.addr(), subnet: subnet.trunc(), interface, routable: true }
        };
        let host = &Host {
            addresses: vec![address("192.0.2.11/24", 2), address("10.244.1.1/24", 3)],
            cluster_cidrs: vec!["10.244.0.0/16".parse().unwrap()],
            ..Host::default()
        };
        let endpoints = &[(NEAR, true), (FAR, false), (OTHER_NODE, false)]
            .map(|(ip, local)| Endpoint::ready_at(format!("{ip}:80").parse().unwrap(), local));
        let client = client.parse().unwrap();
        likely_cause(&Evidence { host, endpoints, client, path, endpoint_state, settings, filters })
    }

    #[test]
    fn each_broken_network_is_told_by_its_traces() {
        let unbridged = NodeSettings { bridges_call_netfilter: false, ..usual() };
        let with_hairpin = NodeSettings { hairpin: HairpinMode::On, ..usual() };
        let not_forwarding = NodeSettings { forwards: false, ..usual() };
        let answer_dropped = KernelPath::AnswerDropped { endpoint: sent(FAR, false).endpoint().unwrap() };
        for (client, path, state, settings, expected) in [
            (NEAR, KernelPath::Dropped, Well, &usual(), Hairpin),
            (NEAR, sent(NEAR, false), Well, &unbridged, Hairpin),
            (NEAR, sent(NEAR, false), Well, &with_hairpin, Masquerade),
            (NEAR, KernelPath::Dropped, Well, &unbridged, Forward),
            (NEAR, KernelPath::Dropped, Well, &with_hairpin, Forward),
            (NEAR, KernelPath::Dropped, Well, &not_forwarding, Forward),
            (POD, sent(NEAR, false), Well, &unbridged, BridgeNetfilter),
            (POD, sent(NEAR, false), Well, &usual(), Unknown),
            (NODE, sent(FAR, false), Well, &usual(), Masquerade),
            (OUTSIDER, sent(FAR, false), Well, &usual(), Masquerade),
            (OUTSIDER, sent(FAR, true), Well, &usual(), Unknown),
            (POD, sent(FAR, false), Well, &usual(), Unknown),
            (POD, sent(OTHER_NODE, false), Well, &usual(), Masquerade),
            (NODE, sent(FAR, false), Dead, &usual(), DeadEndpoint),
            (NODE, sent(FAR, true), CutOff, &usual(), Overlay),
            (POD, KernelPath::Dropped, Dead, &usual(), DeadEndpoint),
            (POD, KernelPath::Dropped, Refuses, &usual(), TargetPort),
            (POD, KernelPath::Dropped, Well, &usual(), Forward),
            (POD, answer_dropped, Well, &usual(), Forward),
            (POD, sent("10.244.2.9", false), Well, &usual(), NoRule),
            (POD, KernelPath::Untranslated, Well, &usual(), NoRule),
        ] {
            assert_eq!(cause(client, path, state, settings, Filters::MayStop), expected, "{client} with {path:?}");
        }
    }

    #[test]
    fn rules_that_were_read_beat_a_guess() {
        for (client, state, filters, expected) in [
            (NEAR, Well, Filters::StopInForward, Forward),
            (NODE, Dead, Filters::StopElsewhere, Firewall),
            (NEAR, Well, Filters::Pass, Hairpin),
            (POD, Well, Filters::Pass, Unknown),
        ] {
            assert_eq!(
                cause(client, KernelPath::Dropped, state, &usual(), filters),
                expected,
                "{client} with {filters:?}"
            );
        }
    }
}
