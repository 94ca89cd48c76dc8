//! Which of a Service's endpoints take new connections, under each traffic policy.

use std::net::SocketAddr;

use super::objects::{Slice, SliceEndpoint};
use crate::model::{Endpoint, PortKey};

/// Every entry of the slices for this Service port, copies included.
pub fn candidates<'a>(
    key: &PortKey,
    slices: impl Iterator<Item = &'a Slice>,
) -> impl Iterator<Item = (SocketAddr, &'a SliceEndpoint)> {
    slices.filter_map(|slice| Some((slice, slice.port_for(key)?))).flat_map(|(slice, port)| {
        slice.endpoints.iter().map(move |endpoint| (SocketAddr::new(endpoint.ip, port), endpoint))
    })
}

pub fn select(mut all: Vec<(SocketAddr, &SliceEndpoint)>, zone: Option<&str>) -> Vec<Endpoint> {
    // Of several copies the first stays. One that is not terminating is a new pod that has an old one's IP.
    all.sort_by_key(|(address, e)| (*address, e.terminating, !e.local, !e.ready, !e.serving));
    all.dedup_by_key(|(address, _)| *address);

    let ready = || all.iter().map(|(_, endpoint)| *endpoint).filter(|endpoint| endpoint.ready);
    let in_zone = |endpoint: &SliceEndpoint| endpoint.hinted_zones.iter().any(|hinted| Some(&**hinted) == zone);
    let by_node = ready().all(|e| e.hinted_here.is_some()) && ready().any(|e| e.hinted_here == Some(true));
    let by_zone = ready().all(|e| !e.hinted_zones.is_empty()) && ready().any(in_zone);
    let hinted = |e: &SliceEndpoint| if by_node { e.hinted_here == Some(true) } else { !by_zone || in_zone(e) };
    let (any_ready, any_ready_here) = (ready().next().is_some(), ready().any(|endpoint| endpoint.local));

    let endpoints = all.iter().map(|&(address, e)| {
        let draining = e.serving && e.terminating;
        Endpoint {
            address,
            local: e.local,
            ready: e.ready,
            serving: e.serving,
            terminating: e.terminating,
            in_cluster_set: if any_ready { e.ready && hinted(e) } else { draining },
            in_local_set: e.local && if any_ready_here { e.ready } else { draining },
        }
    });
    endpoints.collect()
}
