//! Hosts whose own firewall rejects all input that it does not know.

use crate::debugging::says;
use crate::harness::{Cluster, Mode, Outcome, Programs, Service, Target, daemons, each_mode, ip};

each_mode!(netfilter: a_plain_nftables_firewall_is_passed, a_firewalld_is_passed_also_after_a_reload, a_ufw_is_passed);

/// The shape of Debian's and Arch's `/etc/nftables.conf`.
const PLAIN: &str = "table inet filter {
    chain input {
        type filter hook input priority filter; policy drop;
        ct state established,related accept
        iif lo accept
        meta l4proto ipv6-icmp accept
    }
    chain forward { type filter hook forward priority filter; policy drop; }
}";

/// The shape of firewalld's table: a later priority, zones, and a rule that accepts what was translated.
const FIREWALLD: &str = "table inet firewalld {
    chain filter_IN_public { meta l4proto ipv6-icmp accept; tcp dport 22 accept; }
    chain filter_INPUT_ZONES { goto filter_IN_public; }
    chain filter_INPUT {
        type filter hook input priority filter + 10; policy accept;
        ct state established,related accept
        ct state invalid drop
        iifname \"lo\" accept
        jump filter_INPUT_ZONES
        reject with icmpx admin-prohibited
    }
}";

/// Loads the shape of ufw's rules: a policy of DROP, with the decisions in chains of its own.
fn load_ufw(c: &Cluster, flavour: &str) {
    let rules = "*filter
:INPUT DROP [0:0]
:FORWARD DROP [0:0]
:ufw-before-input - [0:0]
-A INPUT -j ufw-before-input
-A INPUT -j REJECT
-A ufw-before-input -i lo -j ACCEPT
-A ufw-before-input -p ipv6-icmp -j ACCEPT
-A ufw-before-input -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
COMMIT
";
    for family in ["iptables", "ip6tables"] {
        c.node.feed(&format!("{family}-{flavour}-restore"), rules);
    }
}

struct Services {
    web: Service,
    local: Service,
}

impl Services {
    /// Shows first that the node's daemons can be reached while there is no firewall.
    fn apply(c: &Cluster) -> Self {
        c.outside.assert_reaches(daemons(c.node.ips()), &[&c.node]);
        c.pod.assert_reaches(daemons([ip("10.244.1.1")]), &[&c.node]);
        let web = c.service("web").with_node_ports().to(&[&c.blue]).apply();
        Self { web, local: c.service("local").load_balancer(&c.external_ips(1)).external_local().to(&[&c.red]).apply() }
    }

    #[track_caller]
    fn assert_pass(&self, c: &Cluster) {
        c.pod.assert_reaches(self.web.cluster_ips(), &[&c.blue]);
        c.node.assert_reaches(self.web.cluster_ips(), &[&c.blue]);
        c.outside.assert_reaches(self.web.node_ports(&c.node.ips()), &[&c.blue]);
        c.outside.assert_reaches(self.local.at(&c.external_ips(1)), &[&c.red]);
        assert_eq!(c.outside.get(c.node.ip, self.local.health_port(), "/").status, 200);

        c.outside.assert_unserved(daemons(c.node.ips()));
        c.pod.assert_unserved(daemons([ip("10.244.1.1")]));
        assert!(matches!(
            c.outside.probe(Target::tcp(c.node.ip, 10256)),
            Outcome::Silent | Outcome::Refused | Outcome::Unreachable
        ));
    }

    #[track_caller]
    fn await_pass(&self, c: &Cluster) {
        self.web.cluster_ips().into_iter().for_each(|target| c.pod.await_backend(target, &c.blue));
        self.assert_pass(c);
    }
}

fn a_plain_nftables_firewall_is_passed(c: &Cluster) {
    let services = Services::apply(c);
    c.node.nft(PLAIN);
    let _proxy = c.start();
    services.assert_pass(c);
}

fn a_firewalld_is_passed_also_after_a_reload(c: &Cluster) {
    let services = Services::apply(c);
    c.node.nft(FIREWALLD);
    let _proxy = c.start();
    services.assert_pass(c);
    c.node.nft(&format!("delete table inet firewalld\n{FIREWALLD}"));
    services.await_pass(c);
}

fn a_ufw_is_passed(c: &Cluster) {
    let flavour = c.mode.flavour();
    let services = Services::apply(c);
    load_ufw(c, flavour);
    let _proxy = c.start();
    services.assert_pass(c);
    // The host's own tools can still read their table.
    assert!(c.node.sh(&format!("iptables-{flavour} -S INPUT")).contains("ufw-before-input"));
    load_ufw(c, flavour);
    services.await_pass(c);
}

#[test]
fn a_legacy_firewall_that_comes_up_later_is_passed_by_the_nftables_mode() {
    let c = Cluster::new();
    let services = Services::apply(&c);
    let _proxy = c.start();
    load_ufw(&c, "legacy");
    services.await_pass(&c);
    crate::back_doors::assert_proxy_ports_are_shut(&c);
}

/// firewalld can own its table, and then the kernel lets nobody else write there.
#[test]
fn a_chain_that_cannot_be_opened_is_named_with_the_remedy() {
    let c = Cluster::new();
    let services = Services::apply(&c);
    let _firewalld = c.node.own_tables(&FIREWALLD.replacen('{', "{ flags owner;", 1));
    let proxy = c.start();
    c.node.assert_reaches(services.web.cluster_ips(), &[&c.blue]);
    proxy.await_log(&["WARN", "firewalld", "filter_INPUT", "not permitted", "`"]);
    proxy.settle();
    assert_eq!(proxy.logged(&["filter_INPUT"]).len(), 1);
}

/// iptables refuses to list or save a table that has a rule which it did not write itself.
#[test]
fn a_table_of_iptables_is_written_only_with_iptables() {
    let c = Cluster::using(Mode::Nftables);
    let services = Services::apply(&c);
    load_ufw(&c, "nft");
    let proxy = c.proxy().programs(Programs::none()).start();
    proxy.await_log(&["WARN", "INPUT of iptables-nft", "not on PATH", "`iptables-nft -I INPUT"]);
    assert!(c.node.sh("iptables-nft -S").contains("-A INPUT -j ufw-before-input"));
    assert!(!c.node.sh("nft list table ip filter").contains("kube-splice"));
    proxy.stop();

    let _proxy = c.proxy().programs(Programs::none().iptables("nft")).start();
    c.pod.assert_reaches(services.web.cluster_ips(), &[&c.blue]);
}

#[test]
fn a_rule_that_blocks_above_ours_is_a_fault() {
    let c = Cluster::new();
    c.node.nft(PLAIN);
    load_ufw(&c, "legacy");
    load_ufw(&c, "nft");
    // These firewalls forward nothing, which would be a fault of its own for an endpoint on this node.
    let web = c.service("web").to(&[&c.blue]).apply();
    let launch = c.proxy().mode(Mode::Auto);
    let _proxy = launch.start();
    let commands = ["doctor".to_string(), format!("explain {}", web.tcp().address)];
    let assert_passes = || {
        c.pod.assert_reaches([web.tcp()], &[&c.blue]);
        for command in &commands {
            assert!(!says(&launch, command, 0, &[]).contains("the chain"));
        }
    };
    let assert_blocks = |chain: &str| {
        c.pod.assert_unserved([web.tcp()]);
        for command in &commands {
            says(&launch, command, 1, &[chain]);
        }
    };
    for tool in ["iptables-legacy", "iptables-nft"] {
        c.node.sh(&format!("{tool} -I INPUT -p tcp --dport 22 -m comment --comment 'not -j DROP' -j ACCEPT"));
        assert_passes();
        for verdict in ["DROP", "REJECT"] {
            c.node.sh(&format!("{tool} -I INPUT -i cni0 -m conntrack --ctstate NEW -j {verdict}"));
            assert_blocks(&format!("INPUT of {tool} (table filter)"));
            c.node.sh(&format!("{tool} -D INPUT 1"));
        }
    }
    c.node.nft("insert rule inet filter input iifname cni0 ct state new reject");
    assert_blocks("inet filter input");
}

#[test]
fn direct_cannot_open_a_firewall_and_names_it() {
    let c = Cluster::using(Mode::Direct);
    let services = Services::apply(&c);
    c.node.nft(PLAIN);
    let rules = c.node.rules();
    let proxy = c.proxy().programs(Mode::Auto.programs()).start();
    proxy.await_log(&["WARN", "inet filter input", "`"]);
    c.pod.assert_dropped(services.web.cluster_ips());
    assert_eq!(c.node.rules(), rules);
}
