//! Where the API server is, whom to trust, and who we are: kube's loader, given what client-go would also take.

use std::path::{Path, PathBuf};
use std::{env, fs, mem};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Uri;
use kube::client::ConfigExt;
use kube::config::{AuthInfo, Cluster, Config, Kubeconfig, KubeconfigError};
use rustls::ClientConfig;
use secrecy::ExposeSecret;

use super::error::{Error, describe, one_line};
use super::identity::{self, Identity};
use super::plugin::Plugin;
use super::token::Token;
use super::url;

/// `--kubeconfig` and `--master`. With neither, the pod's service account is used.
#[derive(Clone)]
pub struct Origin {
    pub kubeconfig: Option<PathBuf>,
    pub master: Option<String>,
}

/// One reading of the kubeconfig and of the files that it names.
pub struct Access {
    /// Without the credentials below. kube sends those that are left: a password, and impersonation.
    pub config: Config,
    /// Verifies the server, and presents no certificate.
    pub tls: ClientConfig,
    pub token: Option<Token>,
    pub identity: Option<Identity>,
    pub plugin: Option<Plugin>,
}

impl Origin {
    pub fn load(&self) -> Result<Access, Error> {
        let master = self.master.as_ref().map(|text| url::server("--master", text));
        let master = master.transpose().map_err(Error::Setup)?;
        let mut access = match &self.kubeconfig {
            Some(path) => read(path, master)
                .and_then(Access::new)
                .map_err(|cause| Error::Kubeconfig { path: path.clone(), cause })?,
            None => Access::new(in_cluster(master)?).map_err(Error::Setup)?,
        };
        let config = &mut access.config;
        if config.proxy_url.is_none() {
            config.proxy_url = url::proxy_for(&config.cluster_url, |name| env::var(name).ok()).map_err(Error::Setup)?;
        }
        Ok(access)
    }
}

impl Access {
    fn new(mut config: Config) -> Result<Self, String> {
        // With the user in place, kube would run the plugin and refuse an X.509 v1 certificate.
        let mut user = mem::take(&mut config.auth_info);
        let tls = config.rustls_client_config().map_err(|error| {
            format!("cannot load the CAs to trust: {}; check certificate-authority", describe(&error))
        })?;
        clear_empty_user_fields(&mut user);
        take_provider_token(&mut user)?;
        let inline = user.token.take();
        let token =
            Token::new(inline.as_ref().map(ExposeSecret::expose_secret), user.token_file.take().map(Into::into))?;
        let identity = client_certificate(&user, &tls)?;
        // As in client-go, any other credential beats a plugin.
        let has_credential = token.is_some() || identity.is_some() || user.username.is_some();
        let plugin = user.exec.take().filter(|_| !has_credential).map(Plugin::new).transpose()?;
        if token.is_some() {
            user.username = None;
        }
        config.auth_info = user;
        Ok(Self { config, tls, token, identity, plugin })
    }

    /// The server's host and port.
    pub fn host(&self) -> String {
        self.config.cluster_url.authority().map(ToString::to_string).unwrap_or_default()
    }
}

fn in_cluster(master: Option<Uri>) -> Result<Config, Error> {
    let Some(master) = master else {
        let config = Config::incluster().map_err(|error| Error::NotInCluster(describe(&error)))?;
        url::server("KUBERNETES_SERVICE_HOST", &config.cluster_url.to_string()).map_err(Error::Setup)?;
        return Ok(config);
    };
    let mut config = Config::incluster().unwrap_or_else(|_| Config::new(master.clone()));
    config.cluster_url = master;
    Ok(config)
}

fn read(path: &Path, master: Option<Uri>) -> Result<Config, String> {
    // kube panics on UTF-16 that ends in half a character, as a file may while it is written.
    if let Ok(bytes @ ([0xff, 0xfe, ..] | [0xfe, 0xff, ..])) = fs::read(path).as_deref()
        && bytes.len() % 2 == 1
    {
        return Err("its UTF-16 is cut short".into());
    }
    let mut file = Kubeconfig::read_from(path).map_err(|error| match error {
        // The snippet would put the lines around the fault into the log, and one may hold a token.
        KubeconfigError::Parse(error) => {
            format!("it does not parse: {}", one_line(&error.without_snippet().to_string()))
        }
        error => describe(&error),
    })?;
    let cluster = current_cluster(&mut file)?;
    clear_empty_cluster_fields(cluster);
    let server = match (master, &cluster.server) {
        (Some(master), _) => master,
        (None, Some(server)) => url::server("server", server)?,
        (None, None) => return Err("its current cluster has no server; add one, or give --master".into()),
    };
    cluster.server = Some(server.to_string());
    // Without a `proxy-url`, kube would parse `HTTPS_PROXY`, and fail on one that does not even apply.
    let proxy_url = cluster.proxy_url.replace(server.to_string());

    let mut config = Config::try_from(file).map_err(|error| describe(&error))?;
    config.proxy_url = proxy_url.as_ref().map(|text| url::proxy("proxy-url", text)).transpose()?;
    if let Some(told_to_plugin) = config.auth_info.exec.as_mut().and_then(|exec| exec.cluster.as_mut()) {
        told_to_plugin.proxy_url = proxy_url;
    }
    Ok(config)
}

/// The cluster of the current context. An empty one is added if it is missing, as `--master` can stand in for it.
fn current_cluster(file: &mut Kubeconfig) -> Result<&mut Cluster, String> {
    let name = file.current_context.as_ref().ok_or("it has no current-context")?;
    let context = file.contexts.iter().find(|named| named.name == *name).and_then(|named| named.context.as_ref());
    let context = context.ok_or_else(|| format!("its current-context {name:?} is not among its contexts"))?;
    file.clusters.retain(|named| named.name == context.cluster);
    file.clusters.resize_with(1, Default::default);
    let named = &mut file.clusters[0];
    named.name.clone_from(&context.cluster);
    Ok(named.cluster.get_or_insert_default())
}

/// In Go an empty string is an absent one, and base64 may be folded into lines.
fn clear_empty_cluster_fields(cluster: &mut Cluster) {
    if let Some(data) = &mut cluster.certificate_authority_data {
        data.retain(|c| !c.is_ascii_whitespace());
    }
    for field in [
        &mut cluster.server,
        &mut cluster.proxy_url,
        &mut cluster.tls_server_name,
        &mut cluster.certificate_authority_data,
    ] {
        field.take_if(|text| text.is_empty());
    }
    clear_empty_path(&mut cluster.certificate_authority);
}

fn clear_empty_user_fields(user: &mut AuthInfo) {
    for field in
        [&mut user.username, &mut user.client_certificate_data, &mut user.impersonate, &mut user.impersonate_uid]
    {
        field.take_if(|text| text.is_empty());
    }
    for field in [&mut user.token, &mut user.client_key_data] {
        field.take_if(|secret| secret.expose_secret().trim().is_empty());
    }
    for field in [&mut user.token_file, &mut user.client_certificate, &mut user.client_key] {
        clear_empty_path(field);
    }
}

/// kube has made each path relative to the kubeconfig, so an empty one now names that directory.
fn clear_empty_path(path: &mut Option<String>) {
    path.take_if(|path| path.is_empty() || path.ends_with('/'));
}

/// Makes an `auth-provider`'s stored token the token. kube would panic on a bad one, and for `gcp`, which client-go
/// has dropped, would block on a command.
fn take_provider_token(user: &mut AuthInfo) -> Result<(), String> {
    if let Some(mut provider) = user.auth_provider.take() {
        let missing =
            format!("auth-provider {:?} has no id-token or access-token; use an `exec` plugin", provider.name);
        user.token = Some(
            ["id-token", "access-token"].into_iter().find_map(|key| provider.config.remove(key)).ok_or(missing)?.into(),
        );
    }
    Ok(())
}

fn client_certificate(user: &AuthInfo, tls: &ClientConfig) -> Result<Option<Identity>, String> {
    let certificate = data_or_file(
        "client-certificate",
        user.client_certificate_data.as_deref(),
        user.client_certificate.as_deref(),
    )?;
    // As in client-go, a key without a certificate is ignored.
    let Some(certificate) = certificate else { return Ok(None) };
    let key_data = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
    let key = data_or_file("client-key", key_data, user.client_key.as_deref())?;
    let key = key.ok_or("its user has a client-certificate but no client-key")?;
    identity::from_pem(&certificate, &key, tls).map(Some)
}

/// The content of `FIELD-data`, or else of the file that `FIELD` names.
fn data_or_file(field: &str, data: Option<&str>, file: Option<&str>) -> Result<Option<Vec<u8>>, String> {
    match (data, file) {
        (Some(data), _) => {
            let unfolded: String = data.split_ascii_whitespace().collect();
            BASE64_STANDARD.decode(unfolded).map(Some).map_err(|error| format!("{field}-data is not base64: {error}"))
        }
        (None, Some(file)) => {
            fs::read(file).map(Some).map_err(|error| format!("cannot read {field} {file:?}: {error}"))
        }
        (None, None) => Ok(None),
    }
}
