//! What `doctor` wants to know of the kernel. Only [`try_modes`] writes to it, and takes back what it wrote.

mod closed_chains;
mod neighbours;
mod working_modes;

pub use closed_chains::{ClosedChain, closed_chains};
pub use neighbours::{Neighbours, neighbours, running_kube_proxy};
pub use working_modes::try_modes;

pub use super::kube_proxy::ipvs_warning;
pub use super::stacks::UNREAD_REMEDY; // SHIM: `pub use super::error::UnreadNatTable`, and its REMEDY
pub use super::tuning::conntrack_use;
pub use crate::sys::process::has_net_admin as may_look; // SHIM: sys::process::has_net_admin
