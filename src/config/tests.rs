use std::collections::HashSet;
use std::time::Duration;

use proptest::prelude::*;
use serde_json::Value;

use super::*;
use crate::model::{NodePortAddresses, PodDetection};

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";
const EXAMPLE: &str = include_str!("../../config/kube-splice.yaml");

fn from_bytes(bytes: impl AsRef<[u8]>) -> Result<Loaded, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    load(Some(file.path()), Vec::new())
}

fn from_fields(fields: &str) -> Result<Loaded, Error> {
    from_bytes(format!("{HEAD}{fields}\n"))
}

fn settings(fields: &str) -> Settings {
    from_fields(fields).unwrap().settings
}

/// Leaves out the effective configuration, in which equal settings may be spelt differently.
fn behaviour(settings: Settings) -> Settings {
    Settings { effective: Value::Null, source_file: None, ..settings }
}

#[test]
fn the_defaults_are_kube_proxys() {
    let settings = Settings::defaults();
    assert_eq!(settings.source, Source::Api { kubeconfig: None, master: None });
    assert_eq!(settings.healthz_address, "0.0.0.0:10256".parse().ok());
    assert_eq!(settings.metrics_address, "127.0.0.1:10249".parse().ok());
    assert_eq!((settings.node_ip, settings.proxy_ports, settings.oom_score_adj), (None, None, Some(-999)));
    assert_eq!((settings.sync_period.as_secs(), settings.udp_timeouts), (30, GivenUdpTimeouts::default()));
    assert!(settings.localhost_node_ports && !settings.bind_hard_fail);
    let conntrack = Conntrack {
        max_per_core: 32768,
        min: 131072,
        tcp_established_timeout: Duration::from_secs(86400),
        tcp_close_wait_timeout: Duration::from_secs(3600),
        ..Conntrack::default()
    };
    assert_eq!(settings.conntrack, conntrack);
}

#[test]
fn the_example_shows_every_default() {
    let loaded = from_bytes(EXAMPLE).unwrap();
    assert_eq!((loaded.warnings.len(), loaded.kernel_mode), (0, None));
    assert_eq!(behaviour(loaded.settings), behaviour(Settings::defaults()));
    for field in KubeProxyConfiguration::default().fields().filter(|field| !field.to_json().is_null()) {
        let path = field.definition().path.unwrap();
        assert!(EXAMPLE.contains(&format!("{}:", path.rsplit('.').next().unwrap())), "{path}");
    }
}

#[test]
fn no_two_fields_share_a_path_or_a_flag() {
    let mut names = HashSet::new();
    for definition in KubeProxyConfiguration::default().fields().map(|field| field.definition()) {
        if let Some(path) = definition.path {
            assert!(names.insert(path.to_owned()), "{path}");
        }
        if let Some(flag) = definition.flag {
            assert!(names.insert(format!("--{flag}")), "--{flag}");
        }
    }
}

#[test]
fn every_default_is_a_value_that_a_file_may_hold() {
    for field in KubeProxyConfiguration::default().fields_mut() {
        let default = field.to_json();
        assert!(field.set_from_file(&default).is_ok(), "{:?}", field.definition().path);
        assert_eq!(field.to_json(), default);
    }
}

#[test]
fn unset_values_as_kubeadm_writes_them_are_defaults() {
    let loaded = from_fields(
        r#"bindAddress: ""
clientConnection: {acceptContentTypes: "", burst: 0, qps: 0}
configSyncPeriod: 0s
conntrack: {maxPerCore: null, min: null, tcpCloseWaitTimeout: null, tcpEstablishedTimeout: null, udpTimeout: 0s}
detectLocal: null
detectLocalMode: ""
healthzBindAddress: ""
iptables: {localhostNodePorts: null, masqueradeBit: null, minSyncPeriod: 0s, syncPeriod: 0s}
logging: {flushFrequency: 0, options: {json: {infoBufferSize: "0"}}, verbosity: 0}
metricsBindAddress: ""
mode: ""
nodePortAddresses: null
oomScoreAdj: null
udpIdleTimeout: 0s
winkernel: {enableDSR: false, networkName: ""}"#,
    )
    .unwrap();
    assert_eq!((loaded.warnings.len(), loaded.kernel_mode), (0, Some(KernelMode::Iptables)));
    assert_eq!(behaviour(loaded.settings), behaviour(Settings::defaults()));
}

#[test]
fn some_fields_keep_an_explicit_zero() {
    let settings = settings(
        "oomScoreAdj: 0\niptables: {localhostNodePorts: false}\n\
         conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0}",
    );
    assert_eq!((settings.oom_score_adj, settings.localhost_node_ports), (Some(0), false));
    assert_eq!(settings.conntrack, Conntrack::default());
}

#[test]
fn node_port_addresses_take_words_beside_cidrs() {
    let of = |list: &str| settings(&format!("nodePortAddresses: [{list}]")).node_port_addresses;
    let listed = |primary, cidrs: &str| NodePortAddresses::Listed {
        primary,
        cidrs: cidrs.split(' ').map(|cidr| cidr.parse().unwrap()).collect(),
    };
    assert_eq!(of("localhost"), listed(false, "127.0.0.0/8 ::1/128"));
    assert_eq!(of("localhost, 10.0.0.0/8, primary"), listed(true, "10.0.0.0/8 127.0.0.0/8 ::1/128"));
    assert_eq!(of("primary, all, 10.0.0.0/8"), NodePortAddresses::All);
    let serves_loopback = |list| {
        settings(&format!("iptables: {{localhostNodePorts: false}}\nnodePortAddresses: [{list}]")).localhost_node_ports
    };
    assert_eq!(["localhost", "all"].map(serves_loopback), [true, false]);
}

#[test]
fn the_mode_picks_the_section_and_the_node_port_default() {
    let sections = "iptables: {syncPeriod: 1s}\nipvs: {syncPeriod: 2s}\nnftables: {syncPeriod: 3s}";
    for (mode, seconds) in [("''", 1), ("userspace", 1), ("iptables", 1), ("ipvs", 2), ("nftables", 3)] {
        let settings = settings(&format!("mode: {mode}\n{sections}"));
        assert_eq!(settings.sync_period.as_secs(), seconds, "{mode}");
        let primary = NodePortAddresses::Listed { primary: true, cidrs: vec![] };
        assert_eq!(settings.node_port_addresses == primary, mode == "nftables", "{mode}");
    }
    let chosen = settings("mode: nftables\nnodePortAddresses: [10.1.2.3/8]").node_port_addresses;
    assert_eq!(chosen, NodePortAddresses::Listed { primary: false, cidrs: vec!["10.0.0.0/8".parse().unwrap()] });
}

#[test]
fn an_ipv6_bind_address_moves_the_servers() {
    let any = settings("bindAddress: '::'");
    assert_eq!(any.node_ip, None);
    assert_eq!((any.healthz_address, any.metrics_address), ("[::]:10256".parse().ok(), "[::1]:10249".parse().ok()));
    let one = settings("bindAddress: fd00::5\nmetricsBindAddress: 0.0.0.0\nhealthzBindAddress: '[::]:0'");
    assert_eq!(one.node_ip, "fd00::5".parse().ok());
    assert_eq!((one.healthz_address, one.metrics_address), (None, "0.0.0.0:10249".parse().ok()));
}

#[test]
fn kube_proxys_generated_udp_timeout_counts_as_unset() {
    for (text, millis) in [("250ms", None), ("0.25s", Some(250)), ("300ms", Some(300))] {
        let timeouts = settings(&format!("udpIdleTimeout: {text}")).udp_timeouts;
        assert_eq!([timeouts.exchange, timeouts.session], [millis.map(Duration::from_millis); 2]);
    }
}

#[test]
fn udp_timeouts_come_from_the_explicit_one_and_then_from_those_of_the_mode() {
    let both = "conntrack: {udpStreamTimeout: 200s}\nipvs: {udpTimeout: 300s}";
    for (text, expected) in [
        ("conntrack: {udpTimeout: 10s}".to_owned(), [Some(10), None]),
        ("ipvs: {udpTimeout: 0s}".to_owned(), [None, None]),
        (both.to_owned(), [Some(300), Some(200)]),
        (format!("{both}\nmode: ipvs"), [Some(300), Some(300)]),
        (format!("{both}\nmode: ipvs\nudpIdleTimeout: 30s"), [Some(30), Some(30)]),
    ] {
        let GivenUdpTimeouts { exchange, session } = settings(&text).udp_timeouts;
        assert_eq!([exchange, session], expected.map(|seconds| seconds.map(Duration::from_secs)), "{text}");
    }
}

#[test]
fn reads_port_ranges_cidrs_and_interfaces() {
    for (text, ports) in [("0", None), ("0-0", None), ("7", Some(7..=7)), ("7-9", Some(7..=9)), ("7+3", Some(7..=10))] {
        assert_eq!(settings(&format!("portRange: '{text}'")).proxy_ports, ports, "{text}");
    }
    assert_eq!(settings("clusterCIDR: fd00::/56, 10.0.0.0/8").cluster_cidrs.len(), 2);
    for prefix in ["cali", "cali+"] {
        let fields = format!("detectLocalMode: InterfaceNamePrefix\ndetectLocal: {{interfaceNamePrefix: {prefix}}}");
        assert_eq!(settings(&fields).pod_detection, PodDetection::InterfaceNamePrefix(prefix.into()));
    }
    assert_eq!(settings("hostnameOverride: ' Node-1 '").node_name, "node-1");
}

#[test]
fn takes_the_odd_spellings_that_kube_proxy_takes() {
    for (odd, plain) in [
        ("clientConnection: {burst: 10.0}\noomScoreAdj: -5.0", "oomScoreAdj: -5"),
        ("ipvs: {syncPeriod: -1s, minSyncPeriod: -1s, tcpTimeout: -1s}", ""),
        ("clusterCIDR: 010.244.00.0/016,fd00:0010::/64", "clusterCIDR: 10.244.0.0/16,fd00:10::/64"),
        ("nodePortAddresses: [192.168.001.0/24]", "nodePortAddresses: [192.168.1.0/24]"),
        ("bindAddress: 010.0.0.01", "bindAddress: 10.0.0.1"),
        ("metricsBindAddress: 127.0.0.01:80", "metricsBindAddress: 127.0.0.1:80"),
    ] {
        assert_eq!(behaviour(settings(odd)), behaviour(settings(plain)), "{odd}");
    }
}

#[test]
fn errors_name_the_field() {
    let bridge = |name| format!("detectLocalMode: BridgeInterface\ndetectLocal: {{bridgeInterface: '{name}'}}");
    for (fields, named) in [
        ("mode: kernelspace", "mode"),
        ("bindAddress: 10.0.0.1:80", "bindAddress"),
        ("bindAddressHardFail: 'true'", "bindAddressHardFail"),
        ("healthzBindAddress: localhost:1", "healthzBindAddress"),
        ("hostnameOverride: ' '", "hostnameOverride"),
        ("clusterCIDR: [10.0.0.0/8]", "clusterCIDR"),
        ("clusterCIDR: 10.0.0.0/8,11.0.0.0/8", "clusterCIDR"),
        ("nodePortAddresses: [primary, secondary]", "nodePortAddresses"),
        ("nodePortAddresses: primary", "nodePortAddresses"),
        ("oomScoreAdj: 1001", "oomScoreAdj"),
        ("portRange: 9-7", "portRange"),
        ("portRange: 65535+1", "portRange"),
        ("conntrack: 5", "conntrack"),
        ("conntrack: {min: -1}", "conntrack.min"),
        ("iptables: {syncPeriod: 30}", "iptables.syncPeriod"),
        ("iptables: {syncPeriod: -1s}", "iptables.syncPeriod"),
        ("iptables: {minSyncPeriod: -1s}", "iptables.minSyncPeriod"),
        ("conntrack: {udpTimeout: -1s}", "conntrack.udpTimeout"),
        ("udpIdleTimeout: -1s", "udpIdleTimeout"),
        ("ipvs: {tcpTimeout: --1s}", "ipvs.tcpTimeout"),
        ("clientConnection: {burst: 10.5}", "clientConnection.burst"),
        ("clientConnection: {burst: 1.0e+30}", "clientConnection.burst"),
        ("iptables: {minSyncPeriod: 31s}", "iptables.minSyncPeriod"),
        ("featureGates: {A: 1}", "featureGates"),
        ("logging: {format: xml}", "logging.format"),
        ("detectLocalMode: Guess", "detectLocalMode"),
        ("detectLocalMode: InterfaceNamePrefix", "detectLocal.interfaceNamePrefix"),
        (&bridge("a\" accept"), "detectLocal.bridgeInterface"),
        (&bridge("br+"), "detectLocal.bridgeInterface"),
        (&bridge("0123456789abcdef"), "detectLocal.bridgeInterface"),
    ] {
        let error = from_fields(fields).unwrap_err().to_string();
        assert!(error.contains(&format!(": {named}: invalid value")), "{fields}: {error}");
    }
}

#[test]
fn errors_say_what_is_wrong_with_the_file() {
    for (text, said) in [
        (String::new(), "found no kind"),
        ("apiVersion: v1\nkind: Config".into(), "found kind \"Config\""),
        ("kind: KubeProxyConfiguration".into(), "found no apiVersion"),
        (HEAD.replace("v1alpha1", "v9"), "is not known"),
        (format!("{HEAD}---\n{HEAD}"), "found 2 documents"),
        (format!("{HEAD}mode: a: b\n"), ":3: "),
        (format!("kind: InitConfiguration\n\u{feff}---\n{HEAD}"), ":2: a BOM must not appear"),
        (format!("{HEAD}mode:\u{a0}ipvs\noomScoreAdj: 1\n"), r"line 3 reads `mode:\u{a0}ipvs`"),
        (format!("{HEAD}\0\0\0"), ":3: found a NUL"),
        ("#".repeat(2 << 20), "limit of 1 MiB"),
    ] {
        let error = from_bytes(text).unwrap_err().to_string();
        assert!(error.contains(said), "{said}: {error}");
    }
}

#[test]
fn unknown_and_repeated_keys_are_warnings() {
    let loaded = from_fields(
        "oomScoreAdj: 1\noomScoreAdj: 2\nclusterCidr: x\nconntrack: {min: 1, min: 2, 7: 7}\n\
         iptables.syncPeriod: 1s\nfeatureGates: {FromTheFuture: true}",
    )
    .unwrap();
    let settings = loaded.settings;
    assert_eq!((settings.oom_score_adj, settings.conntrack.min, settings.sync_period.as_secs()), (Some(2), 2, 30));
    let lines: Vec<_> = loaded.warnings.iter().map(Warning::to_string).collect();
    let warnings: Vec<_> = lines.iter().map(|line| line.split_once(": field ").unwrap().1).collect();
    assert_eq!(
        warnings,
        [
            "\"oomScoreAdj\" is repeated; the last one counts",
            "\"clusterCidr\" is not known and is ignored; did you mean clusterCIDR?",
            "\"conntrack.min\" is repeated; the last one counts",
            "\"conntrack.7\" is not known and is ignored",
            "\"iptables.syncPeriod\" is ignored; nest the keys instead of joining them with dots",
        ]
    );
}

#[test]
fn any_encoding_and_layout_of_the_file_gives_the_same_settings() {
    let text = format!("{HEAD}# café\nclusterCIDR: 10.244.0.0/16\nconntrack:\n  min: 7 # few\n");
    let wanted = from_bytes(&text).unwrap().settings;
    assert_eq!(wanted.conntrack.min, 7);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let kubeadm = format!("---\n---\nkind: InitConfiguration\n---\n{text}---\nkind: KubeletConfiguration\n---\n");
    for (form, bytes) in [
        ("UTF-16LE", windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16BE", windows.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("Latin-1", text.chars().map(|c| c as u8).collect()),
        ("CR alone", text.replace('\n', "\r").into_bytes()),
        ("BOM and CRLF", windows.into_bytes()),
        ("among other documents", kubeadm.into_bytes()),
        ("JSON with tabs", format!("{:#}", wanted.effective).replace("  ", "\t").into_bytes()),
    ] {
        // Each form is in a file of its own.
        let settings = Settings { source_file: wanted.source_file.clone(), ..from_bytes(bytes).unwrap().settings };
        assert_eq!(settings, wanted, "{form}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(1000)
    })]

    #[test]
    fn whatever_flags_give_is_written_and_read_back(picks in prop::collection::vec((prop::sample::select(flags()), flag_text()), 0..12)) {
        let mut flags = Vec::new();
        for (flag, text) in picks {
            let Ok(value) = flag.parse(&text) else { continue };
            flags.push(value);
            if load(None, flags.clone()).is_err() {
                flags.pop();
            }
        }
        let first = load(None, flags).unwrap().settings;
        let file = tempfile::NamedTempFile::new().unwrap();
        first.write_config(file.path()).unwrap();
        let second = load(Some(file.path()), Vec::new()).unwrap();
        prop_assert_eq!(second.warnings, Vec::<Warning>::new());
        prop_assert_eq!(behaviour(second.settings), behaviour(first));
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_in_one_line(at in 0..EXAMPLE.len(), junk in "[-:&*!|>\\[{\"'#\n\t\x1b a0]{1,4}") {
        if let Err(error) = from_bytes([&EXAMPLE[..at], &junk, &EXAMPLE[at..]].concat()) {
            prop_assert!(!error.to_string().contains(char::is_control), "{error:?}");
        }
    }
}

fn flag_text() -> impl Strategy<Value = String> {
    let likely = "|0|7|-5|true|false|no|null|250ms|1h|::|fd00::1|10.0.0.1:9|10.0.0.0/8|primary|nftables|ipvs|json|A=1";
    prop_oneof![4 => prop::sample::select(Vec::from_iter(likely.split('|'))).prop_map(String::from), 1 => "[ -~]{0,8}"]
}
