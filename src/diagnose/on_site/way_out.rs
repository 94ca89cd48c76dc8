//! Tells a dead pod of another node from a broken way to that node.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::join;

use super::raw_probes::{Answers, Kind, Prober};
use super::vantage::Vantage;
use crate::admin::control::report::Dial;
use crate::diagnose::cause::Detail;
use crate::diagnose::dial;
use crate::model::{Family, Protocol};
use crate::sys::netlink::{Netlink, route};

/// A host that is up refuses this port, which is "discard", or its firewall does.
const GATEWAY_PORT: u16 = 9;
const GATEWAY_TIMEOUT: Duration = Duration::from_millis(1500);
const PINGS: usize = 3;

/// What the node's routes and their next hop show of the way to a pod.
#[derive(Clone, Debug)]
pub struct WayOut {
    pub is_broken: bool,
    pub detail: Detail,
}

pub async fn examine(pod: IpAddr) -> Option<WayOut> {
    let mut netlink = Netlink::route().ok()?;
    let Ok(hop) = route::next_hop(&mut netlink, pod) else {
        return Some(WayOut { is_broken: true, detail: Detail::NoRouteToEndpoint });
    };
    let links = route::links(&mut netlink).ok()?;
    let routes = route::main_routes(&mut netlink, Family::of(pod)).ok()?;
    let gateway = hop.gateway?;
    if routes.iter().any(|route| route.to.prefix_len() == 0 && route.gateway == Some(gateway)) {
        // In a cloud the router knows the pods. The module of IPIP always makes one interface, which stays down unused.
        let tunnel =
            links.iter().find(|link| ["vxlan", "geneve"].contains(&&*link.kind) || (link.kind == "ipip" && link.is_up));
        return Some(match tunnel {
            Some(link) => {
                WayOut { is_broken: true, detail: Detail::TunnelUnused { name: link.name.clone(), is_up: link.is_up } }
            }
            None => WayOut { is_broken: false, detail: Detail::OnlyDefaultRoute },
        });
    }
    // The next hop to another node's pods is that node, or its end of a tunnel.
    let gateway = SocketAddr::new(gateway, GATEWAY_PORT);
    if join(answers_tcp(gateway), answers_ping(gateway)).await != (false, false) {
        return Some(WayOut { is_broken: false, detail: Detail::NextHopAnswers });
    }
    let link = links.into_iter().find(|link| link.index == hop.interface)?;
    Some(WayOut { is_broken: true, detail: Detail::Interface { name: link.name, kind: link.kind } })
}

async fn answers_tcp(host: SocketAddr) -> bool {
    let Ok(socket) = Vantage::Node.connect(Protocol::Tcp, host) else { return false };
    match dial::await_answer(socket, Protocol::Tcp, &[], GATEWAY_TIMEOUT).await {
        Dial::Timeout => false,
        // A firewall that rejects says this, and so does our own kernel if nobody answers ARP.
        Dial::NoRoute => {
            let neighbours = Netlink::route().and_then(|mut netlink| route::neighbours(&mut netlink));
            neighbours.is_ok_and(|neighbours| neighbours.contains(&host.ip()))
        }
        _ => true,
    }
}

async fn answers_ping(host: SocketAddr) -> bool {
    let Ok(prober) = Prober::open(&Vantage::Node, Kind::Ping, host) else { return false };
    for _ in 0..PINGS {
        if prober.try_once(0).await.is_ok_and(|answers| answers != Answers::None) {
            return true;
        }
    }
    false
}
