use super::*;
use crate::intercept::audit::packet::{End, Interface};
use crate::intercept::xtables::{Flavour, Xtables, parse};
use crate::model::Protocol;

/// Lists what stops a pod's connection to 10.96.0.1:80, given these rules above ours in one table.
fn stops(table: &str, rules: &str) -> Vec<String> {
    let ours =
        "*nat\n-A PREROUTING -j KUBE-SPLICE-PREROUTING\n*filter\n-A INPUT -j KUBE-SPLICE-INPUT\n-A INPUT -j DROP";
    let saved = parse(&format!("*{table}\n{}\n{ours}", rules.replace("; ", "\n")));
    let tool = Xtables { flavour: Flavour::Nft, family: Family::V4 };
    let tables = ["raw", "mangle", "nat", "filter"].map(|name| Table::from_saved(tool, &saved, name));
    let ruleset = Ruleset { tables: tables.into() };
    let end = |ip: &str| End { ip: ip.parse().ok(), is_local: false };
    let mut packet = Packet::first(Family::V4, Protocol::Tcp, end("10.244.1.4"), end("10.96.0.1"), 80);
    packet.arrives_on(Some(&Interface { index: 3, name: "cni0".into() }));
    let goal = Goal::Redirect { ip: "10.244.1.1".parse().ok(), port: 61000, is_for_own_address: false };
    let mut trace = Trace::new(&ruleset, Family::V4, packet, goal);
    trace.cross(Hook::Prerouting);
    trace.cross(Hook::Input);
    let describe =
        |stop: Stop| format!("{}{:?} {}", if stop.is_certain { "" } else { "?" }, stop.effect, stop.path.join(">"));
    trace.into_stops().into_iter().map(describe).collect()
}

#[test]
fn rules_for_other_traffic_stop_nothing() {
    for (table, rules) in [
        ("filter", "-A INPUT -p tcp -m multiport --dports 22,80 -j DROP"),
        (
            "filter",
            "-A INPUT ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP",
        ),
        ("filter", "-A INPUT -j A; -A A -i cni+ -j RETURN; -A A -j DROP"),
        ("filter", "-A INPUT -j A; -A A -j MARK --set-xmark 0x1/0x1; -A A -m mark ! --mark 0x1/0x1 -j REJECT"),
        ("filter", "-A INPUT -j LOG; -A INPUT -m set --match-set friends src -j ACCEPT"),
        ("raw", "-A PREROUTING -m rpfilter --validmark --invert -j DROP"),
        ("mangle", "-A PREROUTING -j ACCEPT; -A INPUT -j ACCEPT"),
        (
            "mangle",
            "-A PREROUTING -m socket --transparent -j MARK --set-xmark 0x200/0xffffffff; \
             -A PREROUTING -m mark --mark 0xd5a90200 -j TPROXY --on-port 43477",
        ),
        ("nat", "-A PREROUTING -m addrtype --dst-type LOCAL -j DNAT --to-destination 172.17.0.2"),
        ("nat", "-A PREROUTING -j KUBE-SERVICES; -A KUBE-SERVICES -j DNAT --to-destination 172.17.0.2"),
    ] {
        assert_eq!(stops(table, rules), [""; 0], "{rules}");
    }
}

#[test]
fn a_stop_is_certain_only_if_every_condition_before_it_is_known() {
    for (table, rules, expected) in [
        (
            "filter",
            "-A INPUT -j A; -A A -d 10.96.0.0/16 -j RETURN; -A A -s 10.244.1.4 -j B; -A B -j REJECT",
            "Drops INPUT>A>B",
        ),
        ("filter", "-A INPUT -g A; -A A -p udp -j ACCEPT; :INPUT DROP", "Drops INPUT"),
        ("filter", "-A INPUT -m set --match-set foes src -j DROP", "?Drops INPUT"),
        ("filter", "-A INPUT -m set --match-set friends src -j ACCEPT; -A INPUT -j DROP", "?Drops INPUT"),
        ("filter", "-A INPUT -j A; -A A -m set --match-set friends src -j RETURN; -A A -j DROP", "?Drops INPUT>A"),
        (
            "filter",
            "-A INPUT -m limit --limit 1/s -j MARK --set-xmark 0x1/0x1; -A INPUT -m mark ! --mark 0x1/0x1 -j DROP",
            "?Drops INPUT",
        ),
        (
            "filter",
            "-A INPUT -j A; -A A -i cni0 -g B; -A A -j DROP; -A B -m set --match-set friends dst -j RETURN; -A B -j DROP",
            "?Drops INPUT>A>B",
        ),
        ("raw", "-A PREROUTING -p tcp -j CT --notrack", "Untracks PREROUTING"),
        ("mangle", "-A PREROUTING -d 10.96.0.0/16 -j DROP", "Drops PREROUTING"),
        ("nat", "-A PREROUTING -j A; -A A -i cni0 -j ACCEPT", "SkipsOurRule PREROUTING>A"),
        ("nat", "-A PREROUTING -j RETURN", "SkipsOurRule PREROUTING"),
        ("nat", "-A PREROUTING -p tcp -j REDIRECT --to-ports 3128", "Steers PREROUTING"),
    ] {
        assert_eq!(stops(table, rules), [expected], "{rules}");
    }
}

#[test]
fn chains_that_multiply_end_quickly_and_without_a_verdict() {
    let fan_out: String = (0..40).map(|n| format!("-A C{n} -j C{0}; -A C{n} -j C{0}; ", n + 1)).collect();
    assert_eq!(stops("filter", &format!("-A INPUT -j C0; {fan_out}-A INPUT -j DROP")), [""; 0]);
}
