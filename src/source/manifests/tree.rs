//! One document as a tree that takes about as much memory as its text.
//!
//! The `kind` may come last, so a whole document must be kept before any of it is understood. serde's trees take up to
//! 200 times the text for that, and the YAML deserializer keeps 100 bytes for each node under an anchor or a merge key.
//!
//! `yaml` and `json` feed a `builder`, which writes the bytes that `layout` describes. A `Node` looks into them, and a
//! `Meter` deserializes one.

mod builder;
pub mod json;
mod layout;
mod meter;
mod node;
mod scalar;
#[cfg(test)]
mod tests;
pub mod yaml;

pub use builder::{BuildError, Tree};
pub use meter::{Meter, ReadError};
pub use node::Node;
