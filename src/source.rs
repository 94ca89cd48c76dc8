//! The two sources of objects: the API server, and files.

pub mod api;
mod event;
pub mod manifests;
mod rights;

pub use event::Event;
pub use rights::MissingRights;
