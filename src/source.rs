//! Where Services come from: the API server, or files.

pub mod api;
pub mod manifests;
