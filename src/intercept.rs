//! Makes the kernel hand Services' traffic to our listeners, with the best intercept mode that this kernel allows.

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
mod interceptor;
mod iptables;
mod keep_source;
mod kube_proxy;
mod mesh;
mod modes;
mod names;
mod nat;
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
pub use engine::{Engine, Report, RuleFailures, RulesThread, choose_engine};
pub use error::Error;
pub use fingerprint::Fingerprint;
pub use kube_proxy::{Evidence, Presence};
pub use modes::{Capabilities, InterceptModes};
pub use stale_flows::translated_ports;
