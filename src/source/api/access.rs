//! Decides where the API server is, whom to trust, and who we are.

use std::path::PathBuf;
use std::{env, fs, mem};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Uri;
use kube::client::ConfigExt;
use kube::config::{AuthInfo, Config};
use rustls::ClientConfig;
use secrecy::ExposeSecret;

use super::auth_provider::{self, ProviderCredential};
use super::credential::OutputFormat;
use super::error::Error;
use super::identity::{self, Identity};
use super::plugin::Plugin;
use super::setup_error::SetupError;
use super::token::Token;
use super::{kubeconfig, url};

/// The values of `--kubeconfig` and `--master`. With neither, the pod's service account is used.
#[derive(Clone)]
pub struct Origin {
    pub kubeconfig: Option<PathBuf>,
    pub master: Option<String>,
    /// This takes the place of any other credential. Only `explain` has one.
    pub token: Option<String>,
}

/// One reading of the kubeconfig and of the files that it names.
pub struct Access {
    /// The credentials below have been taken out of this. kube sends what is left: a password, and impersonation.
    pub config: Config,
    /// These settings verify the server, and present no certificate.
    pub tls: ClientConfig,
    pub token: Option<Token>,
    pub identity: Option<Identity>,
    pub plugin: Option<Plugin>,
}

impl Origin {
    pub fn load(&self) -> Result<Access, Error> {
        let master = self.master.as_ref().map(|text| url::server("--master", text)).transpose()?;
        let mut access = match &self.kubeconfig {
            Some(path) => kubeconfig::read(path, master)
                .and_then(Access::new)
                .map_err(|cause| Error::Kubeconfig { path: path.clone(), cause: cause.into() })?,
            None => Access::new(in_cluster(master)?)?,
        };
        if self.token.is_some() {
            access.token = Token::new(self.token.as_deref(), None).map_err(SetupError::from)?;
            access.identity = None;
            access.plugin = None;
        }
        let config = &mut access.config;
        if config.proxy_url.is_none() {
            config.proxy_url = url::proxy_for(&config.cluster_url, |name| env::var(name).ok())?;
        }
        Ok(access)
    }
}

impl Access {
    fn new(mut config: Config) -> Result<Self, SetupError> {
        // With the user in place, kube would run the plugin and refuse an X.509 v1 certificate.
        let mut user = mem::take(&mut config.auth_info);
        let tls = config.rustls_client_config().map_err(|error| SetupError::Authority(error.into()))?;
        let mut inline_token = user.token.take();
        let mut plugin = None;
        match user.auth_provider.take().map(auth_provider::credential).transpose()? {
            Some(ProviderCredential::Token(token)) => inline_token = Some(token.into()),
            Some(ProviderCredential::Command(command)) => plugin = Some(*command),
            None => {}
        }
        let token_file = user.token_file.take().map(PathBuf::from);
        let token = Token::new(inline_token.as_ref().map(ExposeSecret::expose_secret), token_file)?;
        let identity = client_certificate(&user, &tls)?;
        if token.is_some() || plugin.is_some() {
            user.username = None;
        }
        // As in client-go, any other credential beats `exec`.
        let has_credential = token.is_some() || plugin.is_some() || identity.is_some() || user.username.is_some();
        if let Some(exec) = user.exec.take()
            && !has_credential
        {
            plugin = Some(Plugin::new(exec, OutputFormat::ExecCredential)?);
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
        let config = Config::incluster().map_err(|error| Error::NotInCluster(error.into()))?;
        url::server("KUBERNETES_SERVICE_HOST", &config.cluster_url.to_string())?;
        return Ok(config);
    };
    let mut config = Config::incluster().unwrap_or_else(|_| Config::new(master.clone()));
    config.cluster_url = master;
    Ok(config)
}

fn client_certificate(user: &AuthInfo, tls: &ClientConfig) -> Result<Option<Identity>, SetupError> {
    let certificate = data_or_file(
        "client-certificate",
        user.client_certificate_data.as_deref(),
        user.client_certificate.as_deref(),
    )?;
    // As in client-go, a key without a certificate is ignored.
    let Some(certificate) = certificate else { return Ok(None) };
    let key_data = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
    let key = data_or_file("client-key", key_data, user.client_key.as_deref())?.ok_or(SetupError::NoClientKey)?;
    Ok(Some(identity::from_pem(&certificate, &key, tls)?))
}

/// Reads the content of `FIELD-data`, or else of the file that `FIELD` names.
fn data_or_file(field: &'static str, data: Option<&str>, file: Option<&str>) -> Result<Option<Vec<u8>>, SetupError> {
    match (data, file) {
        (Some(data), _) => {
            let unfolded: String = data.split_ascii_whitespace().collect();
            BASE64_STANDARD.decode(unfolded).map(Some).map_err(|cause| SetupError::NotBase64 { field, cause })
        }
        (None, Some(path)) => {
            fs::read(path).map(Some).map_err(|cause| SetupError::Read { field, path: path.into(), cause })
        }
        (None, None) => Ok(None),
    }
}
