//! Gives the values their meaning, and refuses those that have none.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::values::{Origin, Values};
use super::{Conntrack, Error, Intercept, Logging, Settings, Source};
use super::{DEFAULT_SHUTDOWN_TIMEOUT, DEFAULT_STATE_DIR, MAX_DEFAULT_WORKERS};
use crate::model::{Family, Marks, NodePortAddresses, PodDetection, unpad_numbers};

/// Returns the settings, and the kernel mode that they name.
pub fn settings(mut values: Values) -> Result<(Settings, Option<&'static str>), Error> {
    let v = &mut values;
    let kernel_mode = kernel_mode(v)?;
    let bind_address = bind_address(v)?;
    // kube-proxy's flags have fixed defaults; only the file's follow `bindAddress`.
    let family = if v.has_file() { Family::of(bind_address) } else { Family::V4 };
    let kubeconfig = Some(v.text("clientConnection.kubeconfig")).filter(|path| !path.is_empty()).map(Into::into);
    let settings = Settings {
        source: Source::Api { kubeconfig, master: None },
        node_name: node_name(v)?,
        node_ip: Some(bind_address).filter(|ip| !ip.is_unspecified()),
        healthz_address: server(v, "healthzBindAddress", "healthz-port", (family.unspecified(), 10256).into())?,
        metrics_address: server(v, "metricsBindAddress", "metrics-port", (family.loopback(), 10249).into())?,
        bind_hard_fail: v.is_true("bindAddressHardFail"),
        node_port_addresses: node_port_addresses(v, kernel_mode)?,
        localhost_node_ports: v.is_true("iptables.localhostNodePorts")
            || v.list("nodePortAddresses").iter().any(|entry| entry.trim() == "localhost"),
        cluster_cidrs: cluster_cidrs(v)?,
        pod_detection: pod_detection(v)?,
        sync_period: sync_period(v, kernel_mode)?,
        udp_idle_timeout: udp_idle_timeout(v)?,
        proxy_ports: proxy_ports(v)?,
        oom_score_adj: v.number("oomScoreAdj"),
        conntrack: conntrack(v)?,
        logging: logging(v)?,
        intercept: Intercept::Auto,
        workers: std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(MAX_DEFAULT_WORKERS)),
        splice: true,
        preserve_client_ip: false,
        marks: Marks::default(),
        state_dir: DEFAULT_STATE_DIR.into(),
        shutdown_timeout: DEFAULT_SHUTDOWN_TIMEOUT,
        ready_file: None,
        // Last, because the lines above settle values.
        effective: v.effective(),
    };
    Ok((settings, kernel_mode))
}

fn kernel_mode(values: &Values) -> Result<Option<&'static str>, Error> {
    match values.text("mode") {
        "userspace" => Ok(None),
        "" | "iptables" => Ok(Some("iptables")),
        "ipvs" => Ok(Some("ipvs")),
        "nftables" => Ok(Some("nftables")),
        _ => Err(values.invalid("mode", "expected userspace, iptables, ipvs or nftables")),
    }
}

fn node_name(values: &Values) -> Result<String, Error> {
    match values.text("hostnameOverride") {
        "" => Ok(rustix::system::uname().nodename().to_string_lossy().trim().to_lowercase()),
        name if name.trim().is_empty() || name.trim().contains(|c: char| c.is_control() || c.is_whitespace()) => {
            Err(values.invalid("hostnameOverride", "expected the name that `kubectl get nodes` shows"))
        }
        name => Ok(name.trim().to_lowercase()),
    }
}

fn bind_address(values: &Values) -> Result<IpAddr, Error> {
    match values.text("bindAddress") {
        "" => Ok(Family::V4.unspecified()),
        text => parse_ip(text).ok_or_else(|| values.invalid("bindAddress", "expected an IP address without a port")),
    }
}

/// kube-proxy takes leading zeros in an address, and reads `010` as ten.
fn unpadded(text: &str) -> String {
    unpad_numbers(text, &['.', ':', '/'])
}

fn parse_ip(text: &str) -> Option<IpAddr> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    unpadded(bare).parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

/// Port 0 turns a server off. That is the only way for a file to say so, as an empty field is the default.
fn server(values: &mut Values, key: &str, port_flag: &str, default: SocketAddr) -> Result<Option<SocketAddr>, Error> {
    let port = values.number(port_flag).unwrap_or(default.port());
    let mut address = match values.text(key) {
        _ if values.origin(key) == Origin::Default => SocketAddr::new(default.ip(), port),
        "" => SocketAddr::new(default.ip(), 0),
        text => parse_ip(text).map(|ip| SocketAddr::new(ip, port)).or_else(|| unpadded(text).parse().ok()).ok_or_else(
            || values.invalid(key, format!("expected an IP address, or one with a port such as {default}")),
        )?,
    };
    if port == 0 {
        address.set_port(0);
    }
    values.settle(key, address.to_string());
    Ok(Some(address).filter(|address| address.port() != 0))
}

fn cidrs<'a>(texts: impl IntoIterator<Item = &'a str>) -> Option<Vec<IpNet>> {
    texts.into_iter().map(|text| unpadded(text.trim()).parse().ok().map(|net: IpNet| net.trunc())).collect()
}

fn node_port_addresses(values: &mut Values, kernel_mode: Option<&str>) -> Result<NodePortAddresses, Error> {
    const KEY: &str = "nodePortAddresses";
    if kernel_mode == Some("nftables") && values.list(KEY).is_empty() {
        values.settle(KEY, ["primary"]);
    }
    let entries = values.list(KEY);
    let words = ["primary", "localhost", "all"];
    let mut cidrs = cidrs(entries.iter().copied().filter(|entry| !words.contains(&entry.trim()))).ok_or_else(|| {
        values.invalid(KEY, "expected CIDRs such as 192.168.0.0/16, and any of `primary`, `localhost` and `all`")
    })?;
    let has = |word| entries.iter().any(|entry| entry.trim() == word);
    if entries.is_empty() || has("all") {
        return Ok(NodePortAddresses::All);
    }
    if has("localhost") {
        cidrs.extend(Family::ALL.map(Family::loopback_net));
    }
    Ok(NodePortAddresses::Listed { primary: has("primary"), cidrs })
}

fn cluster_cidrs(values: &Values) -> Result<Vec<IpNet>, Error> {
    let text = values.text("clusterCIDR").trim();
    let one_a_family = |nets: &Vec<IpNet>| match nets[..] {
        [first, second] => !Family::of(first.addr()).holds(&second),
        _ => nets.len() < 2,
    };
    cidrs(text.split_terminator(',')).filter(one_a_family).ok_or_else(|| {
        values.invalid("clusterCIDR", "expected a CIDR such as 10.244.0.0/16, or one of each family joined by a comma")
    })
}

fn pod_detection(values: &Values) -> Result<PodDetection, Error> {
    let mode = values.text("detectLocalMode");
    let interface = |key, longest, marks: &str| {
        let name = values.text(key);
        let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c));
        if plain && (1..=longest).contains(&name.len()) {
            Ok(name.to_owned())
        } else {
            Err(values.invalid(key, format!("{mode} needs 1 to {longest} letters, digits or any of `{marks}` here")))
        }
    };
    match mode {
        "" | "ClusterCIDR" => Ok(PodDetection::ClusterCidr),
        "NodeCIDR" => Ok(PodDetection::NodeCidr),
        "BridgeInterface" => interface("detectLocal.bridgeInterface", 15, "_.-").map(PodDetection::BridgeInterface),
        // One less, to leave room for the wildcard. With that after it, iptables takes a `+` literally too.
        "InterfaceNamePrefix" => {
            interface("detectLocal.interfaceNamePrefix", 14, "_.-+").map(PodDetection::InterfaceNamePrefix)
        }
        _ => {
            Err(values
                .invalid("detectLocalMode", "expected ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix"))
        }
    }
}

fn sync_period(values: &mut Values, kernel_mode: Option<&str>) -> Result<std::time::Duration, Error> {
    let section = match kernel_mode {
        Some("nftables") if !values.has_file() => {
            // That mode has no flags of its own, and borrows these.
            values.settle("nftables.syncPeriod", values.text("iptables.syncPeriod").to_owned());
            "iptables"
        }
        mode => mode.unwrap_or("iptables"),
    };
    let (key, min_key) = (format!("{section}.syncPeriod"), format!("{section}.minSyncPeriod"));
    if values.duration(&min_key)? > values.duration(&key)? {
        return Err(values.invalid(&min_key, format!("expected at most the sync period, {}", values.text(&key))));
    }
    values.duration(&key)
}

/// kube-proxy wrote its default of `250ms` into every generated file, and lost slow DNS answers by it.
/// So in a file that spelling is nobody's choice, and any other spelling is.
fn udp_idle_timeout(values: &mut Values) -> Result<std::time::Duration, Error> {
    const KEY: &str = "udpIdleTimeout";
    if values.text(KEY) == "250ms" {
        values.settle(KEY, if values.origin(KEY) == Origin::File { "30s" } else { "0.25s" });
    }
    values.duration(KEY)
}

fn proxy_ports(values: &Values) -> Result<Option<RangeInclusive<u16>>, Error> {
    let port = |text: &str| text.trim().parse::<u16>().ok();
    let text = values.text("portRange").trim();
    let ends = match (text.split_once('-'), text.split_once('+')) {
        _ if text.is_empty() => Some((0, 0)),
        (None, None) => port(text).zip(port(text)),
        (Some((first, last)), None) => port(first).zip(port(last)),
        (None, Some((first, more))) => port(first).and_then(|first| Some((first, first.checked_add(port(more)?)?))),
        (Some(_), Some(_)) => None,
    };
    match ends {
        Some((0, 0)) => Ok(None),
        Some((first, last)) if first <= last => Ok(Some(first.max(1)..=last)),
        _ => Err(values.invalid("portRange", "expected rising ports up to 65535, as FIRST-LAST, FIRST+COUNT or PORT")),
    }
}

fn conntrack(values: &Values) -> Result<Conntrack, Error> {
    Ok(Conntrack {
        max_per_core: values.number("conntrack.maxPerCore").unwrap_or_default(),
        min: values.number("conntrack.min").unwrap_or_default(),
        tcp_established_timeout: values.duration("conntrack.tcpEstablishedTimeout")?,
        tcp_close_wait_timeout: values.duration("conntrack.tcpCloseWaitTimeout")?,
        udp_timeout: values.duration("conntrack.udpTimeout")?,
        udp_stream_timeout: values.duration("conntrack.udpStreamTimeout")?,
        tcp_be_liberal: values.is_true("conntrack.tcpBeLiberal"),
    })
}

fn logging(values: &Values) -> Result<Logging, Error> {
    let json = match values.text("logging.format") {
        "text" => false,
        "json" => true,
        _ => return Err(values.invalid("logging.format", "expected text or json")),
    };
    Ok(Logging { verbosity: values.number("logging.verbosity").unwrap_or_default(), json })
}
