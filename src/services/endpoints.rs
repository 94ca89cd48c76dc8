//! Decides which of a Service's endpoints take new connections, under each traffic policy.

use std::collections::HashSet;
use std::net::SocketAddr;

use super::objects::{Slice, SliceEndpoint};
use crate::model::{Endpoint, Family, PortKey, ServicePort};

/// Lists every entry of the slices for this Service port, copies included.
pub(super) fn candidates<'a>(
    key: &PortKey,
    slices: impl Iterator<Item = &'a Slice>,
) -> impl Iterator<Item = (SocketAddr, &'a SliceEndpoint)> {
    slices.filter_map(|slice| Some((slice, slice.port_for(key)?))).flat_map(|(slice, port)| {
        slice.endpoints.iter().map(move |endpoint| (SocketAddr::new(endpoint.ip, port), endpoint))
    })
}

/// Applies the conditions and the topology hints, as kube-proxy does. `zone` is this node's zone.
pub(super) fn select(mut all: Vec<(SocketAddr, &SliceEndpoint)>, zone: Option<&str>) -> Vec<Endpoint> {
    // Of several copies the first stays. One that is not terminating is a new pod that has an old one's IP.
    all.sort_by_key(|(address, e)| (*address, e.terminating, !e.local, !e.ready, !e.serving));
    all.dedup_by_key(|(address, _)| *address);

    let ready = || all.iter().map(|(_, endpoint)| *endpoint).filter(|endpoint| endpoint.ready);
    let in_zone = |endpoint: &SliceEndpoint| endpoint.hinted_zones.iter().any(|hinted| Some(&**hinted) == zone);
    // Hints count only if every ready endpoint has one, and one of them leads here.
    let by_node = ready().all(|e| e.hinted_here.is_some()) && ready().any(|e| e.hinted_here == Some(true));
    let by_zone = ready().all(|e| !e.hinted_zones.is_empty()) && ready().any(in_zone);
    let hinted = |e: &SliceEndpoint| if by_node { e.hinted_here == Some(true) } else { !by_zone || in_zone(e) };
    let any_ready = ready().next().is_some();
    let any_ready_here = ready().any(|endpoint| endpoint.local);

    let endpoints = all.iter().map(|&(address, e)| {
        let draining = e.serving && e.terminating;
        Endpoint {
            address,
            pod: e.pod.clone(),
            local: e.local,
            has_node: e.has_node,
            ready: e.ready,
            serving: e.serving,
            terminating: e.terminating,
            in_cluster_set: if any_ready { e.ready && hinted(e) } else { draining },
            in_local_set: e.local && if any_ready_here { e.ready } else { draining },
        }
    });
    endpoints.collect()
}

/// Counts the ready pods behind the ports of one Service, among the endpoints that `include` accepts.
///
/// A pod counts once, however many ports it serves, and although a dual-stack pod has an address in each family.
pub fn count_ready_pods<'a>(
    ports: impl IntoIterator<Item = &'a ServicePort>,
    include: impl Fn(&Endpoint) -> bool,
) -> usize {
    let endpoints = ports.into_iter().flat_map(|port| &port.endpoints);
    let ready = endpoints.filter(|endpoint| endpoint.ready && include(endpoint));
    let ips: HashSet<_> = ready.map(|endpoint| endpoint.address.ip()).collect();
    let in_family = |family| ips.iter().filter(|ip| Family::of(**ip) == family).count();
    in_family(Family::V4).max(in_family(Family::V6))
}
