//! Decides which Service port gets an address that several ask for.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::model::{Family, FrontendKind, ObjectName, Protocol};

/// The address that a claim is to. Keys sort by port before IP, so that a node port stands together with the
/// addresses that have its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimKey {
    protocol: Protocol,
    port: u16,
    ip: IpAddr,
}

impl ClaimKey {
    pub fn new(protocol: Protocol, address: SocketAddr) -> Self {
        Self { protocol, port: address.port(), ip: address.ip() }
    }

    fn as_node_port(self) -> Self {
        Self { ip: Family::of(self.ip).unspecified(), ..self }
    }
}

/// The least claim wins. The order depends only on the objects, so every node and every restart agrees.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub kind: FrontendKind,
    pub created: i64,
    pub service: ObjectName,
    pub port_name: Arc<str>,
}

/// The claims to each address, with the winner first.
#[derive(Default)]
pub struct Claims(BTreeMap<ClaimKey, Vec<Claim>>);

impl Claims {
    pub fn add(&mut self, key: ClaimKey, claim: Claim) {
        let claims = self.0.entry(key).or_insert_with(|| Vec::with_capacity(1));
        claims.insert(claims.partition_point(|other| *other < claim), claim);
    }

    pub fn remove(&mut self, key: ClaimKey, claim: &Claim) {
        if let Some(claims) = self.0.get_mut(&key) {
            claims.retain(|other| other != claim);
            if claims.is_empty() {
                self.0.remove(&key);
            }
        }
    }

    pub fn winner(&self, key: ClaimKey) -> Option<&Claim> {
        self.0.get(&key)?.first()
    }

    /// The Services whose ports can change when a claim to `key` comes or goes.
    pub fn affected_by(&self, key: ClaimKey) -> impl Iterator<Item = &ObjectName> {
        [key, key.as_node_port()].into_iter().filter_map(|key| self.winner(key)).map(|claim| &claim.service)
    }

    /// The addresses that are claimed with the protocol and number of this node port.
    pub fn exact_rivals(&self, node_port: ClaimKey) -> Vec<IpAddr> {
        let following = self.0.range(node_port..).map(|(key, _)| *key).skip_while(|key| *key == node_port);
        following.take_while(|key| key.as_node_port() == node_port).map(|key| key.ip).collect()
    }
}
