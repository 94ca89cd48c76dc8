//! Finds the flavour of iptables that the host uses, and the modules that the kernel has for it.

use std::cmp::Reverse;
use std::net::SocketAddr;

use super::layout::{self, Features};
use crate::intercept::error::Error;
use crate::intercept::keep_source;
use crate::intercept::names::is_iptables_mode;
use crate::intercept::wanted::Wanted;
use crate::intercept::xtables::{Chains, Flavour, Jump, Script, Xtables};
use crate::model::{Family, Protocol};
use crate::sys;

const PROBE_CHAIN: &str = "KUBE-SPLICE-PROBE";

pub fn best_flavour(family: Family) -> Result<(Xtables, Features), Error> {
    // The host uses one flavour for both families, and often has no IPv6 rule to show which.
    let witness = if sys::has_family(Family::V4) { Family::V4 } else { family };
    let mut flavours = [Flavour::Nft, Flavour::Legacy, Flavour::Plain];
    flavours.sort_by_cached_key(|&flavour| Reverse(use_by_host(Xtables { flavour, family: witness })));
    let mut causes = Vec::new();
    for flavour in flavours {
        let tool = Xtables { flavour, family };
        match features(tool) {
            Ok(features) => return Ok((tool, features)),
            Err(cause) => causes.push(cause.to_string()),
        }
    }
    Err(Error::NoFlavour(causes.join("; ")))
}

/// How strongly the rules that are there suggest that this flavour is the host's. Our own come first, so that a
/// restart stays where it was, and then the kubelet's hint.
fn use_by_host(tool: Xtables) -> (bool, bool, usize) {
    let chains =
        if tool.flavour == Flavour::Plain { Chains::new() } else { tool.save(None).unwrap_or_default().chains };
    let has_ours = chains.keys().any(|(table, chain)| is_iptables_mode(table, chain));
    let has_hint = chains.keys().any(|(_, chain)| chain == "KUBE-IPTABLES-HINT");
    (has_ours, has_hint, chains.values().map(Vec::len).sum())
}

/// Loads a chain with these rules, and removes it. The hooks jump to it, as the kernel checks a rule against the hook
/// that leads to it and may lack the table's own chains. Its first rule returns, so it does nothing meanwhile.
///
/// The rules must also read back as they were written. Without the `mark` module, iptables-nft takes a test of the mark
/// and writes one that every packet meets.
fn trial(tool: Xtables, table: &'static str, hooks: &[&'static str], rules: &[String]) -> Result<(), Error> {
    let (mut make, mut remove) = (Script::default(), Script::default());
    let rules = [&["-j RETURN".into()], rules].concat();
    make.set_chain(table, PROBE_CHAIN, &rules);
    for &from in hooks {
        make.append(Jump { table, from, to: PROBE_CHAIN });
    }
    tool.restore(&make)?;
    let found = tool.save(Some(table))?.chains;
    // A process that died at this point has left jumps too.
    remove.remove(&found, |_, chain| chain == PROBE_CHAIN);
    tool.restore(&remove)?;
    match found.get(&(table.into(), PROBE_CHAIN.into())) {
        Some(read) if layout::mean_the_same(read, &rules) => Ok(()),
        _ => Err(Error::Garbled(tool.program())),
    }
}

fn features(tool: Xtables) -> Result<Features, Error> {
    let nat = |rules: &[String]| trial(tool, "nat", &["PREROUTING", "OUTPUT"], rules);
    let ip = tool.family.loopback();
    let mut basics = vec![layout::bucket_test(tool.family, 1) + " -j RETURN"];
    for protocol in Protocol::ALL.map(Protocol::keyword) {
        for to in [SocketAddr::new(ip, 1).to_string(), ":1".into()] {
            basics.push(format!("-d {ip} -p {protocol} --dport 1:2 -j DNAT --to-destination {to}"));
        }
    }
    let optional = ["-m addrtype --dst-type LOCAL -j RETURN", "-m mark --mark 0x1 -j RETURN"].map(String::from);
    let mut features = Features { address_type: true, marks: true, ..Features::default() };
    if nat(&[&basics[..], &optional].concat()).is_err() {
        nat(&basics)?;
        [features.address_type, features.marks] = optional.map(|rule| nat(&[rule]).is_ok());
    }

    let wanted = Wanted::default();
    let incoming = |socket| trial(tool, "mangle", &["PREROUTING"], &layout::incoming_marks(socket, &wanted)).is_ok();
    features.connection_marks =
        features.marks && trial(tool, "mangle", &["OUTPUT"], &layout::outgoing_marks(true, &wanted)).is_ok();
    features.socket = features.connection_marks && incoming(true);
    features.keep_source =
        features.connection_marks && (features.socket || incoming(false)) && keep_source::is_possible(tool.family);
    Ok(features)
}
