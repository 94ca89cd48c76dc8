//! Finds out why traffic does not flow, for `explain`, `doctor`, `top` and the log.
//!
//! The main loop only takes a snapshot, which is quick. Dials, reads of the kernel's rules and large reports then run
//! beside it. A result is a [`Finding`], which has a typed cause and no words: `cli` supplies those as a [`Wording`].
//! What only the command can do, such as a dial from a pod, is in `on_site`.

mod access;
mod access_verdict;
mod api_access;
mod audit_subject;
mod beside_checks;
pub mod cause;
mod checks;
mod client;
mod counters;
mod dial;
pub mod doctor;
pub mod explain;
mod finding;
mod lookup;
mod neighbourhood;
mod neighbours;
mod node_settings;
pub mod on_site;
mod outline;
mod path;
mod policy_checks;
mod policy_objects;
mod setup_checks;
mod snapshot;
pub mod traffic;
mod verdict;

pub use api_access::{check_annotations, check_api_access, look_up_pod};
pub use audit_subject::audit_subject;
pub use dial::established;
pub use finding::{Finding, ServiceSource, Wording, Words};
pub use neighbourhood::Neighbourhood;
pub use neighbours::{AuditTopic, worth_logging};
pub use node_settings::node_settings;
pub use policy_objects::FOREIGN_KINDS;
pub use snapshot::{DoctorInput, Progress, ProxyView};
