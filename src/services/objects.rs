//! The few fields of the API's objects that a proxy reads, and their compact, checked forms.
//!
//! k8s-openapi's types hold every field of every object, which would cost several times our whole memory.

mod annotations;
pub mod fields;
mod metadata;
mod name_rule;
mod node;
mod service;
mod slice;
mod stray_keys;

pub use metadata::{HEADLESS_LABEL, Metadata, SERVICE_NAME_LABEL, name_of};
pub use name_rule::{MAX_SUBDOMAIN_LENGTH, NameRule};
pub use node::NodeObject;
pub use service::{PortSpec, Service, ServiceObject};
pub use slice::{Slice, SliceEndpoint, SliceObject};
pub use stray_keys::looks_like_our_annotation;
