use std::error::Error;
use std::time::Duration;

use clap::CommandFactory;

use super::{Cli, parse};
use crate::config::{self, Intercept, Loaded, Settings, Source};
use crate::model::{InterceptMode, NodePortAddresses};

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
    assert_eq!(settings("--udp-timeout=250ms").udp_idle_timeout, Duration::from_millis(250));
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
        network_policy: crate::model::PolicyMode::Audit,
        splice: false,
        state_dir: "s".into(),
        shutdown_timeout: Duration::ZERO,
        ready_file: Some("r".into()),
        ..Settings::defaults()
    };
    assert_eq!(given, wanted);
}

#[test]
fn flags_without_an_effect_are_accepted_and_hidden() {
    let line = "--kube-api-qps=5.5 --kube-api-burst 10 --kube-api-content-type=application/json --config-sync-period=15m \
        --masquerade-all --iptables-masquerade-bit=14 --iptables-min-sync-period=0 --ipvs-min-sync-period=1s \
        --ipvs-scheduler=rr --ipvs-exclude-cidrs=10.0.0.0/8 --ipvs-strict-arp --ipvs-tcp-timeout=0 \
        --ipvs-tcpfin-timeout=1s --ipvs-udp-timeout=1s --feature-gates=New=true --profiling=false \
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
