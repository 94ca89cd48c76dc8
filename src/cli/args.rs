//! The proxy's flags: kube-splice's own, and one for each of kube-proxy's settings.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, ValueHint, value_parser};

use crate::config::{self, DEFAULT_STATE_DIR, Flag, FlagForm, FlagValue, Intercept, Loaded, Source, parse_bool};
use crate::model::{InterceptMode, Marks, PolicyMode, parse_duration};

const KUBE_PROXY_HEADING: &str = "kube-proxy's flags";
const REPLACED_HEADING: &str = "kube-proxy's flags that --config replaces";

#[derive(Debug, Args)]
pub struct ProxyArgs {
    /// Leave Services to the node's kube-proxy, and take only the traffic that fails there. Health moves to port 10276
    /// and metrics to 10279, and no sysctl is written
    #[arg(long, switch = ())]
    beside_kube_proxy: bool,
    /// Take Services, EndpointSlices and policies from this file or directory instead of a cluster
    #[arg(long, value_name = "PATH")]
    manifests: Option<PathBuf>,
    /// Threads that relay traffic, 1 to 64 [default: one for each CPU, at most 8]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=64))]
    workers: Option<u8>,
    /// The intercept mode, by which the kernel hands traffic over; auto tries the others in this order
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = intercept_parser())]
    intercept: Intercept,
    /// Let backends see a pod client's own address wherever the reply passes this node
    #[arg(long, switch = ())]
    preserve_client_ip: bool,
    /// Apply NetworkPolicy to Services' traffic; audit only counts what enforce would deny [default: off;
    /// enforce with --beside-kube-proxy]
    #[arg(long, value_name = "MODE", value_parser = policy_mode_parser())]
    network_policy: Option<PolicyMode>,
    /// The bits of the packet mark that the proxy may set, at least two; `doctor` reports other users of them
    #[arg(long, value_name = "MASK", default_value_t)]
    mark_mask: Marks,
    /// Relay bulk transfers without copying them [default: true]
    #[arg(long, switch = (), default_value = "true")]
    splice: bool,
    /// The directory that holds the sockets for upgrades, the keeper and debugging, and the saved state
    #[arg(long, value_name = "DIR", default_value = DEFAULT_STATE_DIR)]
    state_dir: PathBuf,
    /// How long open connections may go on after SIGTERM, if there is no keeper [default: 20s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    shutdown_timeout: Option<Duration>,
    /// How long a TCP connection waits for a peer that has stopped answering, from 5s to 24h; at most 1m once it is
    /// half-closed or its endpoint has left [default: 15m]
    #[arg(long, value_name = "DURATION", value_parser = parse_peer_timeout)]
    peer_timeout: Option<Duration>,
    /// The MiB of kernel memory that streams may hold whose readers are behind [default: a sixteenth of the node's]
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(1..))]
    socket_memory_limit: Option<u32>,
    /// A file to create once this process serves, for an exec readiness probe
    #[arg(long, value_name = "PATH")]
    ready_file: Option<PathBuf>,
    /// Write a JSON line to this file for each connection and UDP flow that ends; - is standard output
    #[arg(long, value_name = "PATH", value_hint = ValueHint::FilePath)]
    connection_log: Option<OsString>,
    /// Add series for each endpoint to /metrics, for up to 2,000 endpoints
    #[arg(long, switch = ())]
    endpoint_metrics: bool,
    /// Print the version; `raw` prints it as JSON
    #[arg(long, value_name = "raw", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = parse_version)]
    pub version: Option<Version>,

    /// A KubeProxyConfiguration, in YAML or JSON
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = KUBE_PROXY_HEADING)]
    config: Option<OsString>,
    /// The API server's address, in place of the kubeconfig's
    #[arg(long, value_name = "URL", help_heading = KUBE_PROXY_HEADING)]
    master: Option<String>,
    /// Write the effective KubeProxyConfiguration to this file and exit
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = KUBE_PROXY_HEADING)]
    write_config_to: Option<OsString>,
    /// Remove kube-splice's rules and routes from the node and exit
    #[arg(long, switch = (), help_heading = KUBE_PROXY_HEADING)]
    pub cleanup: bool,
    /// Apply the conntrack settings and exit
    #[arg(long, switch = (), help_heading = KUBE_PROXY_HEADING)]
    pub init_only: bool,
    #[command(flatten)]
    kube_proxy_flags: KubeProxyFlags,
}

impl ProxyArgs {
    pub fn load(&self) -> Result<Loaded, config::Error> {
        let load = if self.beside_kube_proxy { config::load_beside } else { config::load };
        let mut loaded = load(non_empty_path(&self.config), self.kube_proxy_flags.0.clone())?;
        let settings = &mut loaded.settings;
        if let Some(path) = &self.manifests {
            settings.source = Source::Manifests(path.clone());
        } else if let Source::Api { master, .. } = &mut settings.source {
            *master = self.master.clone().filter(|url| !url.is_empty());
        }
        settings.workers = self.workers.map_or(settings.workers, usize::from);
        settings.intercept = self.intercept;
        settings.preserve_client_ip = self.preserve_client_ip;
        if let Some(mode) = self.network_policy {
            settings.network_policy = mode;
            settings.network_policy_is_implied = false;
        }
        settings.marks = self.mark_mask;
        settings.splice = self.splice;
        settings.state_dir = self.state_dir.clone();
        settings.shutdown_timeout = self.shutdown_timeout.unwrap_or(settings.shutdown_timeout);
        settings.peer_timeout = self.peer_timeout.unwrap_or(settings.peer_timeout);
        if let Some(mebibytes) = self.socket_memory_limit {
            settings.socket_memory_limit = (mebibytes as usize).saturating_mul(1 << 20);
        }
        settings.ready_file = self.ready_file.clone();
        settings.connection_log = non_empty_path(&self.connection_log).map(Path::to_path_buf);
        settings.endpoint_metrics = self.endpoint_metrics;
        Ok(loaded)
    }

    pub fn write_config_to(&self) -> Option<&Path> {
        non_empty_path(&self.write_config_to)
    }
}

/// kube-proxy treats a flag with an empty path as not given.
fn non_empty_path(path: &Option<OsString>) -> Option<&Path> {
    path.as_deref().filter(|path| !path.is_empty()).map(Path::new)
}

#[derive(Debug, thiserror::Error)]
#[error("expected a duration from 5s to 24h, such as 15m")]
struct BadPeerTimeout;

fn parse_peer_timeout(text: &str) -> Result<Duration, BadPeerTimeout> {
    let allowed = Duration::from_secs(5)..=Duration::from_hours(24);
    parse_duration(text).ok().filter(|timeout| allowed.contains(timeout)).ok_or(BadPeerTimeout)
}

/// What `--version` asks to have printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Off,
    Plain,
    Raw,
}

#[derive(Debug, thiserror::Error)]
#[error("expected raw, true or false")]
struct UnknownVersionFormat;

fn parse_version(text: &str) -> Result<Version, UnknownVersionFormat> {
    match parse_bool(text) {
        Ok(true) => Ok(Version::Plain),
        Ok(false) => Ok(Version::Off),
        Err(_) if text == "raw" => Ok(Version::Raw),
        // kube-proxy takes `--version=v1.34.3-custom` as the version to report, and runs.
        Err(_) if text.starts_with("v1.") => Ok(Version::Off),
        Err(_) => Err(UnknownVersionFormat),
    }
}

fn intercept_parser() -> impl TypedValueParser<Value = Intercept> {
    PossibleValuesParser::new(["auto"].into_iter().chain(InterceptMode::ALL.map(InterceptMode::name))).map(|name| {
        InterceptMode::ALL.into_iter().find(|mode| mode.name() == name).map_or(Intercept::Auto, Intercept::Only)
    })
}

pub fn policy_mode_parser() -> impl TypedValueParser<Value = PolicyMode> {
    PossibleValuesParser::new(PolicyMode::ALL.map(PolicyMode::name))
        .map(|name| PolicyMode::ALL.into_iter().find(|mode| mode.name() == name).unwrap_or_default())
}

/// Makes a flag a boolean as pflag has it, which is `--name` or `--name=VALUE`, and never `--name VALUE`.
trait Switch {
    /// The argument is there because clap's derive calls every method with one.
    fn switch(self, _: ()) -> Self;
}

impl Switch for Arg {
    fn switch(self, (): ()) -> Self {
        self.action(ArgAction::Set)
            .required(false)
            .num_args(0..=1)
            .require_equals(true)
            .value_name("BOOL")
            .value_parser(parse_bool)
            .default_value("false")
            .hide_default_value(true)
            .default_missing_value("true")
    }
}

/// The values that the command line gives to the flags of `config::flags`.
#[derive(Debug)]
struct KubeProxyFlags(Vec<FlagValue>);

fn to_arg(flag: Flag) -> Arg {
    let mut arg = Arg::new(flag.name).long(flag.name).value_name("VALUE");
    if flag.name == "v" {
        arg = arg.short('v');
    }
    arg = match flag.form {
        FlagForm::Single => arg,
        // A default here would make a flag that is absent look as if it had been given.
        FlagForm::Switch => arg.switch(()).default_value(None),
        FlagForm::List => arg.action(ArgAction::Append),
    };
    if let Some(help) = flag.help {
        let text = match &flag.default {
            Some(default) => format!("{} [default: {default}]", help.text),
            None => help.text.to_owned(),
        };
        arg = arg
            .value_name(help.value_name)
            .value_hint(if help.value_name == "FILE" { ValueHint::FilePath } else { ValueHint::Other })
            .help(text)
            .help_heading(if flag.beats_file { KUBE_PROXY_HEADING } else { REPLACED_HEADING });
    } else {
        arg = arg.hide(true);
    }
    arg.value_parser(move |text: &str| flag.parse(text))
}

impl Args for KubeProxyFlags {
    fn augment_args(command: Command) -> Command {
        command.args(config::flags().into_iter().map(to_arg))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for KubeProxyFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut values = Vec::new();
        for flag in config::flags() {
            if let Some(given) = matches.get_many::<FlagValue>(flag.name) {
                values.extend(given.cloned());
            }
        }
        Ok(Self(values))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
