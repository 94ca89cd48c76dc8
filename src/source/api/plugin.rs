//! Runs the kubeconfig's `exec` credential plugin, and keeps what it gave.
//!
//! kube would run it three times for each client, on the calling thread and with no time limit.

use std::env;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::header::HeaderValue;
use jiff::Timestamp;
use kube::config::ExecConfig;
use rustix::process::{Pid, Signal, kill_process_group};
use rustls::ClientConfig;
use serde::Deserialize;
use serde_json::json;
use tokio::io::{self, AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::error::{Error, one_line};
use super::identity::{self, Identity};
use super::retry::Backoff;
use super::token;

const STDERR_TIMEOUT: Duration = Duration::from_secs(1);
const RUN_TIMEOUT: Duration = Duration::from_secs(60);
/// The most that is kept of each of the plugin's two outputs.
const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// A token, a client certificate or both.
pub struct Credential {
    pub authorization: Option<HeaderValue>,
    pub identity: Option<Identity>,
    expires: Option<Timestamp>,
}

#[derive(Deserialize)]
struct ExecCredential {
    status: ExecCredentialStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecCredentialStatus {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<String>,
}

pub struct Plugin {
    command: String,
    config: ExecConfig,
}

impl Plugin {
    /// Checks that the program exists, without running it.
    pub fn new(config: ExecConfig) -> Result<Self, String> {
        let command = config.command.clone().ok_or("its `exec` has no command")?;
        let exists = if command.contains('/') {
            Path::new(&command).is_file()
        } else {
            let search_path = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
            env::split_paths(&search_path).any(|directory| directory.join(&command).is_file())
        };
        if !exists {
            let hint = config.install_hint.as_deref().unwrap_or("install it, or give its full path");
            return Err(format!("the credential plugin {command:?} does not exist; {}", one_line(hint)));
        }
        Ok(Self { command, config })
    }

    pub fn timed_out(&self, limit: Duration) -> Error {
        self.error(format!("did not finish within {limit:?}"))
    }

    fn error(&self, cause: String) -> Error {
        Error::Plugin { command: self.command.clone(), cause }
    }

    async fn run(&self, tls: &ClientConfig) -> Result<Credential, Error> {
        let output = timeout(RUN_TIMEOUT, self.output()).await.map_err(|_| self.timed_out(RUN_TIMEOUT))?;
        let output = output.map_err(|cause| self.error(cause))?;
        parse(&output, tls).map_err(|cause| self.error(format!("gave no usable ExecCredential: {cause}")))
    }

    /// What the program prints. Dropping the future kills it.
    async fn output(&self) -> Result<Vec<u8>, String> {
        let mut process = ProcessGroup(self.command().spawn().map_err(|error| format!("did not start: {error}"))?);
        // An agent that the plugin leaves running may hold its stderr open for good, so the end of that is not awaited.
        let stderr = tokio::spawn(read(process.0.stderr.take()));
        let finish = async { io::Result::Ok((read(process.0.stdout.take()).await?, process.0.wait().await?)) };
        let (stdout, status) = finish.await.map_err(|error| format!("cannot be read from: {error}"))?;
        if !status.success() {
            let Ok(Ok(Ok(stderr))) = timeout(STDERR_TIMEOUT, stderr).await else {
                return Err(format!("ended with {status}"));
            };
            return Err(format!("ended with {status}: {}", one_line(&String::from_utf8_lossy(&stderr))));
        }
        Ok(stdout)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.command);
        command.args(self.config.args.iter().flatten());
        for variable in self.config.env.iter().flatten() {
            if let (Some(name), Some(value)) = (variable.get("name"), variable.get("value")) {
                command.env(name, value);
            }
        }
        let mut request =
            json!({"apiVersion": self.config.api_version, "kind": "ExecCredential", "spec": {"interactive": false}});
        if let Some(cluster) = &self.config.cluster {
            request["spec"]["cluster"] = json!(cluster);
        }
        command.env("KUBERNETES_EXEC_INFO", request.to_string());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        command
    }
}

/// A child that leads a process group. A plugin is often a script, and what hangs is the script's own child.
struct ProcessGroup(Child);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // A child has an ID only until it is reaped, so this can't be another's group.
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await?;
    }
    Ok(bytes)
}

fn parse(output: &[u8], tls: &ClientConfig) -> Result<Credential, String> {
    // client-go takes YAML as well as JSON. The parser's own message could quote the token.
    let ExecCredential { status } =
        serde_saphyr::from_slice(output).or(Err("its output is not JSON with a `status` object"))?;
    let given = |field: Option<String>| field.filter(|text| !text.is_empty());
    let authorization = match given(status.token) {
        Some(token) => Some(token::bearer(&token).map_err(|cause| format!("the token {cause}"))?),
        None => None,
    };
    let identity = match (given(status.client_certificate_data), given(status.client_key_data)) {
        (Some(certificate), Some(key)) => Some(identity::from_pem(certificate.as_bytes(), key.as_bytes(), tls)?),
        (None, None) if authorization.is_some() => None,
        _ => return Err("it needs a token, or both clientCertificateData and clientKeyData".into()),
    };
    let expires = given(status.expiration_timestamp).map(|text| text.parse::<Timestamp>()).transpose();
    let expires = expires.map_err(|error| format!("expirationTimestamp is not a time: {error}"))?;
    // One that has expired already, by a wrong clock, would run the plugin for each request. It serves until a 401.
    Ok(Credential { authorization, identity, expires: expires.filter(|time| *time > Timestamp::now()) })
}

/// The outcome of the plugin's last run.
struct Run {
    result: Result<Arc<Credential>, Error>,
    finished: Instant,
    /// When to run again, if the run failed or the server has rejected its credential.
    retry_at: Option<Instant>,
}

impl Run {
    fn is_current(&self) -> bool {
        let expires = self.result.as_ref().ok().and_then(|credential| credential.expires);
        expires.is_none_or(|time| Timestamp::now() < time) && self.retry_at.is_none_or(|time| Instant::now() < time)
    }
}

/// Keeps a credential until it expires or is rejected. Runs that bring no good one are spaced by a backoff.
#[derive(Default)]
pub struct CredentialCache {
    last: Option<Run>,
    backoff: Backoff,
}

impl CredentialCache {
    pub async fn get(&mut self, plugin: &Plugin, tls: &ClientConfig) -> Result<Arc<Credential>, Error> {
        if let Some(run) = &self.last
            && run.is_current()
        {
            return run.result.clone();
        }
        let result = plugin.run(tls).await.map(Arc::new);
        self.last = Some(Run { result: result.clone(), finished: Instant::now(), retry_at: None });
        if result.is_err() {
            self.reject();
        }
        result
    }

    /// Notes that the last run brought nothing that the server takes.
    pub fn reject(&mut self) {
        if let Some(run) = &mut self.last
            && run.retry_at.is_none()
        {
            run.retry_at = Some(run.finished + self.backoff.next_delay());
        }
    }
}
