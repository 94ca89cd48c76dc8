//! The landing address, to which our NAT rules lead pods' traffic while we judge their egress.
//!
//! kube-router judges a pod's egress in INPUT too, above our jump, and would reject a connection to a proxy port on the
//! node's address. It lets the range of cluster IPs pass. So one address of that range is made local by a route, and
//! takes the place of the node's address for pods. A guard keeps all that we did not translate away from that address,
//! as the plugin's exemption would otherwise open the node's ports to isolated pods.
//!
//! The route is in the table `local`. With a routing rule and a table of our own, IPv4 would send no RST or ICMP error
//! from the address, and the clients of a Service without endpoints would wait instead of being refused.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::error::{Error, failed_to};
use crate::model::{Family, Host, any_contains};
use crate::sys::netlink::{Netlink, route};

/// The landing address of one family. Our rules guard it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Landing {
    pub address: IpAddr,
    /// The route comes after the guard, and no rule leads to the address before the route is there.
    pub has_route: bool,
}

/// Chooses an address that is sure to be in the range of the cluster IPs, and that the node does not have.
///
/// The lowest cluster IP is usually the API server's, the first of the range. The range's own address, just below it,
/// is then the better choice: no Service can have it, so a host port such as 443 takes nothing away from one when the
/// address becomes local.
pub fn choose_address(cluster_ips: impl Iterator<Item = IpAddr>, host: &Host) -> Option<IpAddr> {
    let candidate = |ip| match ip {
        IpAddr::V4(ip) if ip.octets().ends_with(&[1]) => Ipv4Addr::from_bits(ip.to_bits() - 1).into(),
        IpAddr::V6(ip) if ip.octets().ends_with(&[1]) => Ipv6Addr::from_bits(ip.to_bits() - 1).into(),
        ip => ip,
    };
    // Manifests may put a Service on an address of the node's own network, for which the node must not answer ARP.
    let is_on_a_link = |ip: &IpAddr| host.addresses.iter().any(|address| address.subnet.contains(ip));
    cluster_ips.map(candidate).filter(|ip| !ip.is_unspecified() && !host.owns(*ip) && !is_on_a_link(ip)).min()
}

/// The sources whose traffic goes to the landing address: every range of pods that is known. Clients from outside must
/// keep the address that they dialled, as a node with several links may route its replies by that.
pub fn sources(host: &Host, family: Family) -> Vec<IpNet> {
    let nets: Vec<_> = host.pod_ranges().copied().filter(|net| family.holds(net)).collect();
    IpNet::aggregate(&nets)
}

/// Whether this client's traffic goes to a landing address that is in use. The node's own never does.
pub fn takes_client(host: &Host, client: IpAddr) -> bool {
    !host.owns(client) && any_contains(&sources(host, Family::of(client)), client)
}

/// Reads the landing address for which the kernel has a route.
pub fn routed_address(family: Family) -> Option<IpAddr> {
    route::landing_routes(&mut Netlink::route().ok()?, family).ok()?.into_iter().min()
}

/// Whether the kernel delivers the address to this node. If it can't be asked, nothing is known to be wrong.
pub fn is_routed(address: IpAddr) -> bool {
    let Ok(mut netlink) = Netlink::route() else { return true };
    route::next_hop(&mut netlink, address).is_ok_and(|hop| hop.is_local())
}

pub fn remove_routes(family: Family) -> Result<(), Error> {
    let remove = || -> io::Result<()> {
        let mut netlink = Netlink::route()?;
        for address in route::landing_routes(&mut netlink, family)? {
            route::delete_landing_route(&mut netlink, address)?;
        }
        Ok(())
    };
    remove().map_err(failed_to("delete the route to the landing address"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::intercept::wanted::Wanted;

    #[test]
    fn the_address_is_the_lowest_cluster_ip_or_that_of_the_range() {
        let host = Wanted::example().host;
        for (cluster_ips, expected) in [
            ("10.43.7.7 10.43.0.1 10.43.0.10", Some("10.43.0.0")),
            ("10.43.7.7 10.43.0.10", Some("10.43.0.10")),
            ("fd96::a fd96::1", Some("fd96::")),
            ("192.0.2.9 192.0.2.77", Some("192.0.2.77")),
            ("127.0.0.1 ::1", None),
        ] {
            let chosen = choose_address(cluster_ips.split(' ').map(|ip| ip.parse().unwrap()), &host);
            assert_eq!(chosen, expected.map(|ip| ip.parse().unwrap()), "{cluster_ips}");
        }
    }

    #[test]
    fn no_address_of_a_link_is_taken() {
        let mut host = Host::clone(&Wanted::example().host);
        host.addresses[1].subnet = "192.0.2.0/24".parse().unwrap();
        let chosen = choose_address(["192.0.2.77", "198.51.100.7"].map(|ip| ip.parse().unwrap()).into_iter(), &host);
        assert_eq!(chosen, "198.51.100.7".parse().ok());
    }

    #[test]
    fn only_clients_in_a_known_range_of_pods_land() {
        let host = Wanted::example().host;
        for (client, is_taken) in [
            ("10.244.1.9", true),
            ("10.244.1.1", false),
            ("198.51.100.1", false),
            ("fd00::9", false),
            ("fd00::1", false),
        ] {
            assert_eq!(takes_client(&host, client.parse().unwrap()), is_taken, "{client}");
        }
    }
}
