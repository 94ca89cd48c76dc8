//! Makes the kernel hand Services' traffic to our listeners, in the best way that this kernel allows.

pub mod audit;
mod choice;
mod cleanup;
pub mod diagnosis;
mod direct;
mod engine;
mod error;
mod fingerprint;
mod firewall;
mod host_ports;
mod iptables;
mod keep_source;
mod kube_proxy;
mod mesh;
mod modes;
mod names;
mod nat_rules;
mod nftables;
mod policy_routing;
mod program;
mod ruleset;
mod stacks;
mod stale_flows;
mod tables;
pub mod tuning;
mod wanted;
mod xtables;

pub use cleanup::cleanup;
pub use engine::thread::Running;
pub use engine::{Engine, Report};
pub use error::Error;
pub use fingerprint::Fingerprint;
pub use kube_proxy::Presence;
pub use modes::{AddressSupport, Capabilities, InterceptModes};
pub use stale_flows::translated_ports;
pub use wanted::{Batch, ProxyPort, Target};
