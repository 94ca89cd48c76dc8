//! The parts of our table that other releases read back. This layout is what `format-1` stands for.

use crate::model::{Family, RedirectMatch};
use crate::sys::netlink::nftables::{KeyType, SetKind, SetSpec};

/// An empty chain whose name is the version of this layout.
pub const FORMAT_CHAIN: &str = "format-1";
pub const PREROUTING_CHAIN: &str = "prerouting";
pub const OUTPUT_CHAIN: &str = "output";

/// The set of all ports on which we have listeners.
pub const PROXY_PORTS: SetSpec = SetSpec { name: "proxy-ports", key: KeyType::ProtocolPort, kind: SetKind::Set };

/// A map from the frontends of Services to proxy ports.
#[derive(Clone, Copy)]
pub struct ServiceMap {
    pub name: &'static str,
    /// The map applies only to clients outside the cluster.
    pub outside: bool,
    /// The map's keys are node ports, which have no address.
    pub node_ports: bool,
}

/// The maps in the order of lookup: an exact address beats a node port.
pub const SERVICE_MAPS: [ServiceMap; 4] = [
    ServiceMap { name: "outside-services", outside: true, node_ports: false },
    ServiceMap { name: "services", outside: false, node_ports: false },
    ServiceMap { name: "outside-node-ports", outside: true, node_ports: true },
    ServiceMap { name: "node-ports", outside: false, node_ports: true },
];

impl ServiceMap {
    pub fn holds(self, redirect: &RedirectMatch) -> bool {
        self.outside == redirect.outside && self.node_ports == redirect.is_node_port()
    }

    pub fn spec(self, family: Family) -> SetSpec {
        let key = if self.node_ports { KeyType::ProtocolPort } else { KeyType::AddressProtocolPort(family) };
        SetSpec { name: self.name, key, kind: SetKind::PortMap }
    }
}
