//! Addresses, routes and routing rules.

use std::io;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::{ACK, CREATE, DUMP, EXCLUSIVE, Message, Netlink, Notifications, REPLACE};
use super::{address_family, find, ip, native_u32, text};
use crate::model::{Address, Family, Protocol};

/// Stands on every route and rule of ours, as `proto 107`.
const OWNER: u8 = 107;
pub const LOOPBACK_INDEX: u32 = 1;
pub const MAIN_TABLE: u32 = 254;
pub const LOCAL_TABLE: u32 = 255;

const ADDRESS_HEADER: usize = 8;
const LINK_HEADER: usize = 16;
const ROUTE_HEADER: usize = 12;

// Attributes of a rule, from linux/fib_rules.h.
const FRA_IIFNAME: u16 = 3;
const FRA_GOTO: u16 = 4;
const FRA_PRIORITY: u16 = 6;
const FRA_FWMARK: u16 = 10;
const FRA_TABLE: u16 = 15;
const FRA_FWMASK: u16 = 16;
const FRA_PROTOCOL: u16 = 21;
const FRA_IP_PROTO: u16 = 22;
const FRA_DPORT_RANGE: u16 = 24;

impl Notifications {
    pub fn of_addresses() -> io::Result<Self> {
        Self::open((libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32)
    }

    pub fn of_routes_and_rules() -> io::Result<Self> {
        let rules = 1 << (libc::RTNLGRP_IPV4_RULE - 1) | 1 << (libc::RTNLGRP_IPV6_RULE - 1);
        Self::open((libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE) as u32 | rules)
    }
}

/// Those likely to last come first: each interface's primary IPv4 address, and the oldest IPv6 one. IPv6 link-local
/// addresses are left out: they serve no Service, and one comes and goes with every pod.
pub fn addresses(netlink: &mut Netlink) -> io::Result<Vec<Address>> {
    let mut found = netlink.dump(&Message::new(libc::RTM_GETADDR, DUMP, &[0; ADDRESS_HEADER]), |body| {
        let &[_, prefix_length, flags, scope] = body.first_chunk()?;
        // On a point-to-point link, IFA_ADDRESS is the peer's.
        let own = [libc::IFA_LOCAL, libc::IFA_ADDRESS].iter().find_map(|kind| find(body, ADDRESS_HEADER, &[*kind]));
        let ip = ip(own?)?;
        if u32::from(flags) & libc::IFA_F_TENTATIVE != 0 || is_link_local(ip) {
            return None;
        }
        let address = Address {
            ip,
            subnet: IpNet::new(ip, prefix_length).ok()?.trunc(),
            interface: native_u32(body.get(4..)?)?,
            routable: scope == libc::RT_SCOPE_UNIVERSE && !ip.is_loopback(),
        };
        let created = find(body, ADDRESS_HEADER, &[libc::IFA_CACHEINFO]).and_then(|info| native_u32(info.get(8..)?));
        Some((created.filter(|_| ip.is_ipv6()), address))
    })?;
    found.sort_by_key(|(created, _)| *created);
    Ok(found.into_iter().map(|(_, address)| address).collect())
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// The hosts on the node's links, pods among them, with which it has exchanged packets.
pub fn neighbours(netlink: &mut Netlink) -> io::Result<Vec<IpAddr>> {
    const NEIGHBOUR_HEADER: usize = 12;
    netlink.dump(&Message::new(libc::RTM_GETNEIGH, DUMP, &[0; NEIGHBOUR_HEADER]), |body| {
        let state = u16::from_ne_bytes(*body.get(8..)?.first_chunk()?);
        let ip = ip(find(body, NEIGHBOUR_HEADER, &[libc::NDA_DST])?)?;
        let is_host = state & (libc::NUD_NOARP | libc::NUD_FAILED | libc::NUD_INCOMPLETE) == 0 && !is_link_local(ip);
        is_host.then_some(ip)
    })
}

pub fn interface_name(netlink: &mut Netlink, index: u32) -> Option<String> {
    let mut header = [0; LINK_HEADER];
    header[4..8].copy_from_slice(&index.to_ne_bytes());
    let mut name = None;
    let request = Message::new(libc::RTM_GETLINK, ACK, &header);
    netlink.ask(request, |body| name = find(body, LINK_HEADER, &[libc::IFLA_IFNAME]).map(text)).ok()?;
    name
}

pub fn interface_index(netlink: &mut Netlink, name: &str) -> Option<u32> {
    let request = Message::new(libc::RTM_GETLINK, ACK, &[0; LINK_HEADER]).with_text(libc::IFLA_IFNAME, name);
    let mut index = None;
    netlink.ask(request, |body| index = body.get(4..).and_then(native_u32)).ok()?;
    index
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub interface: u32,
    pub on_link: bool,
    /// The address that a socket of the node would send from.
    pub source: Option<IpAddr>,
}

impl NextHop {
    pub fn is_local(&self) -> bool {
        self.interface == LOOPBACK_INDEX
    }
}

pub fn next_hop(netlink: &mut Netlink, to: IpAddr) -> io::Result<NextHop> {
    ask_route(netlink, route_query(Origin::Node, to))
}

/// Where a packet comes from.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Node,
    Remote { source: IpAddr, interface: u32 },
}

/// The same for a packet with this mark.
pub fn next_hop_marked(netlink: &mut Netlink, from: Origin, to: IpAddr, mark: u32) -> io::Result<NextHop> {
    ask_route(netlink, route_query(from, to).with(libc::RTA_MARK, &mark.to_ne_bytes()))
}

/// The same for a packet to this port. It takes Linux 4.18.
pub fn next_hop_to_port(
    netlink: &mut Netlink,
    from: Origin,
    protocol: Protocol,
    to: SocketAddr,
) -> io::Result<NextHop> {
    const RTA_IP_PROTO: u16 = 27;
    const RTA_DPORT: u16 = 29;
    let query =
        route_query(from, to.ip()).with(RTA_IP_PROTO, &[protocol.number()]).with(RTA_DPORT, &to.port().to_be_bytes());
    ask_route(netlink, query)
}

fn route_query(from: Origin, to: IpAddr) -> Message {
    let mut header = [0; ROUTE_HEADER];
    (header[0], header[1]) = (address_family(Family::of(to)), IpNet::from(to).prefix_len());
    let query = |header: &[u8]| Message::new(libc::RTM_GETROUTE, ACK, header).with_ip(libc::RTA_DST, to);
    match from {
        Origin::Node => query(&header),
        Origin::Remote { source, interface } => {
            header[2] = IpNet::from(source).prefix_len();
            query(&header).with_ip(libc::RTA_SRC, source).with(libc::RTA_IIF, &interface.to_ne_bytes())
        }
    }
}

fn ask_route(netlink: &mut Netlink, query: Message) -> io::Result<NextHop> {
    const RTA_VIA: u16 = 18;
    let mut hop = None;
    netlink.ask(query, |body| {
        let on_link = [libc::RTA_GATEWAY, RTA_VIA].iter().all(|kind| find(body, ROUTE_HEADER, &[*kind]).is_none());
        let source = find(body, ROUTE_HEADER, &[libc::RTA_PREFSRC]).and_then(ip);
        hop = number(body, libc::RTA_OIF).map(|interface| NextHop { interface, on_link, source });
    })?;
    hop.ok_or_else(|| io::ErrorKind::NetworkUnreachable.into())
}

fn number(body: &[u8], kind: u16) -> Option<u32> {
    find(body, ROUTE_HEADER, &[kind]).and_then(native_u32)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RouteKey {
    pub table: u32,
    pub to: IpNet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteKind {
    /// Delivered to this node's sockets. The node's own connections get `source`.
    Local {
        source: Option<IpAddr>,
    },
    Unreachable,
    /// The same with an ICMP code that a UDP socket reports as an error.
    Prohibited,
}

fn route_message(kind: u16, flags: u16, key: RouteKey, scope: u8, route_type: u8) -> Message {
    let family = address_family(Family::of(key.to.addr()));
    let header = [family, key.to.prefix_len(), 0, 0, 0, OWNER, scope, route_type, 0, 0, 0, 0];
    Message::new(kind, flags | ACK, &header)
        .with(libc::RTA_TABLE, &key.table.to_ne_bytes())
        .with_ip(libc::RTA_DST, key.to.addr())
}

pub fn set_route(netlink: &mut Netlink, key: RouteKey, kind: RouteKind) -> io::Result<()> {
    let new = |scope, route_type| route_message(libc::RTM_NEWROUTE, CREATE | REPLACE, key, scope, route_type);
    let message = match kind {
        RouteKind::Unreachable => new(libc::RT_SCOPE_UNIVERSE, libc::RTN_UNREACHABLE),
        RouteKind::Prohibited => new(libc::RT_SCOPE_UNIVERSE, libc::RTN_PROHIBIT),
        RouteKind::Local { source } => {
            let message = new(libc::RT_SCOPE_HOST, libc::RTN_LOCAL).with(libc::RTA_OIF, &LOOPBACK_INDEX.to_ne_bytes());
            source.into_iter().fold(message, |message, source| message.with_ip(libc::RTA_PREFSRC, source))
        }
    };
    netlink.ask(message, |_| {})
}

pub fn delete_route(netlink: &mut Netlink, key: RouteKey) -> io::Result<()> {
    let message = route_message(libc::RTM_DELROUTE, 0, key, libc::RT_SCOPE_NOWHERE, libc::RTN_UNSPEC);
    unless(libc::ESRCH, netlink.ask(message, |_| {}))
}

/// Ours only.
pub fn routes(netlink: &mut Netlink, family: Family) -> io::Result<Vec<(RouteKey, RouteKind)>> {
    let mut header = [0; ROUTE_HEADER];
    header[0] = address_family(family);
    // Asked for a family that it lacks, the kernel lists all others.
    netlink.dump(&Message::new(libc::RTM_GETROUTE, DUMP, &header), |body| {
        parse_route(body).filter(|(key, _)| family.holds(&key.to))
    })
}

fn family_of(body: &[u8]) -> Option<Family> {
    Family::ALL.into_iter().find(|family| body.first() == Some(&address_family(*family)))
}

fn parse_route(body: &[u8]) -> Option<(RouteKey, RouteKind)> {
    let header = body.first_chunk::<ROUTE_HEADER>().filter(|header| header[5] == OWNER)?;
    let address = |kind| find(body, ROUTE_HEADER, &[kind]).and_then(ip);
    let to = IpNet::new(address(libc::RTA_DST).unwrap_or(family_of(body)?.unspecified()), header[1]).ok()?;
    let kind = match header[7] {
        libc::RTN_LOCAL => RouteKind::Local { source: address(libc::RTA_PREFSRC) },
        libc::RTN_UNREACHABLE => RouteKind::Unreachable,
        libc::RTN_PROHIBIT => RouteKind::Prohibited,
        _ => return None,
    };
    Some((RouteKey { table: number(body, libc::RTA_TABLE)?, to }, kind))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub family: Family,
    pub priority: u32,
    pub mark: Option<MarkMatch>,
    pub from_loopback: bool,
    pub protocol: Option<Protocol>,
    /// The first and last destination port.
    pub ports: Option<(u16, u16)>,
    pub action: Action,
}

/// `fwmark VALUE/MASK`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MarkMatch {
    pub value: u32,
    pub mask: u32,
}

impl MarkMatch {
    pub fn exactly(value: u32) -> Self {
        Self { value, mask: u32::MAX }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Lookup(u32),
    Goto(u32),
    Nothing,
    /// `blackhole`, `unreachable` or `prohibit`, which only other programs' rules have.
    Refuse,
}

impl Rule {
    /// Matches every packet.
    pub fn new(family: Family, priority: u32, action: Action) -> Self {
        Self { family, priority, mark: None, from_loopback: false, protocol: None, ports: None, action }
    }

    fn message(&self, kind: u16, flags: u16) -> Message {
        let (action, argument) = match self.action {
            Action::Lookup(table) => (1, Some((FRA_TABLE, table))),
            Action::Goto(priority) => (2, Some((FRA_GOTO, priority))),
            Action::Nothing => (3, None),
            Action::Refuse => (7, None),
        };
        let header = [address_family(self.family), 0, 0, 0, 0, 0, 0, action, 0, 0, 0, 0];
        let marks = self.mark.into_iter().flat_map(|mark| [(FRA_FWMARK, mark.value), (FRA_FWMASK, mark.mask)]);
        let mut message = Message::new(kind, flags | ACK, &header).with(FRA_PROTOCOL, &[OWNER]);
        for (kind, value) in marks.chain(argument).chain([(FRA_PRIORITY, self.priority)]) {
            message = message.with(kind, &value.to_ne_bytes());
        }
        if self.from_loopback {
            message = message.with_text(FRA_IIFNAME, "lo");
        }
        if let Some(protocol) = self.protocol {
            message = message.with(FRA_IP_PROTO, &[protocol.number()]);
        }
        if let Some((first, last)) = self.ports {
            message = message.with(FRA_DPORT_RANGE, &[first.to_ne_bytes(), last.to_ne_bytes()].concat());
        }
        message
    }

    /// Returns the rule, and whether it is ours.
    fn parse(body: &[u8]) -> Option<(Self, bool)> {
        let value = |kind| find(body, ROUTE_HEADER, &[kind]);
        let action = match body.get(7)? {
            1 => Action::Lookup(number(body, FRA_TABLE)?),
            2 => Action::Goto(number(body, FRA_GOTO)?),
            3 => Action::Nothing,
            _ => Action::Refuse,
        };
        let ports = value(FRA_DPORT_RANGE).and_then(<[u8]>::first_chunk);
        let rule = Self {
            mark: number(body, FRA_FWMASK).map(|mask| MarkMatch { value: number(body, FRA_FWMARK).unwrap_or(0), mask }),
            from_loopback: value(FRA_IIFNAME).is_some_and(|name| text(name) == "lo"),
            protocol: value(FRA_IP_PROTO).and_then(|number| Protocol::from_number(*number.first()?)),
            ports: ports.map(|&[a, b, c, d]| (u16::from_ne_bytes([a, b]), u16::from_ne_bytes([c, d]))),
            ..Self::new(family_of(body)?, number(body, FRA_PRIORITY).unwrap_or(0), action)
        };
        let is_ours = match value(FRA_PROTOCOL) {
            Some(owner) => owner == [OWNER],
            // Before Linux 4.17 a rule has no owner. There we make only those that keep the client's address.
            None => match rule.action {
                Action::Lookup(MAIN_TABLE) => rule.mark.is_some() && rule.from_loopback,
                Action::Lookup(table) => table >> 24 == u32::from(OWNER),
                _ => false,
            },
        };
        Some((rule, is_ours))
    }
}

pub fn add_rule(netlink: &mut Netlink, rule: &Rule) -> io::Result<()> {
    unless(libc::EEXIST, netlink.ask(rule.message(libc::RTM_NEWRULE, CREATE | EXCLUSIVE), |_| {}))
}

pub fn delete_rule(netlink: &mut Netlink, rule: &Rule) -> io::Result<()> {
    unless(libc::ENOENT, netlink.ask(rule.message(libc::RTM_DELRULE, 0), |_| {}))
}

/// Ours only.
pub fn rules(netlink: &mut Netlink, family: Family) -> io::Result<Vec<Rule>> {
    dump_rules(netlink, family, true)
}

/// The kernel's and other programs', without the selectors that a [`Rule`] has no field for.
pub fn foreign_rules(netlink: &mut Netlink, family: Family) -> io::Result<Vec<Rule>> {
    dump_rules(netlink, family, false)
}

fn dump_rules(netlink: &mut Netlink, family: Family, ours: bool) -> io::Result<Vec<Rule>> {
    let mut header = [0; ROUTE_HEADER];
    header[0] = address_family(family);
    netlink.dump(&Message::new(libc::RTM_GETRULE, DUMP, &header), |body| {
        Rule::parse(body).filter(|(rule, is_ours)| rule.family == family && *is_ours == ours).map(|(rule, _)| rule)
    })
}

fn unless(harmless: i32, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.raw_os_error() == Some(harmless) { Ok(()) } else { Err(error) })
}
