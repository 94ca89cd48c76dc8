//! Reads the settings on which a client's way through kube-proxy's rules depends.

use std::io;
use std::net::IpAddr;

use crate::fallback::{HairpinMode, NodeSettings};
use crate::intercept::tuning;
use crate::model::{Endpoint, Family};
use crate::sys::netlink::{Netlink, route};

pub fn node_settings(client: IpAddr, endpoints: &[Endpoint]) -> NodeSettings {
    let family = Family::of(client);
    let is_an_endpoint = endpoints.iter().any(|endpoint| endpoint.address.ip() == client);
    NodeSettings {
        forwards: tuning::forwards(family),
        bridges_call_netfilter: tuning::bridges_call_netfilter(family),
        hairpin: is_an_endpoint.then(|| hairpin_mode(client).ok()).flatten().unwrap_or(HairpinMode::Irrelevant),
    }
}

fn hairpin_mode(pod: IpAddr) -> io::Result<HairpinMode> {
    let mut netlink = Netlink::route()?;
    let hop = route::next_hop(&mut netlink, pod)?;
    let links = route::links(&mut netlink)?;
    let Some(bridge) = links.iter().find(|link| link.index == hop.interface && link.kind == "bridge" && hop.on_link)
    else {
        return Ok(HairpinMode::Irrelevant);
    };
    // If the node has not heard from the pod lately, any port may be the pod's.
    let own_port = route::port_towards(&mut netlink, bridge.index, pod)?;
    let mut ports =
        links.iter().filter(|link| link.master == Some(bridge.index) && own_port.is_none_or(|own| own == link.index));
    Ok(match ports.find(|port| !port.has_hairpin_mode) {
        Some(port) => {
            HairpinMode::Off { port: own_port.map(|_| port.name.clone()), is_promiscuous: bridge.is_promiscuous }
        }
        None => HairpinMode::On,
    })
}
