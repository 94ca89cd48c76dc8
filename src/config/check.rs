//! Turns a `KubeProxyConfiguration` into `Settings`, and rejects the values that have no meaning.
//!
//! Where the meaning of a value depends on how it was given, a function here writes the meaning back to the field. The
//! effective configuration then gives the same settings when it is read from a file.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;

use super::beside;
use super::field::{Field, InvalidField, Origin};
use super::kube_proxy::KubeProxyConfiguration;
use super::problem::Problem;
use super::settings::{
    Conntrack, DEFAULT_STATE_DIR, GivenUdpTimeouts, Intercept, KernelMode, Logging, Settings, Source,
};
use super::value::{Int, Period, PortNumber};
use crate::model::{Family, Marks, NodePortAddresses, PodDetection, PolicyMode, without_leading_zeros};

const DEFAULT_HEALTHZ_PORT: u16 = 10256;
const DEFAULT_METRICS_PORT: u16 = 10249;
const DEFAULT_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);
/// This is about as long as the kernel retransmits.
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_mins(15);
const MAX_DEFAULT_WORKERS: usize = 8;
/// The kernel's `IFNAMSIZ` is 16, and includes the final NUL.
const MAX_INTERFACE_NAME_LENGTH: usize = 15;

pub fn kernel_mode(config: &KubeProxyConfiguration) -> Result<Option<KernelMode>, InvalidField> {
    match config.mode.value.as_str() {
        "userspace" => Ok(None),
        "" | "iptables" => Ok(Some(KernelMode::Iptables)),
        "ipvs" => Ok(Some(KernelMode::Ipvs)),
        "nftables" => Ok(Some(KernelMode::Nftables)),
        _ => Err(config.mode.invalid(Problem::UnknownProxyMode)),
    }
}

pub fn settings(mut config: KubeProxyConfiguration, mode: Option<KernelMode>) -> Result<Settings, InvalidField> {
    let bind_address = bind_address(&config.bind_address)?;
    // kube-proxy's flags have fixed defaults. Only the defaults of a file follow the family of `bindAddress`.
    let family = if config.is_from_file { Family::of(bind_address) } else { Family::V4 };
    let is_beside = config.is_beside_kube_proxy;
    let (healthz_port, metrics_port) = if is_beside {
        (beside::HEALTHZ_PORT, beside::METRICS_PORT)
    } else {
        (DEFAULT_HEALTHZ_PORT, DEFAULT_METRICS_PORT)
    };
    let default_healthz = SocketAddr::new(family.unspecified(), healthz_port);
    let default_metrics = SocketAddr::new(family.loopback(), metrics_port);
    let healthz_address =
        server_address(&mut config.healthz_bind_address, config.healthz_port.value, default_healthz, is_beside)?;
    let metrics_address =
        server_address(&mut config.metrics_bind_address, config.metrics_port.value, default_metrics, is_beside)?;
    let kubeconfig = Some(&config.kubeconfig.value).filter(|path| !path.is_empty()).map(Into::into);
    Ok(Settings {
        beside_kube_proxy: is_beside,
        source: Source::Api { kubeconfig, master: None },
        node_name: node_name(&config.hostname_override)?,
        node_ip: Some(bind_address).filter(|ip| !ip.is_unspecified()),
        healthz_address,
        metrics_address,
        bind_hard_fail: config.bind_address_hard_fail.value,
        node_port_addresses: node_port_addresses(&mut config.node_port_addresses, mode)?,
        localhost_node_ports: config.localhost_node_ports.value
            || config.node_port_addresses.value.iter().any(|entry| entry.trim() == "localhost"),
        cluster_cidrs: cluster_cidrs(&config.cluster_cidr)?,
        pod_detection: pod_detection(&config)?,
        sync_period: sync_period(&mut config, mode)?,
        udp_timeouts: udp_timeouts(&mut config, mode)?,
        peer_timeout: DEFAULT_PEER_TIMEOUT,
        socket_memory_limit: default_socket_memory_limit(),
        proxy_ports: proxy_ports(&config.port_range)?,
        oom_score_adj: Some(config.oom_score_adj.value.0),
        conntrack: conntrack(&config)?,
        logging: logging(&config)?,
        intercept: Intercept::Auto,
        workers: std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(MAX_DEFAULT_WORKERS)),
        splice: true,
        preserve_client_ip: false,
        network_policy: if is_beside { PolicyMode::Enforce } else { PolicyMode::Off },
        network_policy_is_implied: is_beside,
        marks: Marks::default(),
        state_dir: DEFAULT_STATE_DIR.into(),
        shutdown_timeout: DEFAULT_SHUTDOWN_TIMEOUT,
        ready_file: None,
        connection_log: None,
        endpoint_metrics: false,
        source_file: None,
        // This comes last, because the calls above write values back to their fields.
        effective: config.to_document(),
    })
}

fn node_name(hostname_override: &Field<String>) -> Result<String, InvalidField> {
    if hostname_override.value.is_empty() {
        return Ok(rustix::system::uname().nodename().to_string_lossy().trim().to_lowercase());
    }
    let name = hostname_override.value.trim();
    if name.is_empty() || name.contains(|c: char| c.is_control() || c.is_whitespace()) {
        return Err(hostname_override.invalid(Problem::NotNodeName));
    }
    Ok(name.to_lowercase())
}

fn bind_address(field: &Field<String>) -> Result<IpAddr, InvalidField> {
    if field.value.is_empty() {
        return Ok(Family::V4.unspecified());
    }
    parse_ip(&field.value).ok_or_else(|| field.invalid(Problem::NotIp))
}

fn parse_ip(text: &str) -> Option<IpAddr> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    without_leading_zeros(bare).parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

fn parse_cidr(text: &str) -> Option<IpNet> {
    without_leading_zeros(text.trim()).parse().ok().map(|net: IpNet| net.trunc())
}

/// Returns `None` for port 0, which turns the server off. A file has no other means to say so, because an empty field
/// stands for the default there.
fn server_address(
    field: &mut Field<String>,
    port_flag: Option<PortNumber>,
    default: SocketAddr,
    is_beside_kube_proxy: bool,
) -> Result<Option<SocketAddr>, InvalidField> {
    let port = port_flag.map_or(default.port(), |Int(port)| port);
    let mut address = if field.origin == Origin::Default {
        SocketAddr::new(default.ip(), port)
    } else if field.value.is_empty() {
        SocketAddr::new(default.ip(), 0)
    } else if let Some(ip) = parse_ip(&field.value) {
        SocketAddr::new(ip, port)
    } else {
        let with_port = without_leading_zeros(&field.value).parse();
        with_port.map_err(|_| field.invalid(Problem::NotServerAddress { example: default }))?
    };
    let is_kube_proxys_port = is_beside_kube_proxy && field.origin == Origin::File && address.port() != 0;
    if port == 0 || is_kube_proxys_port {
        address.set_port(port);
    }
    field.value = address.to_string();
    Ok(Some(address).filter(|address| address.port() != 0))
}

fn node_port_addresses(
    field: &mut Field<Vec<String>>,
    mode: Option<KernelMode>,
) -> Result<NodePortAddresses, InvalidField> {
    if mode == Some(KernelMode::Nftables) && field.value.is_empty() {
        field.value = vec!["primary".to_owned()];
    }
    let mut all = field.value.is_empty();
    let mut primary = false;
    let mut localhost = false;
    let mut cidrs = Vec::new();
    for entry in &field.value {
        match entry.trim() {
            "all" => all = true,
            "primary" => primary = true,
            "localhost" => localhost = true,
            cidr => cidrs.push(parse_cidr(cidr).ok_or_else(|| field.invalid(Problem::NotNodePortAddresses))?),
        }
    }
    if all {
        return Ok(NodePortAddresses::All);
    }
    if localhost {
        cidrs.extend(Family::ALL.map(Family::loopback_net));
    }
    Ok(NodePortAddresses::Listed { primary, cidrs })
}

fn cluster_cidrs(field: &Field<String>) -> Result<Vec<IpNet>, InvalidField> {
    let invalid = || field.invalid(Problem::NotClusterCidrs);
    let cidrs: Option<Vec<IpNet>> = field.value.trim().split_terminator(',').map(parse_cidr).collect();
    let cidrs = cidrs.ok_or_else(invalid)?;
    match cidrs[..] {
        [] | [_] => Ok(cidrs),
        [first, second] if !Family::of(first.addr()).holds(&second) => Ok(cidrs),
        _ => Err(invalid()),
    }
}

fn pod_detection(config: &KubeProxyConfiguration) -> Result<PodDetection, InvalidField> {
    match config.detect_local_mode.value.as_str() {
        "" | "ClusterCIDR" => Ok(PodDetection::ClusterCidr),
        "NodeCIDR" => Ok(PodDetection::NodeCidr),
        "BridgeInterface" => {
            let name = interface_name(&config.bridge_interface, "BridgeInterface", MAX_INTERFACE_NAME_LENGTH, "_.-")?;
            Ok(PodDetection::BridgeInterface(name))
        }
        "InterfaceNamePrefix" => {
            // A prefix must leave room for the wildcard. With the wildcard after it, iptables takes a `+` literally.
            let max_length = MAX_INTERFACE_NAME_LENGTH - 1;
            let prefix = interface_name(&config.interface_name_prefix, "InterfaceNamePrefix", max_length, "_.-+")?;
            Ok(PodDetection::InterfaceNamePrefix(prefix))
        }
        _ => Err(config.detect_local_mode.invalid(Problem::UnknownDetectLocalMode)),
    }
}

fn interface_name(
    field: &Field<String>,
    detect_local_mode: &'static str,
    max_length: usize,
    punctuation: &'static str,
) -> Result<String, InvalidField> {
    let name = &field.value;
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || punctuation.contains(c);
    if name.is_empty() || name.len() > max_length || !name.chars().all(is_allowed) {
        return Err(field.invalid(Problem::NotInterfaceName { detect_local_mode, max_length, punctuation }));
    }
    Ok(name.clone())
}

fn sync_period(config: &mut KubeProxyConfiguration, mode: Option<KernelMode>) -> Result<Duration, InvalidField> {
    let (period, min_period) = match mode {
        None | Some(KernelMode::Iptables) => (&config.iptables_sync_period, &config.iptables_min_sync_period),
        Some(KernelMode::Ipvs) => (&config.ipvs_sync_period, &config.ipvs_min_sync_period),
        Some(KernelMode::Nftables) if config.is_from_file => {
            (&config.nftables_sync_period, &config.nftables_min_sync_period)
        }
        Some(KernelMode::Nftables) => {
            // The mode nftables has no flags of its own, and uses those of the mode iptables.
            config.nftables_sync_period.value = config.iptables_sync_period.value.clone();
            (&config.iptables_sync_period, &config.iptables_min_sync_period)
        }
    };
    if let Some(min) = &min_period.value {
        let min = min.to_duration().map_err(|problem| min_period.invalid(problem))?;
        if min > period.duration()? {
            let sync_period = period.value.as_ref().text().to_owned();
            return Err(min_period.invalid(Problem::AboveSyncPeriod { sync_period }));
        }
    }
    period.duration()
}

/// By default the kernel begins to squeeze all TCP sockets when they hold a sixteenth of the memory.
fn default_socket_memory_limit() -> usize {
    let system = rustix::system::sysinfo();
    system.totalram as usize / 16 * system.mem_unit as usize
}

/// `udpIdleTimeout` comes first. Then comes the timeout of whatever kube-proxy would use in its mode, and then the
/// other.
fn udp_timeouts(
    config: &mut KubeProxyConfiguration,
    mode: Option<KernelMode>,
) -> Result<GivenUdpTimeouts, InvalidField> {
    let explicit = udp_idle_timeout(&mut config.udp_idle_timeout)?;
    let ipvs = ipvs_udp_timeout(config);
    let choose = |conntrack| {
        let order =
            if mode == Some(KernelMode::Ipvs) { [explicit, ipvs, conntrack] } else { [explicit, conntrack, ipvs] };
        order.into_iter().find(|timeout| !timeout.is_zero())
    };
    Ok(GivenUdpTimeouts {
        exchange: choose(config.conntrack_udp_timeout.duration()?),
        session: choose(config.conntrack_udp_stream_timeout.duration()?),
    })
}

/// It is 0 if it is unset or negative, which kube-proxy accepts in the modes that don't use it.
fn ipvs_udp_timeout(config: &KubeProxyConfiguration) -> Duration {
    config.ipvs_udp_timeout.value.as_ref().and_then(|timeout| timeout.to_duration().ok()).unwrap_or_default()
}

/// kube-proxy wrote its default of `250ms` into every generated file, and that timeout loses slow DNS answers. So in a
/// file this one spelling counts as unset. From a flag it is meant, and is written back in another spelling.
fn udp_idle_timeout(field: &mut Field<Period>) -> Result<Duration, InvalidField> {
    if field.value.as_ref().text() == "250ms" {
        field.value = if field.origin == Origin::File { "0s".into() } else { "0.25s".into() };
    }
    field.duration()
}

fn proxy_ports(field: &Field<String>) -> Result<Option<RangeInclusive<u16>>, InvalidField> {
    let text = field.value.trim();
    if text.is_empty() {
        return Ok(None);
    }
    match parse_port_range(text) {
        Some((0, 0)) => Ok(None),
        Some((first, last)) if first <= last => Ok(Some(first.max(1)..=last)),
        _ => Err(field.invalid(Problem::NotPortRange)),
    }
}

/// Returns the first and the last port of `FIRST-LAST`, `FIRST+COUNT` or `PORT`.
fn parse_port_range(text: &str) -> Option<(u16, u16)> {
    let number = |text: &str| text.trim().parse::<u16>().ok();
    match (text.split_once('-'), text.split_once('+')) {
        (None, None) => Some((number(text)?, number(text)?)),
        (Some((first, last)), None) => Some((number(first)?, number(last)?)),
        (None, Some((first, count))) => Some((number(first)?, number(first)?.checked_add(number(count)?)?)),
        (Some(_), Some(_)) => None,
    }
}

fn conntrack(config: &KubeProxyConfiguration) -> Result<Conntrack, InvalidField> {
    Ok(Conntrack {
        max_per_core: config.conntrack_max_per_core.value.0,
        min: config.conntrack_min.value.0,
        tcp_established_timeout: config.conntrack_tcp_established_timeout.duration()?,
        tcp_close_wait_timeout: config.conntrack_tcp_close_wait_timeout.duration()?,
        udp_timeout: config.conntrack_udp_timeout.duration()?,
        udp_stream_timeout: config.conntrack_udp_stream_timeout.duration()?,
        least_udp_stream_timeout: ipvs_udp_timeout(config),
        tcp_be_liberal: config.conntrack_tcp_be_liberal.value,
    })
}

fn logging(config: &KubeProxyConfiguration) -> Result<Logging, InvalidField> {
    let json = match config.log_format.value.as_str() {
        "text" => false,
        "json" => true,
        _ => return Err(config.log_format.invalid(Problem::UnknownLogFormat)),
    };
    Ok(Logging { verbosity: config.log_verbosity.value.0, json })
}
