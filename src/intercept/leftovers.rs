//! Removes what a stopped kube-proxy, or another of our ways, has left in the kernel.

use std::collections::BTreeSet;

use libc::{NF_INET_LOCAL_IN, NF_INET_LOCAL_OUT, NF_INET_PRE_ROUTING};

use super::firewall::{ACCEPT_CHAIN, COMMENT};
use super::policy_routing::Routing;
use super::xtables::{Chains, Flavour, OUR_PREFIX, Outline, Script, Xtables, legacy_tables, target_of};
use super::{Capabilities, Error, ProxyPort, Reach, failed_to, iptables, nftables::TABLE, stale_flows};
use crate::model::{Family, Way};
use crate::sys::netlink::nftables::{self, Table};
use crate::sys::netlink::{Netlink, route};

/// Listed in full, because other programs and the kubelet use the prefix `KUBE-` too.
const KUBE_PROXY_CHAINS: [&str; 18] = [
    "KUBE-SERVICES",
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-NODEPORTS",
    "KUBE-FORWARD",
    "KUBE-PROXY-FIREWALL",
    "KUBE-PROXY-CANARY",
    "KUBE-NODE-PORT",
    "KUBE-LOAD-BALANCER",
    "KUBE-SOURCE-RANGES-FIREWALL",
    "KUBE-IPVS-FILTER",
    "KUBE-IPVS-OUT-FILTER",
    "KUBE-PORTALS-CONTAINER",
    "KUBE-PORTALS-HOST",
    "KUBE-NODEPORT-CONTAINER",
    "KUBE-NODEPORT-HOST",
    "KUBE-NODEPORT-NON-LOCAL",
    "KUBE-MARK-MASQ",
    "KUBE-POSTROUTING",
];
const KUBE_PROXY_PREFIXES: [&str; 6] = ["KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-FW-", "KUBE-SEP-", "KUBE-XLB-"];
pub const KUBE_PROXY_TABLE: &str = "kube-proxy";
pub const UNREAD_REMEDY: &str = "if kube-proxy or an earlier kube-splice left them, they may steer Services' traffic: \
    install the iptables programs and restart kube-splice, which removes them";
/// With no Service at all, our 24 chains and the jumps between them take more entries of a legacy nat table.
const FEWEST_ENTRIES: u32 = 64;

pub fn is_kube_proxys(chain: &str) -> bool {
    KUBE_PROXY_CHAINS.contains(&chain) || KUBE_PROXY_PREFIXES.iter().any(|prefix| chain.starts_with(prefix))
}

/// Before 1.28 the kubelet owns the two masquerade chains, and a network plugin may use them in any release.
fn masquerade_is_shared(found: &Chains) -> bool {
    found.iter().any(|((_, chain), rules)| {
        chain == "KUBE-MARK-DROP"
            || (!is_kube_proxys(chain) && rules.iter().any(|rule| target_of(rule) == Some("KUBE-MARK-MASQ")))
    })
}

fn kube_proxy_removal(found: &Chains) -> Script {
    let (mut script, shared) = (Script::default(), masquerade_is_shared(found));
    script.remove(found, |_, chain| {
        is_kube_proxys(chain) && !(shared && ["KUBE-MARK-MASQ", "KUBE-POSTROUTING"].contains(&chain))
    });
    script
}

/// The flavours and families that may have a chain for which `of_interest` holds, found without running a program.
pub fn stacks_with(of_interest: impl Fn(&str) -> bool) -> Vec<Xtables> {
    let chains = Netlink::netfilter().and_then(|mut netlink| nftables::chains(&mut netlink)).unwrap_or_default();
    let of_family = |family| {
        let in_nft = chains.iter().any(|chain| chain.table.family == Some(family) && of_interest(&chain.name));
        let flavours = [in_nft.then_some(Flavour::Nft), (!legacy_tables(family).is_empty()).then_some(Flavour::Legacy)];
        flavours.into_iter().flatten().map(move |flavour| Xtables { flavour, family })
    };
    Family::ALL.into_iter().flat_map(of_family).collect()
}

/// A stack's chains, and the programs that read them. `None` if there is no program, and no rule that could steer.
pub fn read(tool: Xtables) -> Result<Option<(Xtables, Chains)>, Error> {
    let steers = |nat: &Outline| nat.has_rules(NF_INET_PRE_ROUTING) || nat.has_rules(NF_INET_LOCAL_OUT);
    match tool.save_or_plain(None) {
        Ok((tool, saved)) => Ok(Some((tool, saved.chains))),
        // The legacy tables are often loaded and empty, or hold only a firewall.
        Err(Error::Missing(_)) if tool.flavour == Flavour::Legacy => match Outline::of(tool.family, "nat") {
            Some(nat) if steers(&nat) => Err(Error::Unread(tool.program())),
            _ => Ok(None),
        },
        Err(error) => Err(error),
    }
}

/// Whether the legacy tables have the shape that the `iptables` way gives them. Other users of nat, such as Docker
/// and kube-proxy, put nothing into mangle's INPUT; we do, unless the kernel can't mark.
fn looks_like_ours(family: Family) -> bool {
    let targets = std::fs::read_to_string(family.pick("/proc/net/ip_tables_targets", "/proc/net/ip6_tables_targets"));
    let can_mark = targets.unwrap_or_default().lines().any(|target| target == "MARK");
    let input = Outline::of(family, if can_mark { "mangle" } else { "filter" });
    Outline::of(family, "nat").is_some_and(|nat| nat.entries() >= FEWEST_ENTRIES)
        && input.is_some_and(|table| table.has_rules(NF_INET_LOCAL_IN))
}

/// Returns whether there was one.
fn delete_table(family: Family, name: &str) -> Result<bool, Error> {
    let (Ok(mut netlink), table) = (Netlink::netfilter(), Table::new(family, name)) else { return Ok(false) };
    match nftables::is_active(&mut netlink, &table) {
        Ok(Some(_)) => {}
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            return Err(failed_to("read the rules without CAP_NET_ADMIN")(error));
        }
        Ok(None) | Err(_) => return Ok(false),
    }
    nftables::delete_table(&mut netlink, &table)
        .map_err(failed_to(format!("delete the table {} {name}", table.family_keyword())))?;
    Ok(true)
}

fn remove_firewall_rules() -> Result<(), Error> {
    let Ok(mut netlink) = Netlink::netfilter() else { return Ok(()) };
    for chain in nftables::chains(&mut netlink).unwrap_or_default().into_iter().filter(|chain| chain.filters_input) {
        let rules = nftables::rules(&mut netlink, &chain.table, Some(&chain.name)).unwrap_or_default();
        // By netlink, as iptables passes over a table in which `nft` has written something that it can't read.
        for rule in
            rules.iter().filter(|rule| rule.comment == COMMENT || rule.jumps_to.as_deref() == Some(ACCEPT_CHAIN))
        {
            let action = format!("delete our rule from the chain {:?}", chain.name);
            nftables::delete_rule(&mut netlink, &chain.table, rule).map_err(failed_to(action))?;
        }
    }
    for chain in
        nftables::chains(&mut netlink).unwrap_or_default().into_iter().filter(|chain| chain.name == ACCEPT_CHAIN)
    {
        nftables::delete_chain(&mut netlink, &chain).map_err(failed_to(format!("delete the chain {ACCEPT_CHAIN}")))?;
    }
    Ok(())
}

pub fn ipvs_warning() -> Option<&'static str> {
    route::interface_index(&mut Netlink::route().ok()?, "kube-ipvs0").map(|_| {
        "kube-proxy's IPVS mode has left the interface kube-ipvs0, which makes Service IPs local addresses; \
         run `kube-proxy --cleanup`, or `ipvsadm --clear; ip link delete kube-ipvs0`"
    })
}

/// Called once our own rules are in place. What can't be removed is reported, and spoils nothing else.
pub fn take_over(ours: &Capabilities) {
    if ours.reach == Reach::None {
        return;
    }
    let report = |owner: &str, result: Result<bool, Error>| match result {
        Ok(true) => tracing::info!("removed the rules of {owner}"),
        Ok(false) => {}
        Err(error) => {
            tracing::warn!("rules of {owner} may be left and steer traffic: {error}; remove them with its --cleanup")
        }
    };
    for family in Family::ALL {
        report("kube-proxy's nftables mode", delete_table(family, KUBE_PROXY_TABLE));
        if ours.way != Way::Nftables {
            report("kube-splice's nftables way", delete_table(family, TABLE));
        }
    }
    if !ours.marks_input {
        report("an earlier kube-splice", remove_firewall_rules().map(|()| false));
    }
    for tool in stacks_with(|chain| is_kube_proxys(chain) || chain.starts_with(OUR_PREFIX)) {
        let (tool, found) = match read(tool) {
            Ok(Some(found)) => found,
            Ok(None) => continue,
            Err(error @ Error::Unread(_)) => {
                tracing::warn!("{error}; {UNREAD_REMEDY}");
                continue;
            }
            Err(error) => {
                report("kube-proxy", Err(error));
                continue;
            }
        };
        let restore = |script: Script| tool.restore(&script).map(|()| !script.is_empty());
        report(&format!("kube-proxy in {}", tool.program()), restore(kube_proxy_removal(&found)));
        // The plain programs are one of the two flavours, and we can't tell which.
        let program = Xtables { family: Family::V4, ..tool }.program();
        let in_use = ours.way == Way::Iptables
            && (ours.detail == program || ours.detail == "iptables" || tool.flavour == Flavour::Plain);
        let mut script = Script::default();
        script.remove(&found, |_, chain| {
            (iptables::is_ours(chain) && !in_use) || (chain == ACCEPT_CHAIN && !ours.marks_input)
        });
        report(&format!("an earlier kube-splice in {}", tool.program()), restore(script));
    }
    if let Some(warning) = ipvs_warning() {
        tracing::warn!("{warning}");
    }
}

/// Removes everything that any of our ways installs. It goes on after a failure, and returns the first.
pub fn cleanup() -> Result<(), Error> {
    let (mut results, mut captures) = (Vec::new(), Vec::new());
    for family in Family::ALL {
        captures.extend(super::nftables::read(family).unwrap_or_default().captures);
        results.push(delete_table(family, TABLE).map(drop));
    }
    results.push(remove_firewall_rules());
    for tool in stacks_with(|chain| chain.starts_with(OUR_PREFIX)) {
        results.push(match read(tool) {
            Ok(Some((tool, found))) => {
                captures.extend(iptables::captures_in(tool.family, &found));
                let mut script = Script::default();
                script.remove(&found, |_, chain| chain.starts_with(OUR_PREFIX));
                tool.restore(&script)
            }
            Ok(None) => Ok(()),
            Err(error @ Error::Unread(_)) if looks_like_ours(tool.family) => Err(Error::NotCleaned(error.into())),
            Err(error @ Error::Unread(_)) => {
                tracing::warn!("{error}; they don't look like ours, but to be sure install it and run --cleanup again");
                Ok(())
            }
            Err(error) => Err(error),
        });
    }
    results
        .push(Routing::read().map_err(failed_to("list the routes")).and_then(|found| Routing::default().write(&found)));
    let ports: BTreeSet<_> = captures.iter().map(|(capture, port)| ProxyPort::of(capture, *port)).collect();
    stale_flows::forget(&ports);
    results.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::intercept::xtables::parse;

    const SAVED: &str = r#"*nat
:PREROUTING ACCEPT [0:0]
:POSTROUTING ACCEPT [0:0]
:KUBE-KUBELET-CANARY - [0:0]
:KUBE-MARK-MASQ - [0:0]
:KUBE-POSTROUTING - [0:0]
:KUBE-ROUTER-SNAT - [0:0]
:KUBE-SERVICES - [0:0]
:KUBE-SVC-AAAA - [0:0]
-A PREROUTING -m comment --comment "service portals" -j KUBE-SERVICES
-A PREROUTING -m comment --comment "not -j KUBE-SERVICES" -j ACCEPT
-A POSTROUTING -j KUBE-POSTROUTING
-A KUBE-SERVICES -d 10.96.0.1/32 -j KUBE-SVC-AAAA
-A KUBE-SVC-AAAA -j KUBE-MARK-MASQ
"#;

    #[test]
    fn only_kube_proxys_chains_go() {
        insta::assert_snapshot!(kube_proxy_removal(&parse(SAVED).chains).text());
    }

    #[test]
    fn masquerade_chains_that_others_use_stay() {
        for other in [":KUBE-MARK-DROP - [0:0]", "-A CNI-DN-1 -j KUBE-MARK-MASQ"] {
            let text = kube_proxy_removal(&parse(&format!("{SAVED}{other}\n")).chains).text();
            assert!(
                text.contains("-X KUBE-SERVICES") && !text.contains("MASQ") && !text.contains("POSTROUTING"),
                "{text}"
            );
        }
    }
}
