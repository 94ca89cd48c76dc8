//! The message and the remedy for each thing that a diagnosis can find.

mod access;
mod beside;
mod neighbours;
mod node;
mod on_site;
mod policy;
mod service;
mod setup;
mod words;

pub use access::grounds;
pub use beside::{clients, fallbacks, path};
pub use on_site::{cure, unchecked};
pub use service::frontend;
pub use words::some_of;

use crate::config::Source;
use crate::diagnose::cause::Cause;
use crate::diagnose::{Finding, ServiceSource, Wording, Words};

pub fn for_source(source: &Source) -> Wording {
    let source = match source {
        Source::Api { .. } => ServiceSource::Api,
        Source::Manifests(_) => ServiceSource::Manifests,
    };
    Wording { words, source }
}

fn words(finding: &Finding, source: ServiceSource) -> Words {
    match &finding.cause {
        Cause::Target(cause) => service::target(cause, source),
        Cause::Port(cause) => service::port(cause, source),
        Cause::Client(cause) => access::client(cause, source),
        Cause::Access(cause) => access::access(cause),
        Cause::Policy(cause) => policy::policy(cause, source),
        Cause::Plugin(cause) => policy::plugin(cause, source),
        Cause::Proxy(cause) => node::proxy(cause),
        Cause::Node(cause) => node::node(cause, finding.level),
        Cause::Api(cause) => node::api(cause),
        Cause::Beside(cause) => beside::beside(cause),
        Cause::Site(cause) => on_site::site(cause),
        Cause::Setup(cause) => setup::setup(cause),
        Cause::Neighbour(cause) => neighbours::neighbour(cause),
    }
}
