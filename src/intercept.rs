//! Makes the kernel hand Services' traffic to our listeners, in the best way that this kernel allows.

pub mod diagnosis;
mod direct;
mod engine;
mod firewall;
mod iptables;
mod keep_source;
mod leftovers;
mod nftables;
mod policy_routing;
mod program;
mod stale_flows;
pub mod tuning;
mod wanted;
mod xtables;

use std::collections::BTreeMap;
use std::io;

pub use engine::{Engine, Report, Running};
pub use leftovers::cleanup;
pub use stale_flows::translated_ports;
pub use wanted::{Batch, ProxyPort, Target};
use wanted::{Delta, Wanted};

use crate::config::Intercept;
use crate::model::{Capture, Family, Way};
use crate::sys;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the program {0} is not on PATH")]
    Missing(String),
    #[error("{program} failed: {message}")]
    Failed { program: String, message: String },
    #[error("cannot {action}: {source}")]
    Kernel { action: String, source: io::Error },
    #[error("the nat table of {0} has rules that can't be read, as {0}-save is not on PATH")]
    Unread(String),
    #[error("{0}, and they look like ours; install it and run --cleanup again")]
    NotCleaned(Box<Error>),
    #[error("{0}")]
    NoFlavour(String),
    #[error("cannot intercept with {way}: {source}; leave --intercept out to take the best way that works here")]
    Unavailable { way: Way, source: Box<Error> },
}

fn failed_to(action: impl Into<String>) -> impl FnOnce(io::Error) -> Error {
    |source| Error::Kernel { action: action.into(), source }
}

/// Which addresses that the node does not have can be served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Any, on the Service's ports only.
    Ports,
    /// Cluster IPs, each with all its ports.
    WholeClusterIps,
    None,
}

/// What a way was found to do on this kernel.
#[derive(Clone, Debug)]
pub struct Capabilities {
    pub way: Way,
    /// The program in use, or what else sets this variant apart.
    pub detail: String,
    pub families: Vec<Family>,
    pub reach: Reach,
    /// The families whose rules let our own marked dials pass.
    pub bypass: Vec<Family>,
    /// The families in which a backend can be shown the client's address.
    pub keep_source: Vec<Family>,
    /// Whether what we capture is marked, so that one rule in the host's firewall can accept it.
    pub marks_input: bool,
}

/// One way to intercept.
trait Interceptor: Send {
    fn capabilities(&self) -> &Capabilities;

    /// The routes and routing rules that it relies on.
    fn routing(&mut self, wanted: &Wanted, _present: &policy_routing::Routing) -> policy_routing::Routing {
        keep_source::routing(if wanted.keep_source { &self.capabilities().keep_source } else { &[] })
    }

    /// Whether `routing` may give another answer later, although nothing else changes.
    fn routing_is_provisional(&self) -> bool {
        false
    }

    /// The captures that the kernel holds now, each with its listener's port, whether or not traffic gets to them.
    fn read_back(&mut self) -> BTreeMap<Capture, u16>;

    /// Those of them to which the rules still lead.
    fn in_force(&mut self, _: &Wanted) -> BTreeMap<Capture, u16> {
        self.read_back()
    }

    /// Makes the kernel's state the wanted one, whatever it is now.
    fn install(&mut self, wanted: &Wanted) -> Result<(), Error>;

    /// The same, given that the last call succeeded and `delta` is all that has changed since.
    fn update(&mut self, wanted: &Wanted, delta: &Delta) -> Result<(), Error>;

    /// `suspect` says that netfilter may have been changed by someone else.
    fn is_intact(&mut self, wanted: &Wanted, suspect: bool) -> bool;
}

fn try_way(way: Way) -> Result<Box<dyn Interceptor>, Error> {
    let families: Vec<_> = Family::ALL.into_iter().filter(|family| sys::has_family(*family)).collect();
    Ok(match way {
        Way::Nftables => Box::new(nftables::Nftables::probe(&families)?),
        Way::Iptables => Box::new(iptables::Iptables::probe(&families)?),
        Way::Direct => Box::new(direct::Direct::probe(&families)),
    })
}

/// Tries the ways with real rules, leaves none of them behind, and returns the best that works.
pub fn choose(choice: Intercept) -> Result<Engine, Error> {
    let mut passed_over = Vec::new();
    let interceptor = match choice {
        Intercept::LocalAddresses => return Ok(Engine::new(Box::new(direct::Direct::local_only()), false)),
        Intercept::Only(way) => try_way(way).map_err(|error| Error::Unavailable { way, source: error.into() })?,
        Intercept::Auto => {
            let mut attempt = |way| {
                try_way(way).inspect_err(|error| {
                    tracing::info!("{way} does not work here: {error}");
                    passed_over.push((way, error.to_string()));
                })
            };
            attempt(Way::Nftables).or_else(|_| attempt(Way::Iptables)).or_else(|_| attempt(Way::Direct))?
        }
    };
    let Capabilities { way, detail, families, reach, .. } = interceptor.capabilities();
    let families: Vec<_> = families.iter().map(|family| family.name()).collect();
    tracing::info!("intercepting with {way} ({detail}) for {}", families.join(" and "));
    if *reach == Reach::WholeClusterIps {
        tracing::warn!(
            "this kernel has no routing rules by port, so each cluster IP becomes a local address as a whole, and \
             host daemons that listen on all addresses answer on it too"
        );
    }
    if *way == Way::Direct && *reach == Reach::Ports {
        tracing::warn!(
            "a UDP fragment has no port to route by, so fragmented datagrams to a cluster IP that has a UDP port can \
             also reach host daemons that listen on all addresses"
        );
    }
    let mut engine = Engine::new(interceptor, true);
    engine.passed_over = passed_over;
    Ok(engine)
}
