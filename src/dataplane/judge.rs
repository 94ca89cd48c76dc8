//! Puts a connection to NetworkPolicy, with what only this node's routes can tell of its two ends.

use std::io::ErrorKind::{HostUnreachable, NetworkUnreachable};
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
    /// Some plugins give pods addresses from ranges that nobody has told us of. The route to an unknown address then
    /// shows whether it may be a pod of this node.
    pub fn party(&mut self, ip: IpAddr) -> Party<'a> {
        let party = self.policies.party(ip, self.host);
        let is_unknown = matches!(party.identity, Identity::Other) && !self.policies.is_a_node(ip);
        let family = Family::of(ip);
        let knows_all_ranges = self.host.cluster_cidrs.iter().any(|net| family.holds(net));
        if is_unknown && (!knows_all_ranges || self.policies.has_pod_without_address()) && self.is_routed_like_a_pod(ip)
        {
            return Party { ip, identity: Identity::Unseen };
        }
        party
    }

    fn is_routed_like_a_pod(&mut self, ip: IpAddr) -> bool {
        let hop = match self.routes.next_hop(ip) {
            Ok(hop) if hop.on_link && !hop.is_local() => hop,
            Ok(_) => return false,
            // A lookup that fails for a cause of our own must not let a pod pass for an outsider.
            Err(error) => return !matches!(error.kind(), NetworkUnreachable | HostUnreachable),
        };
        // A link on which the node has no address is a pod's own veth.
        if !self.host.addresses.iter().any(|address| address.routable && address.interface == hop.interface) {
            return true;
        }
        // Any other may be a bridge of pods or a second network card, so this guess is left to where nothing else is
        // known.
        let family = Family::of(ip);
        let knows_a_range = self.host.pod_ranges().any(|net| family.holds(net));
        let is_main_link = self.host.stable_address(family).is_some_and(|own| own.interface == hop.interface);
        !knows_a_range && !is_main_link && self.policies.has_pod_without_address()
    }

    pub fn verdict(&mut self, client: Party<'a>, endpoint: SocketAddr, protocol: Protocol) -> Verdict {
        let connection = self.connection(client, endpoint, protocol);
        self.rule_on(connection).1
    }

    pub fn connection(&mut self, client: Party<'a>, endpoint: SocketAddr, protocol: Protocol) -> Connection<'a> {
        let mut party = self.party(endpoint.ip());
        // Until the Pods are listed any address may be a pod's, but that list may itself need a Service: the API
        // server's.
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
