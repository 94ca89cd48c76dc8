//! Puts a subject between the client and the backend. Each peer is tuned for the workload at hand, while
//! kube-splice always runs with its defaults.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

use anyhow::{Context, Result};

use super::manifests::Service;
use super::process::Process;
use super::{BACKEND, NODE_NAME, SERVICE, Testbed};
use crate::plan::{Subject, Workload};

const PEER_PORT: u16 = 9000;

impl Testbed {
    /// Returns once `SERVICE` answers. Kernel DNAT has no process.
    pub fn serve(&self, subject: Subject, workload: Workload, binary: &Path) -> Result<Option<Process>> {
        let shape = workload.load().shape;
        let process = match subject {
            Subject::KubeSplice | Subject::SpliceOff | Subject::ConnectionLog => {
                self.publish_service(shape.is_udp())?;
                let flag = match subject {
                    Subject::ConnectionLog => {
                        format!("--connection-log={}", self.folder.join("connections.json").display())
                    }
                    _ => format!("--splice={}", subject == Subject::KubeSplice),
                };
                Some(self.kube_splice(binary, &["--workers=1", &flag], &[self.cores.proxy])?)
            }
            Subject::Haproxy => Some(self.peer("haproxy", &["-db", "-f"], &haproxy_config(workload))?),
            Subject::Nginx => Some(self.peer("nginx", &["-e", "stderr", "-c"], &nginx_config(workload))?),
            Subject::Dnat => {
                self.translate(&format!("dnat to {BACKEND}"))?;
                None
            }
        };
        // A query leaves entries behind, and with the usual 30 s the table would be full within seconds.
        self.node.sysctl("netfilter/nf_conntrack_udp_timeout", "1")?;
        process.as_ref().unwrap_or(&self.server).wait_until("answer", || self.answers(SERVICE, shape))?;
        Ok(process)
    }

    pub fn publish_service(&self, udp: bool) -> Result<()> {
        let service = Service { number: 0, udp, endpoints: vec![*BACKEND.ip()], target_port: BACKEND.port() };
        self.write_manifest("service", &service.yaml())
    }

    /// Starts it on this testbed's manifests.
    pub fn kube_splice(&self, binary: &Path, flags: &[&str], cores: &[usize]) -> Result<Process> {
        let mut command = Command::new(binary);
        command.arg("--manifests").arg(self.folder.join("manifests")).args(flags);
        self.start_kube_splice(command, cores)
    }

    /// Returns once it says that it is ready. If another one runs on this node, the new one has then taken over.
    pub fn start_kube_splice(&self, mut command: Command, cores: &[usize]) -> Result<Process> {
        // The size of the conntrack table is a setting of the whole machine.
        command.args(["--conntrack-max-per-core=0", "--hostname-override", NODE_NAME]);
        self.start_until_ready(command, cores)
    }

    /// Starts `kube-splice keep` for this node's proxies.
    pub fn keeper(&self, binary: &Path) -> Result<Process> {
        let mut command = Command::new(binary);
        command.arg("keep");
        self.start_until_ready(command, &self.cores.all())
    }

    fn start_until_ready(&self, mut command: Command, cores: &[usize]) -> Result<Process> {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let ready = self.folder.join(format!("kube-splice-{}", STARTED.fetch_add(1, Ordering::Relaxed)));
        command.arg("--state-dir").arg(self.folder.join("state")).arg("--ready-file").arg(&ready);
        let process = self.node.run(cores, || Process::spawn(command, ready.with_extension("log")))?;
        process.wait_until("become ready", || Ok(ready.exists()))?;
        Ok(process)
    }

    /// Returns at once, before it has written a rule.
    pub fn start_kube_proxy(&self, mut command: Command) -> Result<Process> {
        command.args(["--conntrack-max-per-core=0", "--oom-score-adj=0", "--hostname-override", NODE_NAME]);
        self.node.run(&[self.cores.proxy], || Process::spawn(command, self.folder.join("kube-proxy.log")))
    }

    fn peer(&self, program: &str, flags: &[&str], config: &str) -> Result<Process> {
        // A peer needs the redirection too, if it is to serve a cluster IP.
        self.translate(&format!("redirect to :{PEER_PORT}"))?;
        let file = self.folder.join(program).with_extension("conf");
        fs::write(&file, config)?;
        let mut command = Command::new(program);
        command.args(flags).arg(&file);
        self.node.run(&[self.cores.proxy], || Process::spawn(command, file.with_extension("log")))
    }

    fn translate(&self, verdict: &str) -> Result<()> {
        let (ip, port) = (SERVICE.ip(), SERVICE.port());
        self.node.nft(&format!(
            "add table ip loadtest
             add chain ip loadtest prerouting {{ type nat hook prerouting priority -100; }}
             add rule ip loadtest prerouting ip daddr {ip} tcp dport {port} {verdict}
             add rule ip loadtest prerouting ip daddr {ip} udp dport {port} {verdict}"
        ))
    }
}

impl Subject {
    pub fn version(self, binary: &Path) -> Result<Option<String>> {
        let (program, flag) = match self {
            Self::KubeSplice | Self::SpliceOff | Self::ConnectionLog => (binary, "--version"),
            Self::Haproxy => (Path::new("haproxy"), "-v"),
            Self::Nginx => (Path::new("nginx"), "-v"),
            Self::Dnat => return Ok(None),
        };
        let remedy = || format!("cannot run {}; loadtest/run builds or installs it", program.display());
        let name = if matches!(self, Self::SpliceOff | Self::ConnectionLog) { Self::KubeSplice } else { self }.title();
        name_and_version(name, program, flag).with_context(remedy).map(Some)
    }
}

pub fn kube_proxy_version() -> Result<String> {
    name_and_version("kube-proxy", Path::new("kube-proxy"), "--version")
        .context("cannot run kube-proxy; put it on PATH, or run tests/run once, which installs it")
}

fn name_and_version(name: &str, program: &Path, flag: &str) -> Result<String> {
    let output = Command::new(program).arg(flag).output()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    Ok(format!("{name} {}", version_in(&text).unwrap_or("of unknown version")))
}

fn version_in(text: &str) -> Option<&str> {
    let mut words = text.split([' ', '/', '\n']).map(|word| word.trim_start_matches('v'));
    words.find(|word| word.starts_with(|first: char| first.is_ascii_digit()))
}

fn haproxy_config(workload: Workload) -> String {
    // Splicing costs more than copying for small messages, and gains little with the default 64 KiB pipes.
    let splice = match workload {
        Workload::Bulk | Workload::BesideBulk => "option splice-response",
        Workload::LargeMessages => "option splice-request\n  option splice-response",
        _ => "",
    };
    let connections = workload.load().connections + 1000;
    format!(
        "global
  nbthread 1
  maxconn {connections}
  tune.pipesize 1048576
listen service
  mode tcp
  bind :{PEER_PORT} backlog 65535
  timeout connect 5s
  timeout client 1d
  timeout server 1d
  option tcp-smart-accept
  option tcp-smart-connect
  {splice}
  server backend {BACKEND}
"
    )
}

fn nginx_config(workload: Workload) -> String {
    // multi_accept saves CPU on datagrams, and costs some on new connections.
    let udp = workload.load().shape.is_udp();
    let (listen, multi_accept) = if udp { ("udp reuseport", "on") } else { ("backlog=65535", "off") };
    let tuning = match workload {
        Workload::Bulk | Workload::BesideBulk => "proxy_buffer_size 256k;",
        Workload::LargeMessages => "proxy_buffer_size 128k;",
        // Only nginx is told that one reply ends a flow.
        Workload::Dns => "proxy_buffer_size 4k; proxy_responses 1; proxy_timeout 1s;",
        // Each connection keeps two of these for life.
        _ => "proxy_buffer_size 4k;",
    };
    let module = nginx_stream_module().map(|path| format!("load_module \"{}\";", path.display())).unwrap_or_default();
    let connections = 2 * (workload.load().connections + 1000);
    format!(
        "{module}
daemon off;
master_process off;
pid /run/nginx.pid;
error_log stderr crit;
events {{ worker_connections {connections}; multi_accept {multi_accept}; }}
stream {{ server {{ listen {PEER_PORT} {listen}; proxy_pass {BACKEND}; {tuning} }} }}
"
    )
}

/// The module that belongs to the first nginx on PATH. There is none where it is compiled in.
fn nginx_stream_module() -> Option<PathBuf> {
    let folder = env::split_paths(&env::var_os("PATH")?).find(|folder| folder.join("nginx").is_file())?;
    let places = ["lib", "lib64"].map(|lib| folder.join(format!("../{lib}/nginx/modules/ngx_stream_module.so")));
    places.into_iter().find(|path| path.exists())
}

#[cfg(test)]
mod tests {
    use super::version_in;

    #[test]
    fn finds_the_version_in_each_banner() {
        assert_eq!(version_in("HAProxy version 2.6.12-1 2023/03/28 - https://haproxy.org/\n"), Some("2.6.12-1"));
        assert_eq!(version_in("nginx version: nginx/1.22.1\n"), Some("1.22.1"));
        assert_eq!(version_in("kube-splice v0.1.0\n"), Some("0.1.0"));
    }
}
