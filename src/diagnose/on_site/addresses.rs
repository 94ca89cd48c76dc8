//! Chooses the addresses of a Service port that are dialled.

use std::net::{IpAddr, SocketAddr};

use super::vantage::Vantage;
use crate::admin::control::report::PortReport;
use crate::model::any_contains;

/// So many addresses of a port are dialled.
const MAX_ADDRESSES: usize = 4;

#[derive(Clone, Copy)]
pub struct Dialled {
    /// The place of its frontend in the port's report.
    pub frontend: usize,
    pub address: SocketAddr,
    /// There is none if the client has no route to the address.
    pub source: Option<IpAddr>,
}

/// Those are left out at which the client is meant to fail: without an endpoint, or outside the source ranges.
pub fn to_dial(port: &PortReport, vantage: &Vantage) -> Vec<Dialled> {
    let mut chosen = Vec::new();
    if !vantage.can_dial(port.family) {
        return chosen;
    }
    for (index, frontend) in port.frontends.iter().enumerate() {
        let Some(address) = frontend.reached_at else { continue };
        // A pod's loopback is not the node's.
        let is_out_of_reach = address.ip().is_loopback() && !matches!(vantage, Vantage::Node);
        if chosen.len() == MAX_ADDRESSES
            || is_out_of_reach
            || !frontend.is_for(port.client)
            || port.used_by(frontend).next().is_none()
        {
            continue;
        }
        let source = vantage.source_towards(address);
        if frontend.source_ranges.as_ref().is_none_or(|ranges| source.is_some_and(|ip| any_contains(ranges, ip))) {
            chosen.push(Dialled { frontend: index, address, source });
        }
    }
    chosen
}
