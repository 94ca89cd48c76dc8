//! Works out whether other programs' rules leave ours any effect. It only reads, and sends no packet.

mod clients;
mod connections;
mod mark_users;
mod obstruction;
mod packet;
mod routing_rules;
mod subject;
mod trace;

use std::collections::BTreeMap;
use std::io;

pub use clients::Client;
use clients::Routes;
use connections::Connection;
use connections::Follower;
pub use connections::Leg;
use mark_users::MarkUsers;
pub use mark_users::{MarkUser, Overlap};
pub use obstruction::Obstruction;
pub use routing_rules::Outranked;
pub use subject::{Endpoint, Frontend, MAX_AUDITED, Subject};
pub use trace::Effect;
use trace::Stop;

use super::modes::{Capabilities, InterceptModes};
use super::names::TABLE;
use super::ruleset::{Ruleset, Scope};
use super::{mesh, tables};
use crate::model::{Family, InterceptMode};
use crate::sys::netlink::Netlink;

/// Every frontend is tried from one pod, and every pod with so many frontends. Trying all pairs would not scale.
const FRONTENDS_FOR_EACH_CLIENT: usize = 8;
/// Rules looked at for each frontend or endpoint that may be followed. With longer chains, fewer are followed.
const STEPS_FOR_EACH: usize = 2000;
/// More chains than this are not listed, so that a plugin with a chain for each pod can't fill the log.
const MAX_OBSTRUCTIONS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Audit {
    /// The certain ones come first.
    pub obstructions: Vec<Obstruction>,
    pub outranked: Vec<Outranked>,
    pub open_meshes: Vec<OpenMesh>,
    pub mark_users: MarkUsers,
    /// Every connection from outside is stopped; or, if no frontend is for such clients, every one from pods.
    pub blocks_all_clients: bool,
    pub blocks_all_dials: bool,
}

/// A chain of a mesh that takes our dials for probes, with the way that can't prevent it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenMesh {
    pub chain: String,
    pub mode: InterceptMode,
}

/// How many connections of one kind were followed, and how many of them are certain to be stopped.
#[derive(Clone, Copy, Default)]
struct Tally {
    followed: usize,
    stopped: usize,
}

impl Tally {
    fn is_all_stopped(self) -> bool {
        self.followed > 0 && self.stopped == self.followed
    }
}

#[derive(Default)]
struct Results {
    /// By chain, and by whether it stops dials. The example is the first, or the first that is certain.
    obstructions: BTreeMap<(String, bool), Obstruction>,
    pods: Tally,
    outsiders: Tally,
    dials: Tally,
}

impl Results {
    fn add(&mut self, connection: Connection, stops: &[Stop]) {
        let tally = match connection.leg {
            Leg::First(Client::Pod(_)) => Some(&mut self.pods),
            Leg::First(Client::Outsider) => Some(&mut self.outsiders),
            Leg::Dial => Some(&mut self.dials),
            Leg::First(Client::Neighbour(_) | Client::Node) | Leg::DialAsClient => None,
        };
        if let Some(tally) = tally {
            tally.followed += 1;
            tally.stopped += usize::from(stops.iter().any(|stop| stop.is_certain));
        }
        for stop in stops {
            let key = (obstruction::entry_of(stop), connection.leg == Leg::Dial);
            if self.obstructions.get(&key).is_none_or(|known| stop.is_certain && !known.is_certain) {
                self.obstructions.insert(key, Obstruction::new(stop, connection));
            }
        }
    }
}

/// `netfilter` is `None` on a kernel without nf_tables.
pub fn audit(subject: &Subject, mut netfilter: Option<&mut Netlink>) -> io::Result<Audit> {
    let chains = tables::read_chains(netfilter.as_deref_mut())?;
    let ruleset = Ruleset::read(netfilter, &chains, Scope::Everything)?;
    let mut follower = Follower { ruleset: &ruleset, subject, routes: Routes::new(Netlink::route()?), steps_left: 0 };
    let mut results = Results::default();
    let has_foreign_rules = ruleset.tables.iter().any(|table| table.id.name != TABLE);
    for capabilities in subject.modes.all().filter(|_| has_foreign_rules) {
        follow_clients(&mut follower, capabilities.family, &mut results);
        follow_dials(&mut follower, capabilities, &mut results);
    }
    let mut obstructions: Vec<_> = results.obstructions.into_values().collect();
    obstructions.sort_by_key(|obstruction| !obstruction.is_certain);
    obstructions.truncate(MAX_OBSTRUCTIONS);
    Ok(Audit {
        obstructions,
        outranked: subject.modes.all().filter_map(|capabilities| routing_rules::find(subject, capabilities)).collect(),
        open_meshes: open_meshes(&ruleset, &subject.modes),
        mark_users: mark_users::find(&ruleset, subject.marks),
        blocks_all_clients: if results.outsiders.followed > 0 { results.outsiders } else { results.pods }
            .is_all_stopped(),
        blocks_all_dials: results.dials.is_all_stopped(),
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
        let limit = if tries_all { MAX_AUDITED } else { FRONTENDS_FOR_EACH_CLIENT };
        follower.steps_left = limit * STEPS_FOR_EACH;
        let followed = frontends.iter().filter_map(|frontend| Some((frontend, follower.first_leg(client, frontend)?)));
        for (frontend, (connection, mut stops)) in followed.take(limit) {
            // NodeLocal DNSCache takes a cluster IP over in this way, and answers on it itself.
            if frontend.is_cluster_ip && subject.host.owns(connection.to.ip()) {
                stops
                    .iter_mut()
                    .filter(|stop| stop.effect == Effect::Untracks)
                    .for_each(|stop| stop.is_certain = false);
            }
            results.add(connection, &stops);
        }
    }
}

fn follow_dials(follower: &mut Follower, capabilities: &Capabilities, results: &mut Results) {
    follower.steps_left = MAX_AUDITED * STEPS_FOR_EACH;
    let endpoints = follower.subject.endpoints.iter();
    for endpoint in endpoints.filter(|endpoint| Family::of(endpoint.address.ip()) == capabilities.family) {
        let Some((connection, stops)) = follower.dial(Leg::Dial, endpoint) else { continue };
        results.add(connection, &stops);
        if endpoint.sees_clients
            && capabilities.keep_source
            && !stops.iter().any(|stop| stop.is_certain)
            && let Some((connection, stops)) = follower.dial(Leg::DialAsClient, endpoint)
        {
            results.add(connection, &stops);
        }
    }
}

fn open_meshes(ruleset: &Ruleset, modes: &InterceptModes) -> Vec<OpenMesh> {
    let mut open = Vec::new();
    for capabilities in modes.all() {
        let exemptions = mesh::find(ruleset, capabilities.family).into_iter();
        let uncovered = exemptions.filter(|exemption| !capabilities.can_precede(exemption.writer));
        open.extend(uncovered.map(|exemption| OpenMesh { chain: exemption.chain, mode: capabilities.mode }));
    }
    open.dedup();
    open
}
