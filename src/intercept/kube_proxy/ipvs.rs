//! Finds what kube-proxy's IPVS mode leaves on a node. We only report that, and don't remove it.

use std::fmt;

use crate::sys::netlink::{Netlink, route};

const INTERFACE: &str = "kube-ipvs0";

/// The node has the dummy interface to which the IPVS mode adds every Service IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpvsInterface;

pub fn find_ipvs_interface() -> Option<IpvsInterface> {
    route::interface_index(&mut Netlink::route().ok()?, INTERFACE)?;
    Some(IpvsInterface)
}

impl fmt::Display for IpvsInterface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "kube-proxy's IPVS mode has left the interface {INTERFACE}, which makes Service IPs local addresses; \
             once it has stopped, run `kube-proxy --cleanup`, or `ipvsadm --clear; ip link delete {INTERFACE}`"
        )
    }
}
