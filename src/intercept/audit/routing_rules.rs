//! Finds other programs' routing rules that come before ours and send our traffic elsewhere.

use std::io::{self, ErrorKind};

use super::clients::outsider_address;
use super::kept_address::{KeptAddress, KeptBy};
use super::subject::{AuditedEndpoint, Subject};
use crate::intercept::modes::Capabilities;
use crate::intercept::policy_routing::Routing;
use crate::intercept::{direct, keep_source};
use crate::model::{Family, Protocol};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::route::{self, NextHop, Origin};

/// The kernel is asked for the routes to at most this many frontends, and from at most this many endpoints.
const MAX_LOOKUPS: usize = 64;

/// In this family, another program's routing rule takes traffic before ours can.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Outranked {
    pub family: Family,
    /// The priorities of the foreign rules that come before ours. The kernel does not say which of them decided.
    pub priorities: Vec<u32>,
    /// Whether whole Services are lost, and not only connections that keep the client's address.
    pub loses_services: bool,
}

pub fn find(subject: &Subject, capabilities: &Capabilities, kept_address: KeptAddress) -> Option<Outranked> {
    let family = capabilities.family;
    let mut netlink = Netlink::route().ok()?;
    let foreign = route::foreign_rules(&mut netlink, family).ok()?;
    let our_last = route::rules(&mut netlink, family).ok()?.into_iter().map(|rule| rule.priority).max()?;
    // The rule at priority 0 is the kernel's own, for the local table.
    let priorities: Vec<_> =
        foreign.iter().map(|rule| rule.priority).filter(|priority| (1..=our_last).contains(priority)).collect();
    if priorities.is_empty() {
        return None;
    }
    let routing = Routing::read(family).ok()?;
    let is_lost = if capabilities.uses_nat() {
        // TCP is the first to do without source NAT, and only then do replies need our routing rules.
        kept_address.method(Protocol::Tcp) == KeptBy::Binding
            && keep_source::is_in(&routing)
            && loses_replies(&mut netlink, subject, family)
    } else {
        loses_frontends(&mut netlink, subject, family, &routing)
    };
    is_lost.then_some(Outranked { family, priorities, loses_services: !capabilities.uses_nat() })
}

/// Whether the packet is routed away or refused. Any other error means that the kernel does not take the question.
fn misses_the_node(hop: io::Result<NextHop>) -> bool {
    match hop {
        Ok(hop) => !hop.is_local(),
        Err(error) => matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::NetworkUnreachable),
    }
}

/// Returns the node itself, and the endpoints for which `is_picked` holds, as origins of packets.
fn origins(
    netlink: &mut Netlink,
    subject: &Subject,
    family: Family,
    is_picked: fn(&AuditedEndpoint) -> bool,
) -> Vec<Origin> {
    let sources = subject.endpoints.iter().filter(|endpoint| is_picked(endpoint)).map(|endpoint| endpoint.address.ip());
    let mut origins = vec![Origin::Node];
    for source in sources.filter(|ip| Family::of(*ip) == family).take(MAX_LOOKUPS) {
        if let Ok(hop) = route::next_hop(netlink, source)
            && !hop.is_local()
        {
            origins.push(Origin::Remote { source, interface: hop.interface });
        }
    }
    origins
}

/// Whether a marked reply, which is addressed to a client, fails to be delivered to the node.
fn loses_replies(netlink: &mut Netlink, subject: &Subject, family: Family) -> bool {
    origins(netlink, subject, family, |endpoint| endpoint.sees_clients).into_iter().any(|origin| {
        let mark = match origin {
            Origin::Node => subject.marks.local_reply(),
            Origin::Remote { .. } => subject.marks.reply(),
        };
        misses_the_node(route::next_hop_marked(netlink, origin, outsider_address(family), mark))
    })
}

/// Whether a frontend of the `direct` mode is routed away from the node. The node's endpoints stand for its pods as
/// clients.
fn loses_frontends(netlink: &mut Netlink, subject: &Subject, family: Family, routing: &Routing) -> bool {
    let origins = origins(netlink, subject, family, |endpoint| endpoint.is_on_this_node);
    let routed = direct::redirects_in(routing);
    let redirects = subject.frontends.iter().map(|frontend| frontend.redirect);
    // The route of a port without endpoints refuses on purpose, so an error proves nothing here.
    let leaves_the_node = |hop: io::Result<NextHop>| hop.is_ok_and(|hop| !hop.is_local());
    redirects.filter(|redirect| routed.contains_key(redirect)).take(MAX_LOOKUPS).any(|redirect| {
        let ask = |origin: &Origin| route::next_hop_to_port(netlink, *origin, redirect.protocol, redirect.address);
        origins.iter().map(ask).any(leaves_the_node)
    })
}
