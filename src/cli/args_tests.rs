use std::error::Error;
use std::time::Duration;

use clap::CommandFactory;

use super::{Cli, parse};
use crate::config::{self, Intercept, Loaded, Settings, Source};
use crate::model::{InterceptMode, NodePortAddresses, PolicyMode};

/// Loads the settings of a command line, in which `''` stands for an empty word.
fn load(line: &str) -> Result<Loaded, Box<dyn Error>> {
    let words = ["kube-proxy"].into_iter().chain(line.split_whitespace()).map(|word| word.replace("''", "").into());
    Ok(parse(words)?.proxy.load()?)
}

fn settings(line: &str) -> Settings {
    load(line).unwrap().settings
}

#[test]
fn the_definition_is_sound_and_no_flags_give_the_defaults() {
    Cli::command().debug_assert();
    assert_eq!(settings(""), Settings::defaults());
}

#[test]
fn takes_pflags_syntax() {
    for line in ["-v=2", "-v 2", "-v2", "--v=2", "--v 2", "-v=9 --v=2", "'' -v 2 ''", "-v=2 -- ''"] {
        assert_eq!(settings(line).logging.verbosity, 2, "{line}");
    }
    for line in ["--oom-score-adj -16", "--oom_score_adj=-16", "--oom-score-adj=-0x10", "--oom-score-adj=-020"] {
        assert_eq!(settings(line).oom_score_adj, Some(-16), "{line}");
    }
    for (value, on) in [("", true), ("=1", true), ("=T", true), ("=TRUE", true), ("=f", false), ("=False", false)] {
        let settings = settings(&format!("--bind-address-hard-fail{value} --splice{value}"));
        assert_eq!((settings.bind_hard_fail, settings.splice), (on, on), "{value}");
    }
    let source = Source::Api { kubeconfig: Some("--a_b".into()), master: None };
    assert_eq!(settings("--kubeconfig --a_b --master '' --config=").source, source);
}

#[test]
fn lists_accumulate() {
    let settings = settings(
        "--nodeport-addresses=10.0.0.0/8,fd00::/8 --feature-gates=A=true,B=true \
         --nodeport-addresses 11.0.0.0/8 --feature-gates=B=false",
    );
    let nets = ["10.0.0.0/8", "fd00::/8", "11.0.0.0/8"].map(|net| net.parse().unwrap());
    assert_eq!(settings.node_port_addresses, NodePortAddresses::Listed { primary: false, cidrs: nets.into() });
    assert_eq!(settings.effective["featureGates"], serde_json::json!({ "A": true, "B": false }));
}

#[test]
fn server_addresses_take_their_port_from_either_flag() {
    for (line, address) in [
        ("--healthz-bind-address=10.0.0.1", "10.0.0.1:10256"),
        ("--healthz-bind-address=::1 --healthz-port=9", "[::1]:9"),
        ("--healthz-bind-address=10.0.0.1:8 --healthz-port=9", "10.0.0.1:8"),
        ("--healthz-port=9 --bind-address=::", "0.0.0.0:9"),
        ("--healthz-bind-address=10.0.0.1:8 --healthz-port=0", "off"),
        ("--healthz-bind-address ''", "off"),
    ] {
        assert_eq!(settings(line).healthz_address, address.parse().ok(), "{line}");
    }
}

#[test]
fn flags_mean_what_they_say() {
    assert_eq!(settings("--udp-timeout=250ms").udp_timeouts.session, Some(Duration::from_millis(250)));
    for (mode, seconds) in [("userspace", 5), ("nftables", 5), ("ipvs", 6)] {
        let line = format!("--proxy-mode={mode} --iptables-sync-period=5s --ipvs-sync-period=6s");
        assert_eq!(settings(&line).sync_period.as_secs(), seconds, "{mode}");
    }
}

#[test]
fn the_file_replaces_flags_that_have_a_field() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = "{apiVersion: kubeproxy.config.k8s.io/v1alpha1, kind: KubeProxyConfiguration, hostnameOverride: filed, \
                logging: {verbosity: 5, format: json}}";
    std::fs::write(&file, text).unwrap();
    let config = format!("--config={}", file.path().display());
    let loaded =
        load(&format!("{config} --kubeconfig=k --oom-score-adj=1 --metrics-port=0 --master=m -v=0 --workers=3"))
            .unwrap();
    let warnings: Vec<_> = loaded.warnings.iter().map(ToString::to_string).collect();
    assert_eq!(warnings, ["--config replaces these flags; set them in the file: --kubeconfig, --oom-score-adj"]);
    let given = loaded.settings;
    assert_eq!(given.source, Source::Api { kubeconfig: None, master: Some("m".into()) });
    assert_eq!((given.oom_score_adj, given.metrics_address), (Some(-999), Settings::defaults().metrics_address));
    assert_eq!((given.logging.verbosity, given.logging.json, given.workers), (0, true, 3));
    assert_eq!(settings(&format!("{config} --hostname-override=Flagged")).node_name, "flagged");
    assert_eq!(settings(&format!("{config} --hostname-override=")).node_name, "filed");
}

#[test]
fn takes_our_own_flags() {
    let given = settings(
        "--manifests=m --workers=64 --intercept=direct --preserve-client-ip --splice=false --state-dir=s \
         --shutdown-timeout=0 --ready-file=r --network-policy=audit",
    );
    let wanted = Settings {
        source: Source::Manifests("m".into()),
        workers: 64,
        intercept: Intercept::Only(InterceptMode::Direct),
        preserve_client_ip: true,
        network_policy: PolicyMode::Audit,
        splice: false,
        state_dir: "s".into(),
        shutdown_timeout: Duration::ZERO,
        ready_file: Some("r".into()),
        ..Settings::defaults()
    };
    assert_eq!(given, wanted);
}

/// Loads `--beside-kube-proxy` with these flags, and with a file that has these fields unless there are none.
fn load_beside(fields: &str, flags: &str) -> Loaded {
    if fields.is_empty() {
        return load(&format!("--beside-kube-proxy {flags}")).unwrap();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = format!("{{apiVersion: kubeproxy.config.k8s.io/v1alpha1, kind: KubeProxyConfiguration, {fields}}}");
    std::fs::write(&file, text).unwrap();
    load(&format!("--beside-kube-proxy --config={} {flags}", file.path().display())).unwrap()
}

#[test]
fn beside_kube_proxy_only_a_flag_chooses_a_servers_port() {
    let spelt_out = "healthzBindAddress: '10.0.0.1:10256', metricsBindAddress: '[::]:9'";
    for (fields, flags, healthz, metrics) in [
        ("", "", "0.0.0.0:10276", "127.0.0.1:10279"),
        ("", "--healthz-bind-address=::1 --metrics-bind-address=0.0.0.0:10249", "[::1]:10276", "0.0.0.0:10249"),
        ("healthzBindAddress: '', metricsBindAddress: ''", "", "0.0.0.0:10276", "127.0.0.1:10279"),
        ("bindAddress: '::'", "", "[::]:10276", "[::1]:10279"),
        ("healthzBindAddress: 10.0.0.1, metricsBindAddress: '0.0.0.0:0'", "", "10.0.0.1:10276", "0.0.0.0:0"),
        (spelt_out, "", "10.0.0.1:10276", "[::]:10279"),
        (spelt_out, "--healthz-bind-address=10.0.0.2:7 --metrics-bind-address=::1", "10.0.0.2:7", "[::1]:10279"),
        (spelt_out, "--healthz-port=7 --metrics-bind-address=", "10.0.0.1:7", "127.0.0.1:0"),
    ] {
        let Loaded { settings, warnings, .. } = load_beside(fields, flags);
        let served = [healthz, metrics].map(|address| address.parse().ok().filter(|_| !address.ends_with(":0")));
        assert_eq!([settings.healthz_address, settings.metrics_address], served, "{fields} {flags}");
        let shown = ["healthzBindAddress", "metricsBindAddress"].map(|field| &settings.effective[field]);
        assert_eq!(shown, [healthz, metrics], "{fields} {flags}");
        assert_eq!(warnings, [], "{fields} {flags}");
    }
}

#[test]
fn beside_kube_proxy_implies_enforce_unless_told_otherwise() {
    for (line, mode, is_implied) in [
        ("--beside-kube-proxy", PolicyMode::Enforce, true),
        ("--beside-kube-proxy --network-policy=enforce", PolicyMode::Enforce, false),
        ("--network-policy=off --beside-kube-proxy", PolicyMode::Off, false),
    ] {
        let settings = settings(line);
        assert_eq!((settings.network_policy, settings.network_policy_is_implied), (mode, is_implied), "{line}");
    }
    assert_eq!(settings("--beside-kube-proxy=false"), Settings::defaults());
}

#[test]
fn beside_kube_proxy_node_ports_are_no_wider_than_its_own() {
    let primary = NodePortAddresses::Listed { primary: true, cidrs: Vec::new() };
    for (fields, flags, addresses, localhost) in [
        ("", "", &primary, true),
        ("mode: '', nodePortAddresses: null", "", &primary, true),
        ("mode: nftables", "", &primary, false),
        ("mode: iptables", "", &NodePortAddresses::All, true),
        ("mode: ipvs, iptables: {localhostNodePorts: true}", "", &NodePortAddresses::All, false),
        ("", "--proxy-mode=ipvs --iptables-localhost-nodeports", &NodePortAddresses::All, true),
        ("", "--nodeport-addresses=all", &NodePortAddresses::All, true),
        ("nodePortAddresses: [all]", "", &NodePortAddresses::All, true),
    ] {
        let settings = load_beside(fields, flags).settings;
        assert_eq!(
            (&settings.node_port_addresses, settings.localhost_node_ports),
            (addresses, localhost),
            "{fields} {flags}"
        );
    }
    assert_eq!(load_beside("", "").settings.effective["nodePortAddresses"], serde_json::json!(["primary"]));
}

#[test]
fn beside_kube_proxy_conntrack_settings_are_named_once_and_not_in_effect() {
    for (fields, flags, named) in [
        ("", "", None),
        ("conntrack: {maxPerCore: 0, min: null, udpTimeout: 0s, tcpBeLiberal: false}", "", None),
        ("conntrack: {maxPerCore: 5, udpTimeout: 1s}", "", Some("conntrack.maxPerCore, conntrack.udpTimeout")),
        ("", "--conntrack-min=0 --conntrack-tcp-be-liberal", Some("--conntrack-tcp-be-liberal")),
    ] {
        let Loaded { settings, warnings, .. } = load_beside(fields, flags);
        let warnings: Vec<_> = warnings.iter().map(ToString::to_string).collect();
        let names: Vec<_> = warnings.iter().filter_map(|warning| warning.rsplit(": ").next()).collect();
        assert_eq!(names, named.as_slice(), "{fields} {flags}");
        assert_eq!(settings.conntrack, config::Conntrack::default());
        assert_eq!(settings.effective["conntrack"]["maxPerCore"], 0);
    }
}

#[test]
fn flags_without_an_effect_are_accepted_and_hidden() {
    let line = "--kube-api-qps=5.5 --kube-api-burst 10 --kube-api-content-type=application/json --config-sync-period=15m \
        --masquerade-all --iptables-masquerade-bit=14 --iptables-min-sync-period=0 --ipvs-min-sync-period=1s \
        --ipvs-scheduler=rr --ipvs-exclude-cidrs=10.0.0.0/8 --ipvs-strict-arp --ipvs-tcp-timeout=0 \
        --ipvs-tcpfin-timeout=1s --feature-gates=New=true --profiling=false \
        --show-hidden-metrics-for-version=1.33 --boot-id-file=/a --machine-id-file=/b --vmodule=proxier=4 \
        --log-flush-frequency=5s --log-json-split-stream --log-text-split-stream --log-json-info-buffer-size=1Ki \
        --log-text-info-buffer-size=0 --logtostderr=true --alsologtostderr --add_dir_header --one-output \
        --skip_headers --skip-log-headers --log_dir=/l --log-file=/f --log-file-max-size=1800 \
        --log-backtrace-at=:0 --stderrthreshold=INFO";
    let defaults = Settings::defaults();
    assert_eq!(Settings { effective: defaults.effective.clone(), ..settings(line) }, defaults);
    let help = Cli::command().render_long_help().to_string();
    for flag in line.split_whitespace().filter(|word| word.starts_with("--")) {
        assert!(!help.contains(flag.split('=').next().unwrap()), "{flag}");
    }
    // The two deprecated port flags have an effect, and are hidden too.
    let hidden = format!("{line} --healthz-port --metrics-port").replace('_', "-");
    let hidden: Vec<_> = hidden.split([' ', '=']).collect();
    for flag in config::flags().iter().map(|flag| format!("--{}", flag.name)) {
        assert!(hidden.contains(&flag.as_str()) || help.contains(&flag), "{flag}");
    }
}

#[test]
fn errors_name_the_flag() {
    for flag in [
        "--no-such-flag",
        "--proxy-mode=fast",
        "--udp-timeout=0",
        "--iptables-sync-period=5",
        "--iptables-min-sync-period=1m",
        "--cluster-cidr=10.0.0.0",
        "--metrics-port=65536",
        "--oom-score-adj=--1",
        "--feature-gates=A",
        "--masquerade-all=yes",
        "--cleanup false",
        "--kubeconfig",
        "--workers=0",
        "--workers=65",
        "--intercept=bpf",
        "--manifests=",
        "--version=all",
        "stray",
    ] {
        let error = load(flag).unwrap_err().to_string();
        assert!(error.contains(flag.split(['=', ' ']).next().unwrap()), "{flag}: {error}");
    }
    assert!(load("--detect-local-mode=BridgeInterface").unwrap_err().to_string().starts_with("--pod-bridge-interface"));
}
