//! What the tests are written with. Start at [`Cluster`].

mod admission;
mod api_server;
mod backend;
mod client;
mod cluster;
mod host;
mod http;
mod journal;
mod keeper;
mod kernel;
mod kube_proxy;
mod ledger;
mod link;
mod metrics;
mod network;
mod process;
mod proxy;
mod sandbox;
mod service;
mod signals;
mod silence;
mod source;
mod threads;
mod wait;
mod workloads;

pub use api_server::ADDRESS as API_ADDRESS;
pub use backend::{Acceptor, Server};
pub use client::{Connection, Flow, Outcome, Protocol, Target, daemons, noise};
pub use cluster::Cluster;
pub use host::{Host, ip};
pub use keeper::Keeper;
pub use kernel::{Lack, Mode, Programs};
pub use process::{Process, mortal, program};
pub use proxy::{Launch, Proxy};
pub use sandbox::enter_sandbox;
pub use service::Service;
pub use silence::await_round_trip;
pub use wait::{TIMEOUT, eventually, throughout, within};
pub use workloads::selecting;

/// Runs each `fn(&Cluster)` once for each way to intercept, as the tests `name::nftables` and so on.
/// With `netfilter:` in front, `direct` is left out.
macro_rules! each_mode {
    (netfilter: $($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::harness::each_mode!(@ $test: nftables Nftables, iptables_legacy IptablesLegacy, iptables_nft IptablesNft);
        }
    )+};
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::harness::each_mode!(@ $test: nftables Nftables, iptables_legacy IptablesLegacy, iptables_nft IptablesNft, direct Direct);
        }
    )+};
    (@ $test:ident: $($name:ident $mode:ident),+) => {$(
        #[test]
        fn $name() {
            super::$test(&$crate::harness::Cluster::using($crate::harness::Mode::$mode));
        }
    )+};
}
pub(crate) use each_mode;
