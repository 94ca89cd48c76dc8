//! Reads Pods, Namespaces and NetworkPolicies into the values that the table keeps.
//!
//! A Service that is skipped is not served, but a policy that is skipped would let everyone in. So an invalid object
//! still gives a value, its stand-in, and `intake` decides whether that or the last good version counts.

mod intake;
mod keys;
mod namespace;
mod network_policy;
mod pod;
mod reading;
mod rule;
mod selector;
#[cfg(test)]
mod tests;

pub use intake::{Intake, Report, Update};
pub use keys::{Outline, check_metadata_keys, check_policy_keys};
pub use namespace::NamespaceObject;
pub use network_policy::PolicyObject;
pub use pod::PodObject;
pub use reading::{Flaw, PolicyInput, Reading};
