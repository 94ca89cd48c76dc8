//! Who connected: the record of a connection or flow, as the connection log and `kube-splice connections` show it.
//!
//! A worker makes a [`Record`], which costs it little. Another thread turns that into a [`Line`], for which it asks
//! conntrack what the backend saw (`describer`), and finds the client's Pod (`client_pods`). `log` writes the lines of
//! those that end, and `tally` sums records up by client for `top`.

mod client_pods;
mod describer;
mod log;
mod record;
mod selection;
mod tally;

pub use client_pods::{ClientPods, Scope};
pub use describer::Describer;
pub use log::{ConnectionLog, LogSender, OpenError, PendingSource};
pub use record::{Line, Record, Source};
pub use selection::Selection;
pub use tally::Tally;
