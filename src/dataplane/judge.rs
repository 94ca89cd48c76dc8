//! Puts a connection to NetworkPolicy, with what only this node's routes can tell of its client.

use std::net::{IpAddr, SocketAddr};

use super::routes::Routes;
use crate::model::{Family, Host, Protocol};
use crate::policy::{Connection, Direction, Identity, Party, Snapshot, Verdict};

pub struct Judge<'a> {
    pub policies: &'a Snapshot,
    pub host: &'a Host,
    pub routes: &'a mut Routes,
}

impl<'a> Judge<'a> {
    /// Some plugins give pods addresses from ranges that nobody has told us of. While a Pod of this node has no address
    /// in the API, a client on one of the node's inner links may be that pod.
    pub fn client(&mut self, ip: IpAddr) -> Party<'a> {
        let party = self.policies.party(ip, self.host);
        let is_unknown = matches!(party.identity, Identity::Other);
        if is_unknown && self.policies.has_pod_without_address() && self.is_on_an_inner_link(ip) {
            return Party { ip, identity: Identity::Unseen };
        }
        party
    }

    /// Whether the address is a neighbour on another interface than the one that has the node's own address.
    fn is_on_an_inner_link(&mut self, ip: IpAddr) -> bool {
        let outer = self.host.stable_address(Family::of(ip)).map(|address| address.interface);
        // A lookup that fails must not let a pod pass for an outsider.
        self.routes.next_hop(ip).map_or(true, |hop| hop.on_link && Some(hop.interface) != outer)
    }

    pub fn verdict(&mut self, client: Party<'a>, endpoint: SocketAddr, protocol: Protocol) -> Verdict {
        self.rule_on(self.connection(client, endpoint, protocol)).1
    }

    pub fn connection(&self, client: Party<'a>, endpoint: SocketAddr, protocol: Protocol) -> Connection<'a> {
        let mut party = self.policies.party(endpoint.ip(), self.host);
        // Until the Pods are listed any address may be a pod's, but that list may itself need a Service: the API server's.
        let is_from_node = matches!(client.identity, Identity::ThisNode);
        if is_from_node && matches!(party.identity, Identity::Unseen) && !self.host.is_pod(party.ip) {
            party.identity = Identity::Other;
        }
        Connection { client, endpoint: party, protocol, port: endpoint.port() }
    }

    /// Returns the verdict, with the connection as it was judged.
    ///
    /// The node's own programs reach another node's pod from the source of the route to it, such as a tunnel's address,
    /// whichever address they dialled the Service from. That is the address which plugins see and policies name, so
    /// either will do.
    pub fn rule_on(&mut self, connection: Connection<'a>) -> (Connection<'a>, Verdict) {
        let verdict = self.policies.verdict(&connection);
        if verdict == Verdict::Denied(Direction::Ingress)
            && matches!(connection.client.identity, Identity::ThisNode)
            && let Ok(hop) = self.routes.next_hop(connection.endpoint.ip)
            && let Some(ip) = hop.source
        {
            let as_dialled = Connection { client: Party { ip, ..connection.client }, ..connection };
            return (as_dialled, self.policies.verdict(&as_dialled));
        }
        (connection, verdict)
    }
}
