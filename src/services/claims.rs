//! Who gets an address that several Services ask for.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::model::{Family, FrontendKind, ObjectName, Protocol};

/// Sorts by port before address, so that a node port and its exact rivals stand together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    protocol: Protocol,
    port: u16,
    ip: IpAddr,
}

impl Place {
    pub fn new(protocol: Protocol, address: SocketAddr) -> Self {
        Self { protocol, port: address.port(), ip: address.ip() }
    }

    fn as_node_port(self) -> Self {
        Self { ip: Family::of(self.ip).unspecified(), ..self }
    }
}

/// The least wins. The order depends only on the objects, so every node and every restart agrees.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub kind: FrontendKind,
    pub created: i64,
    pub service: ObjectName,
    pub port_name: Arc<str>,
}

#[derive(Default)]
pub struct Claims(BTreeMap<Place, Vec<Claim>>);

impl Claims {
    pub fn add(&mut self, place: Place, claim: Claim) {
        let claims = self.0.entry(place).or_insert_with(|| Vec::with_capacity(1));
        claims.insert(claims.partition_point(|other| *other < claim), claim);
    }

    pub fn remove(&mut self, place: Place, claim: &Claim) {
        if let Some(claims) = self.0.get_mut(&place) {
            claims.retain(|other| other != claim);
            if claims.is_empty() {
                self.0.remove(&place);
            }
        }
    }

    pub fn winner(&self, place: Place) -> Option<&Claim> {
        self.0.get(&place)?.first()
    }

    /// The Services whose rows can change when a claim to `place` comes or goes.
    pub fn affected_by(&self, place: Place) -> impl Iterator<Item = &ObjectName> {
        [place, place.as_node_port()].into_iter().filter_map(|place| self.winner(place)).map(|claim| &claim.service)
    }

    /// The addresses that are claimed with the protocol and number of this node port.
    pub fn exact_rivals(&self, node_port: Place) -> Vec<IpAddr> {
        let following = self.0.range(node_port..).map(|(place, _)| *place).skip_while(|place| *place == node_port);
        following.take_while(|place| place.as_node_port() == node_port).map(|place| place.ip).collect()
    }
}
