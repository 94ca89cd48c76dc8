//! The real binary, seen only from outside, on networks made of namespaces. See `tests/README.md`.

#![expect(clippy::disallowed_methods, reason = "the house rules are for the product")]

mod harness;

mod abandoned;
mod admin;
mod api;
mod api_load;
mod back_doors;
mod bad_input;
mod beside;
mod broken_networks;
mod client_address;
mod datagrams;
mod dead_backends;
mod debugging;
mod deploy;
mod direct_growth;
mod endpoints;
mod explain_policy;
mod fairness;
mod fallback;
mod firewalls;
mod floating;
mod foreign_rules;
mod frontends;
mod handover;
mod handover_faults;
mod hedging;
mod keeper;
mod kept_address;
mod kernels;
mod kube_proxy;
mod kubeconfig;
mod listener_bounds;
mod liveness;
mod marks;
mod memory_bounds;
mod mesh;
mod monitoring;
mod netlink;
mod network_policy;
mod overload;
mod plugins;
mod policy_sources;
mod quotas;
mod repair;
mod restart;
mod saved_state;
mod streams;
mod stress;
mod takeover;
mod traffic_policy;
mod udp;
