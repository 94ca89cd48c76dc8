//! Finds out which of our rules the kernel takes, in transactions that it rolls back.

use std::io;
use std::net::IpAddr;

use super::static_rules::{Features, StaticRules};
use crate::intercept::wanted::Wanted;
use crate::model::{Address, Family, Host};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::{Table, Transaction};

/// The trial has a table of its own, so that it has no bearing on that of a running proxy. It is never committed.
const TRIAL_TABLE: &str = "kube-splice-trial";

/// Fails if the kernel refuses even the rules that need no optional feature.
pub fn features(netlink: &mut Netlink, family: Family) -> io::Result<Features> {
    let wanted = needing_every_rule(family);
    let mut try_rules = |features| {
        let mut transaction = Transaction::new(Table::new(family, TRIAL_TABLE));
        StaticRules::new(family, features, &wanted).add_table(&mut transaction);
        transaction.dry_run(netlink)
    };
    if try_rules(Features::ALL).is_ok() {
        return Ok(Features::ALL);
    }
    try_rules(Features::NONE)?;
    let connection_marks = try_rules(Features { connection_marks: true, ..Features::NONE }).is_ok();
    Ok(Features {
        connection_marks,
        keep_source: connection_marks,
        socket: connection_marks && try_rules(Features { fib: false, ..Features::ALL }).is_ok(),
        fib: try_rules(Features { fib: true, ..Features::NONE }).is_ok(),
    })
}

/// An imaginary node whose table has every kind of rule that we may come to need.
fn needing_every_rule(family: Family) -> Wanted {
    let other: IpAddr = family.pick([192, 0, 2, 1].into(), [0x2001, 0xdb8, 0, 0, 0, 0, 0, 1].into());
    let address = |ip: IpAddr, interface| Address { ip, subnet: ip.into(), interface, routable: true };
    let host = Host {
        addresses: vec![address(family.loopback(), 1), address(other, 2)],
        node_port_nets: vec![family.loopback_net(), other.into()],
        pod_cidrs: vec![other.into()],
        ..Host::default()
    };
    Wanted { host: host.into(), keep_source: true, meshes: [family].into(), has_stopped: true, ..Wanted::default() }
}
