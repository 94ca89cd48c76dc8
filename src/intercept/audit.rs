//! Works out whether other programs' rules leave ours any effect.
//!
//! An audit reads all netfilter rules of the node, and works out what they would do to the first packet of a client's
//! connection, to that of our dial, and to the replies. It only reads, and sends no packet.

mod bypass;
mod clients;
mod connections;
mod kept_address;
mod landing;
mod mark_users;
mod obstruction;
mod packet;
mod results;
mod routed;
mod routing_rules;
mod stop;
mod subject;
mod trace;

use std::io;

pub use clients::Client;
use clients::Routes;
use connections::Follower;
pub use connections::Leg;
use kept_address::KeptAddress;
use landing::FoundLanding;
use mark_users::MarkUsers;
pub use mark_users::{MarkUser, Overlap};
pub use obstruction::Obstruction;
use results::Results;
pub use routed::{Block, RoutedPaths, Sender, Stage, Translation};
pub use routing_rules::Outranked;
pub use stop::Effect;
pub use subject::{AuditedEndpoint, AuditedFrontend, MAX_AUDITED, Subject};

use super::modes::{Capabilities, InterceptModes};
use super::names::TABLE;
use super::ruleset::{ChainPath, Ruleset, Scope};
use super::{mesh, tables};
use crate::model::{Family, InterceptMode};
use crate::sys::netlink::Netlink;

/// Every frontend is tried from one pod, and every other pod with this many frontends. Trying all pairs would not
/// scale.
const FRONTENDS_PER_CLIENT: usize = 8;
/// This many rules may be looked at, on average, for each connection. With longer chains, fewer connections are
/// followed.
const STEPS_PER_CONNECTION: usize = 2000;

/// What an audit has found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Audit {
    /// The foreign chains that stop traffic, or may. Those that are certain to come first.
    pub obstructions: Vec<Obstruction>,
    pub outranked: Vec<Outranked>,
    pub bypassed_meshes: Vec<BypassedMesh>,
    pub mark_users: MarkUsers,
    /// Every connection from outside is stopped; or, if no frontend is for such clients, every one from pods.
    /// This and the next leave out the traffic that we take only on failure.
    pub blocks_all_clients: bool,
    pub blocks_all_dials: bool,
}

/// A chain of a mesh that takes our dials for probes, with the intercept mode that can't prevent it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BypassedMesh {
    pub chain: ChainPath,
    pub mode: InterceptMode,
}

/// `netfilter` is `None` on a kernel without nf_tables.
pub fn audit(subject: &Subject, mut netfilter: Option<&mut Netlink>) -> io::Result<Audit> {
    let chains = tables::read_chains(netfilter.as_deref_mut())?;
    let ruleset = Ruleset::read(netfilter, &chains, Scope::Everything)?;
    let mut follower =
        Follower { ruleset: &ruleset, subject, routes: Routes::new(Netlink::route()?), landing: None, steps_left: 0 };
    let mut results = Results::default();
    let has_foreign_rules = ruleset.tables.iter().any(|table| table.id.name != TABLE);
    let mut outranked = Vec::new();
    for capabilities in subject.modes.all() {
        let kept_address = KeptAddress::probe(capabilities.family);
        outranked.extend(routing_rules::find(subject, capabilities, kept_address));
        if has_foreign_rules {
            follower.landing = FoundLanding::read(&ruleset, capabilities.family);
            follow_clients(&mut follower, capabilities.family, &mut results);
            follow_dials(&mut follower, capabilities, kept_address, &mut results);
        }
    }
    Ok(Audit {
        blocks_all_clients: results.blocks_all_clients(),
        blocks_all_dials: results.blocks_all_dials(),
        obstructions: results.into_obstructions(),
        outranked,
        bypassed_meshes: bypassed_meshes(&ruleset, &subject.modes),
        mark_users: mark_users::find(&ruleset, subject.marks),
    })
}

fn follow_clients(follower: &mut Follower, family: Family, results: &mut Results) {
    let subject = follower.subject;
    let frontends: Vec<_> = subject.frontends.iter().filter(|frontend| frontend.redirect.family() == family).collect();
    if frontends.is_empty() {
        return;
    }
    let local_endpoints = subject.endpoints.iter().filter(|endpoint| endpoint.is_on_this_node);
    let pods: Vec<_> = local_endpoints.map(|endpoint| endpoint.address.ip()).collect();
    let clients = clients::find(follower.ruleset, family, &subject.host, &pods, &mut follower.routes);
    for (index, client) in clients.into_iter().enumerate() {
        let tries_all = index == 0 || matches!(client, Client::Outsider | Client::Node);
        let limit = if tries_all { MAX_AUDITED } else { FRONTENDS_PER_CLIENT };
        follower.steps_left = limit * STEPS_PER_CONNECTION;
        let followed = frontends.iter().filter_map(|frontend| Some((frontend, follower.first_leg(client, frontend)?)));
        for (frontend, (connection, mut stops)) in followed.take(limit) {
            // NodeLocal DNSCache adds a cluster IP to the node, untracks its traffic, and answers on it itself.
            if frontend.is_cluster_ip && subject.host.owns(connection.to.ip()) {
                for stop in stops.iter_mut().filter(|stop| stop.effect == Effect::Untracks) {
                    stop.is_certain = false;
                }
            }
            results.add(connection, &stops);
        }
    }
}

fn follow_dials(
    follower: &mut Follower,
    capabilities: &Capabilities,
    kept_address: KeptAddress,
    results: &mut Results,
) {
    follower.steps_left = MAX_AUDITED * STEPS_PER_CONNECTION;
    let endpoints = follower.subject.endpoints.iter();
    for endpoint in endpoints.filter(|endpoint| Family::of(endpoint.address.ip()) == capabilities.family) {
        let Some((connection, stops)) = follower.dial(endpoint, None) else { continue };
        results.add(connection, &stops);
        if endpoint.sees_clients
            && capabilities.keep_source
            && !stops.iter().any(|stop| stop.is_certain)
            && let Some((connection, stops)) = follower.dial(endpoint, Some(kept_address.method(endpoint.protocol)))
        {
            results.add(connection, &stops);
        }
    }
}

fn bypassed_meshes(ruleset: &Ruleset, modes: &InterceptModes) -> Vec<BypassedMesh> {
    let mut open = Vec::new();
    for capabilities in modes.all() {
        for exemption in mesh::find(ruleset, capabilities.family) {
            if !capabilities.can_precede(exemption.writer) {
                open.push(BypassedMesh { chain: exemption, mode: capabilities.mode });
            }
        }
    }
    // A chain of an `inet` table is found once for each family.
    open.dedup();
    open
}
