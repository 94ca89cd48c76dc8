//! What can be measured, and the options that choose among it.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::traffic::{Load, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    Bulk,
    LargeMessages,
    SmallRequests,
    NewConnections,
    UdpFlows,
    UdpBulk,
    Dns,
    Idle,
    BesideBulk,
    Scale,
    Upgrade,
    Restart,
    NetworkPolicy,
    BesideKubeProxy,
}

impl Workload {
    pub fn title(self) -> &'static str {
        match self {
            Self::Bulk => "Bulk",
            Self::LargeMessages => "64 KiB messages",
            Self::SmallRequests => "Small requests",
            Self::NewConnections => "New connections",
            Self::UdpFlows => "UDP flows",
            Self::UdpBulk => "UDP bulk",
            Self::Dns => "DNS",
            Self::Idle => "Idle connections",
            Self::BesideBulk => "Small beside bulk",
            Self::Scale => "Scale",
            Self::Upgrade => "Upgrade",
            Self::Restart => "Restart",
            Self::NetworkPolicy => "NetworkPolicy",
            Self::BesideKubeProxy => "Beside kube-proxy",
        }
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Bulk => "8 downloads, CPU per MiB",
            Self::LargeMessages => "echoed on 64 connections",
            Self::SmallRequests => "100 bytes on 64 connections",
            Self::NewConnections => "one request each, 32 at a time",
            Self::UdpFlows => "100 bytes on 64 flows",
            Self::UdpBulk => "40 datagrams per request, 8 flows",
            Self::Dns => "a new port for each query",
            Self::Idle => "5,000 held, then a request on each",
            Self::BesideBulk => "requests beside one download",
            Self::Scale => "Services of five endpoints each, from manifests",
            Self::Upgrade => "a second process takes over 5,000 connections in use",
            Self::Restart => "the keeper holds 5,000 connections in use for the next process",
            Self::NetworkPolicy => "what enforce costs beyond off, with a real API server",
            Self::BesideKubeProxy => "the machine's CPU per operation, for traffic that stays in the kernel",
        }
    }

    pub fn load(self) -> Load {
        match self {
            Self::Bulk => Load::new(Shape::Bulk, 8, 1),
            Self::LargeMessages => Load::new(Shape::Requests, 64, 65_536),
            Self::SmallRequests | Self::BesideKubeProxy => Load::new(Shape::Requests, 64, 100),
            Self::NewConnections => Load::new(Shape::Connections, 32, 100),
            Self::UdpFlows => Load::new(Shape::Udp, 64, 100),
            Self::UdpBulk => Load::new(Shape::UdpBulk, 8, 1),
            Self::Dns => Load::new(Shape::Dns, 64, 100),
            Self::Idle => Load::new(Shape::Requests, 5000, 65_536),
            Self::BesideBulk | Self::Scale => Load::new(Shape::Requests, 4, 100).paced(Duration::from_millis(1)),
            // Staggered, so a request leaves in every millisecond and the slowest one spans the whole pause.
            Self::Upgrade | Self::Restart => Load::new(Shape::Requests, 5000, 100).paced(Duration::from_millis(500)),
            Self::NetworkPolicy => Load::new(Shape::Requests, 3000, 100),
        }
    }

    fn is_for_kube_splice_only(self) -> bool {
        matches!(self, Self::Scale | Self::Upgrade | Self::Restart) || self.needs_api_server()
    }

    fn needs_api_server(self) -> bool {
        matches!(self, Self::NetworkPolicy | Self::BesideKubeProxy)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    KubeSplice,
    #[value(skip)]
    SpliceOff,
    #[value(skip)]
    ConnectionLog,
    Haproxy,
    Nginx,
    Dnat,
}

impl Subject {
    pub fn title(self) -> &'static str {
        match self {
            Self::KubeSplice => "kube-splice",
            Self::SpliceOff => "splice off",
            Self::ConnectionLog => "with the log",
            Self::Haproxy => "HAProxy",
            Self::Nginx => "nginx",
            Self::Dnat => "kernel DNAT",
        }
    }

    pub fn is_peer_proxy(self) -> bool {
        matches!(self, Self::Haproxy | Self::Nginx)
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct Plan {
    /// Workloads to run, separated by commas [default: all but network-policy and beside-kube-proxy]
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    workloads: Vec<Workload>,
    /// What carries them, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    subjects: Vec<Subject>,
    /// Also measure kube-splice with --splice=false
    #[arg(long)]
    splice_off: bool,
    /// Also measure kube-splice with --connection-log
    #[arg(long)]
    connection_log: bool,
    /// Length of one measurement
    #[arg(long, default_value = "1", value_name = "SECONDS", value_parser = positive_seconds)]
    pub duration: Duration,
    /// Measurements of each figure; the report shows their median
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    pub rounds: u16,
    /// Numbers of Services in the scale test
    #[arg(long, default_value = "1000,2000,10000", value_delimiter = ',', value_name = "LIST")]
    pub services: Vec<std::num::NonZeroU16>,
    /// Numbers of Pods in the network-policy test, which has a tenth as many policies
    #[arg(long, default_value = "1000,10000", value_delimiter = ',', value_name = "LIST")]
    #[arg(value_parser = clap::value_parser!(u16).range(100..))]
    pub pods: Vec<u16>,
    /// The kube-splice to measure [default: the one built beside this program]
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// Folder for results.md, results.json and results.svg
    #[arg(long, default_value = "target/loadtest", value_name = "DIR")]
    pub output: PathBuf,
}

impl Plan {
    /// The chosen workloads that a chosen subject can carry.
    pub fn workloads(&self) -> Vec<Workload> {
        let chosen = |workload: &Workload| match &self.workloads[..] {
            [] => !workload.needs_api_server(),
            named => named.contains(workload),
        };
        let carried = |workload: &Workload| !self.subjects(*workload).is_empty();
        Workload::value_variants().iter().copied().filter(chosen).filter(carried).collect()
    }

    pub fn subjects(&self, workload: Workload) -> Vec<Subject> {
        let mut subjects = if self.subjects.is_empty() { Subject::value_variants() } else { &self.subjects }.to_vec();
        subjects.extend(self.splice_off.then_some(Subject::SpliceOff));
        subjects.extend(self.connection_log.then_some(Subject::ConnectionLog));
        subjects.sort();
        subjects.dedup();
        subjects.retain(|subject| match subject {
            Subject::KubeSplice => true,
            _ if workload.is_for_kube_splice_only() => false,
            Subject::Haproxy | Subject::SpliceOff => !workload.load().shape.is_udp(),
            Subject::ConnectionLog | Subject::Nginx | Subject::Dnat => true,
        });
        subjects
    }

    pub fn binary(&self) -> std::io::Result<PathBuf> {
        match &self.binary {
            Some(path) => std::path::absolute(path),
            None => Ok(std::env::current_exe()?.with_file_name("kube-splice")),
        }
    }
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let value = text.parse().ok().filter(|value| (0.0..=86_400.0).contains(value));
    value.map(Duration::from_secs_f64).ok_or_else(|| "give a number of seconds up to 86400, such as 0.5".into())
}

pub fn positive_seconds(text: &str) -> Result<Duration, String> {
    Some(seconds(text)?).filter(|duration| !duration.is_zero()).ok_or_else(|| "give more than 0 seconds".into())
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::Subject::*;
    use super::*;

    fn plan(options: &str) -> Plan {
        let command = Plan::augment_args(Command::new("bench").no_binary_name(true));
        Plan::from_arg_matches(&command.get_matches_from(options.split_whitespace())).unwrap()
    }

    #[test]
    fn a_subject_gets_only_the_workloads_that_it_can_carry() {
        let all = plan("--splice-off");
        assert_eq!(all.subjects(Workload::Bulk), [KubeSplice, SpliceOff, Haproxy, Nginx, Dnat]);
        assert_eq!(all.subjects(Workload::Dns), [KubeSplice, Nginx, Dnat]);
        assert_eq!(all.subjects(Workload::UdpBulk), [KubeSplice, Nginx, Dnat]);
        assert_eq!(all.subjects(Workload::Upgrade), [KubeSplice]);
        assert_eq!(all.subjects(Workload::Restart), [KubeSplice]);
        assert_eq!(
            plan("--subjects kube-splice --connection-log").subjects(Workload::Dns),
            [KubeSplice, ConnectionLog]
        );
        assert_eq!(plan("--subjects haproxy --workloads scale,dns,idle").workloads(), [Workload::Idle]);
    }

    #[test]
    fn a_workload_that_needs_an_api_server_runs_only_when_named() {
        assert!(!plan("").workloads().contains(&Workload::BesideKubeProxy));
        let named = plan("--workloads beside-kube-proxy");
        assert_eq!(named.workloads(), [Workload::BesideKubeProxy]);
        assert_eq!(named.subjects(Workload::BesideKubeProxy), [KubeSplice]);
    }

    #[test]
    fn subjects_come_once_and_in_a_fixed_order() {
        assert_eq!(plan("--subjects dnat,nginx,dnat").subjects(Workload::Bulk), [Nginx, Dnat]);
    }

    #[test]
    fn durations_are_checked() {
        assert_eq!(positive_seconds("0.25"), Ok(Duration::from_millis(250)));
        assert!(["0", "-1", "NaN", "1e99", "2s"].iter().all(|text| positive_seconds(text).is_err()));
    }
}
