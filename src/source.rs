//! The two sources of Services: the API server, and files.

pub mod api;
pub mod manifests;
