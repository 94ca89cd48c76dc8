//! Subscribes to the kernel's notifications of changes in addresses and in routing.

use std::io;

use crate::sys::netlink::Notifications;

impl Notifications {
    pub fn of_addresses() -> io::Result<Self> {
        Self::open(group_mask(&[libc::RTNLGRP_IPV4_IFADDR, libc::RTNLGRP_IPV6_IFADDR]))
    }

    pub fn of_routes_and_rules() -> io::Result<Self> {
        let routes = group_mask(&[libc::RTNLGRP_IPV4_ROUTE, libc::RTNLGRP_IPV6_ROUTE]);
        let rules = group_mask(&[libc::RTNLGRP_IPV4_RULE, libc::RTNLGRP_IPV6_RULE]);
        Self::open(routes | rules)
    }
}

/// Multicast groups are numbered from 1, and `bind` takes a bit for each.
fn group_mask(groups: &[u32]) -> u32 {
    groups.iter().fold(0, |mask, group| mask | 1 << (group - 1))
}
