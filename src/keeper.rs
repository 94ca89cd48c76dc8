//! The keeper, which holds copies of a proxy's sockets so that they outlive it, and the proxy's side of their protocol.
//!
//! A socket lives for as long as any process has it open. The keeper has a table from keys to file descriptors, and
//! does nothing with them but pass them on and close them. What they mean is in the journal, which is one of them.
//!
//! ```text
//! proxy: Hello      keeper: Welcome (or Refused)
//! proxy: Fetch      keeper: Holdings … End         only at a start, and the keeper keeps its copies
//! proxy: Keep …     Commit                         the new set takes the place of the old, all at once
//! proxy: Keep, Release, …                          as listeners and connections come and go
//! ```

mod error;
mod holdings;
mod link;
mod process;
mod session;
mod store;
mod wire;

pub use error::Error;
pub use holdings::{End, Holdings, Key};
pub use link::{Link, MAX_FDS_AT_ONCE};
pub use process::{StartError, run};
pub use session::Session;
