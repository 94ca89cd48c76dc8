//! A small blocking netlink client. Routing, conntrack and nf_tables share it, so none of them needs a program.

pub mod conntrack;
mod message;
pub mod nftables;
mod notifications;
pub mod route;
mod socket;

use message::{ACK, CREATE, DUMP, EXCLUSIVE, Message, NESTED, REPLACE};
use message::{address_family, find, native_u32, network_u16, network_u32, text};
pub use message::{ip, octets};
pub use notifications::Notifications;
pub use socket::Netlink;
