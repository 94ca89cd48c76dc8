//! The real binary, seen only from outside, on networks made of namespaces. See `tests/README.md`.

mod harness;

mod api;
mod broken_networks;
mod deploy;
mod monitoring;
