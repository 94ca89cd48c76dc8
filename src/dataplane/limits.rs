//! Reads the kernel's settings that the dataplane's bounds follow.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::listener::Binding;
use super::shared::Shared;
use super::source_ports::{PortSpace, TIME_WAIT, TIME_WAIT_WITH_REUSE};
use super::udp_timeouts::UdpTimeouts;
use crate::model::Protocol;
use crate::sys::{self, ReservedPorts, sysctl};

pub fn refresh(shared: &Shared, listeners: impl Iterator<Item = Binding>) {
    shared.pipe_quota.set_user_limit(sys::process::user_pipe_limit());
    shared.udp_timeouts.store(Arc::new(UdpTimeouts::of_node(shared.options.udp_timeouts)));

    let ephemeral = sysctl::ephemeral_ports();
    let reserved = ReservedPorts::read().unwrap_or_default();
    let taken: HashSet<_> = listeners
        .map(|binding| (binding.protocol, binding.address.port()))
        .filter(|(_, port)| ephemeral.contains(port) && !reserved.contains(*port))
        .collect();
    let unreserved = ephemeral.len() - reserved.count_in(&ephemeral);
    let usable = |wanted| unreserved - taken.iter().filter(|(protocol, _)| *protocol == wanted).count();

    shared.udp_ports.store(usable(Protocol::Udp), Relaxed);
    // An eighth is left to the node's own programs.
    shared.fds.set_max_flows(usable(Protocol::Udp) * 7 / 8);
    let time_wait = if sysctl::reuses_time_wait() { TIME_WAIT_WITH_REUSE } else { TIME_WAIT };
    let space = PortSpace { usable: usable(Protocol::Tcp), ephemeral, reserved, time_wait };
    shared.source_ports.space.store(Arc::new(space));
}
