//! What `doctor` wants to know of the kernel. Only [`try_modes`] writes to it, and takes back what it wrote.

mod calico;
mod closed_chains;
mod neighbours;
mod working_modes;

pub use calico::calico_comes_after_us;
pub use closed_chains::{ClosedChain, closed_chains};
pub use neighbours::{KubeProxyRules, Neighbours, PolicyPlugin, neighbours, running_kube_proxy};
pub use working_modes::try_modes;

pub use super::error::UnreadNatTable;
pub use super::kube_proxy::{IpvsInterface, find_ipvs_interface};
pub use super::tuning::conntrack_use;
