//! Makes the kernel hand Services' traffic to our listeners, in the best way that this kernel allows.

pub mod audit;
mod choice;
pub mod diagnosis;
mod direct;
mod engine;
mod error;
mod fingerprint;
mod firewall;
mod host_ports;
mod interceptor;
mod iptables;
mod keep_source;
mod kube_proxy;
mod leftovers;
mod mesh;
mod names;
mod nftables;
mod policy_routing;
mod program;
mod ruleset;
mod stacks;
mod stale_flows;
mod tables;
pub mod tuning;
mod wanted;
mod ways;
mod xtables;

pub use engine::thread::Running;
pub use engine::{Engine, Report};
pub use error::Error;
pub use fingerprint::Fingerprint;
pub use kube_proxy::Presence;
pub use leftovers::cleanup;
pub use stale_flows::translated_ports;
pub use wanted::{Batch, ProxyPort, Target};
pub use ways::{Capabilities, Reach, Ways};
