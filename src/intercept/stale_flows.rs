//! Deletes conntrack entries that contradict the rules. A UDP flow that never pauses would keep its entry for ever.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use super::modes::InterceptModes;
use super::wanted::{ProxyPort, Rank, Wanted};
use crate::model::{Family, Host, Protocol, RedirectMatch, any_contains};
use crate::sys::netlink::conntrack::{self, Flow};

/// What has changed in the rules since the last sweep.
#[derive(Default)]
pub struct Debts {
    /// Captures that came, went or moved. An entry does not always show which of two listeners is its client's.
    pub redirects: BTreeSet<(Protocol, SocketAddr)>,
    pub retired_ports: BTreeSet<ProxyPort>,
}

fn reached_port(flow: &Flow) -> ProxyPort {
    ProxyPort { family: Family::of(flow.reached.ip()), protocol: flow.protocol, port: flow.reached.port() }
}

/// An established TCP connection has a socket of its own, whoever listens on the port now.
fn can_stray(flow: &Flow) -> bool {
    flow.protocol == Protocol::Udp || !flow.answered
}

/// `None` where it depends on the interface, which an entry does not record.
fn is_outsider(client: IpAddr, host: &Host) -> Option<bool> {
    match host.owns(client) {
        true => Some(false),
        false => host.pod_interface.is_none().then(|| !any_contains(&host.pod_cidrs, client)),
    }
}

fn is_stale(flow: &Flow, wanted: &Wanted, debts: &Debts, redirects: bool) -> bool {
    let host = &wanted.host;
    let redirect = |address, outside| wanted.port_of(&RedirectMatch { protocol: flow.protocol, address, outside });
    let node_port = SocketAddr::new(Family::of(flow.asked.ip()).unspecified(), flow.asked.port());
    let node_port = any_contains(&host.node_port_nets, flow.asked.ip()).then_some(node_port);
    let frontend = [flow.asked].into_iter().chain(node_port).find(|address| redirect(*address, false).is_some());
    let (translated, port) = (flow.asked != flow.reached, reached_port(flow));
    // Our own dial to an address that is a frontend too. Its entry is what leads the replies back to us.
    let is_dial = wanted.dial_marks().any(|mark| mark == flow.mark);
    // A running kube-proxy looks after its own flows.
    let leads_to_us =
        host.owns(flow.reached.ip()) && (wanted.proxy_ports.contains_key(&port) || debts.retired_ports.contains(&port));
    let is_kube_proxys = wanted.rank == Rank::AfterRunningKubeProxy && translated && !(redirects && leads_to_us);
    can_stray(flow)
        && !is_dial
        && !is_kube_proxys
        && match frontend {
            Some(_) if !redirects => translated,
            Some(address) => {
                let [inside, outside] = [false, true].map(|outside| redirect(address, outside));
                let may_be_right = host.owns(flow.reached.ip()) && [inside, outside].contains(&Some(port.port));
                let is_right = outside.is_none() || is_outsider(flow.client, host) == Some(outside == Some(port.port));
                let has_changed = flow.protocol == Protocol::Udp && debts.redirects.contains(&(flow.protocol, address));
                !may_be_right || (has_changed && !is_right)
            }
            None => {
                let is_ours = (redirects && wanted.proxy_ports.contains_key(&port))
                    || (translated && debts.retired_ports.contains(&port));
                is_ours && host.owns(flow.reached.ip())
            }
        }
}

/// Returns the local ports to which entries that we could not or may not delete still lead.
/// It leaves alone the families whose rules are `behind`, as their entries may be right for the rules that are in force.
pub fn sweep(wanted: &Wanted, debts: &Debts, modes: &InterceptModes, behind: &[Family]) -> BTreeSet<ProxyPort> {
    let mut pinned = BTreeSet::new();
    let deleted = conntrack::delete_where(|flow| {
        let family = Family::of(flow.asked.ip());
        let stale = !behind.contains(&family) && is_stale(flow, wanted, debts, modes.uses_nat(family));
        if !stale && can_stray(flow) && flow.asked != flow.reached && wanted.host.owns(flow.reached.ip()) {
            pinned.insert(reached_port(flow));
        }
        stale
    });
    tracing::debug!("stale conntrack entries deleted: {deleted:?}");
    if deleted.is_err() {
        pinned = translated_ports();
    }
    pinned.extend(debts.retired_ports.iter().filter(|port| behind.contains(&port.family)));
    pinned
}

/// Every port that an entry is translated to. A new listener on one of them would get another Service's flows.
pub fn translated_ports() -> BTreeSet<ProxyPort> {
    let mut ports = BTreeSet::new();
    // A kernel that can't list its entries leaves us with the rules alone.
    let _ = conntrack::for_each(|flow| {
        ports.extend((can_stray(flow) && flow.asked != flow.reached).then(|| reached_port(flow)))
    });
    ports
}

/// Frees the flows that lead to these ports for whichever proxy comes next.
pub fn forget(ports: &BTreeSet<ProxyPort>) {
    if !ports.is_empty() {
        let _ = conntrack::delete_where(|flow| {
            can_stray(flow) && flow.asked != flow.reached && ports.contains(&reached_port(flow))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_entries_that_contradict_the_rules_are_stale() {
        let retired = ProxyPort { family: Family::V4, protocol: Protocol::Udp, port: 61009 };
        let (wanted, debts) = (Wanted::example(), Debts { retired_ports: [retired].into(), ..Debts::default() });
        for (what, protocol, asked, reached, answered, stale) in [
            ("as the rules say", Protocol::Udp, "10.96.0.10:53", "10.244.1.1:61000", true, false),
            ("older than its Service", Protocol::Udp, "10.96.0.10:53", "10.96.0.10:53", false, true),
            ("kube-proxy's flow", Protocol::Udp, "10.96.0.10:53", "10.244.1.5:53", true, true),
            ("kube-proxy's connection", Protocol::Tcp, "10.96.0.10:80", "10.244.1.5:80", true, false),
            ("to an address that is gone", Protocol::Udp, "10.96.0.10:53", "10.9.9.9:61000", true, true),
            ("of a deleted Service", Protocol::Udp, "10.96.0.99:53", "192.0.2.1:61009", true, true),
            ("into another Service", Protocol::Udp, "10.96.0.99:53", "192.0.2.1:61000", true, true),
            ("an outsider's dial", Protocol::Tcp, "192.0.2.1:30080", "192.0.2.1:61001", false, false),
            ("a host port", Protocol::Udp, "192.0.2.1:5353", "10.244.1.5:61000", true, false),
        ] {
            let (client, asked, reached) = ([10, 244, 1, 9].into(), asked.parse().unwrap(), reached.parse().unwrap());
            let flow = Flow { protocol, client, asked, reached, answered, mark: 0 };
            assert!(
                !is_stale(&Flow { mark: wanted.marks.dial(), ..flow }, &wanted, &debts, true),
                "{what}, as our dial"
            );
            assert_eq!(is_stale(&flow, &wanted, &debts, true), stale, "{what}");
            assert_eq!(is_stale(&Flow { mark: u32::MAX, ..flow }, &wanted, &debts, true), stale, "{what}, marked");
        }
    }
}
