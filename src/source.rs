//! The two sources of objects: the API server, and files.

pub mod api;
mod event;
pub mod manifests;

pub use event::Event;
