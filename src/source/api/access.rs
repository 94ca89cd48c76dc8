//! Where the API server is, whom to trust, and who we are.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, fs};

use hyper::Uri;
use hyper::header::HeaderValue;
use kube::config::{AuthInfo, Cluster, Config, ExecAuthCluster, Kubeconfig};
use secrecy::ExposeSecret;

use super::client::{Error, describe};
use super::url;

pub fn config(kubeconfig: Option<&Path>, master: Option<&str>) -> Result<(Config, Option<Token>), Error> {
    let master = master.map(|text| url::server("--master", text)).transpose().map_err(Error::Setup)?;
    let mut config = match (kubeconfig, master) {
        (Some(path), master) => read(path, master).map_err(|cause| Error::Kubeconfig { path: path.into(), cause })?,
        (None, Some(master)) => {
            let mut config = Config::incluster().unwrap_or_else(|_| Config::new(master.clone()));
            config.cluster_url = master;
            config
        }
        (None, None) => {
            let config = Config::incluster().map_err(|error| Error::NotInCluster(describe(&error)))?;
            url::server("KUBERNETES_SERVICE_HOST", &config.cluster_url.to_string()).map_err(Error::Setup)?;
            config
        }
    };
    if config.proxy_url.is_none() {
        config.proxy_url = url::proxy_for(&config.cluster_url, |name| env::var(name).ok()).map_err(Error::Setup)?;
    }
    (config.connect_timeout, config.default_retry) = (Some(Duration::from_secs(5)), false);
    let token = Token::take(&mut config.auth_info).map_err(Error::Setup)?;
    Ok((config, token))
}

/// kube's own loader insists on `server`, and fails on values of `NO_PROXY` that Go takes, such as `a,b,`.
fn read(path: &Path, master: Option<Uri>) -> Result<Config, String> {
    let file = Kubeconfig::read_from(path).map_err(|error| describe(&error))?;
    let name = file.current_context.ok_or("it has no current-context")?;
    let context = file.contexts.into_iter().find(|named| named.name == name).and_then(|named| named.context);
    let context = context.ok_or_else(|| format!("its current-context {name:?} is not among its contexts"))?;
    let cluster = file.clusters.into_iter().find(|named| named.name == context.cluster).and_then(|named| named.cluster);
    let user = file.auth_infos.into_iter().find(|named| Some(&named.name) == context.user.as_ref());

    let mut cluster: Cluster = cluster.unwrap_or_default();
    for field in [&mut cluster.server, &mut cluster.proxy_url, &mut cluster.tls_server_name] {
        field.take_if(|text| text.is_empty());
    }
    let mut config = Config::new(match (master, &cluster.server) {
        (Some(master), _) => master,
        (None, Some(server)) => url::server("server", server)?,
        (None, None) => return Err(format!("cluster {:?} has no server; add one, or give --master", context.cluster)),
    });
    cluster.server = Some(config.cluster_url.to_string());
    // This form of the cluster has the authority's file read.
    let loaded = ExecAuthCluster::try_from(&cluster).map_err(|error| describe(&error))?;
    if let Some(bundle) = &loaded.certificate_authority_data {
        let blocks = pem::parse_many(bundle).map_err(|error| format!("certificate-authority is not PEM: {error}"))?;
        let certificates = blocks.into_iter().filter(|block| block.tag() == "CERTIFICATE");
        config.root_cert = Some(certificates.map(pem::Pem::into_contents).collect());
    }
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or_default();
    config.tls_server_name = cluster.tls_server_name;
    config.proxy_url = cluster.proxy_url.map(|text| url::proxy("proxy-url", &text)).transpose()?;
    config.auth_info = user.and_then(|named| named.auth_info).unwrap_or_default();
    if let Some(exec) = config.auth_info.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
        exec.cluster = Some(loaded);
    }
    Ok(config)
}

/// A bearer token. kube would send the white space around it too, and no header may hold a newline.
#[derive(Clone)]
pub struct Token {
    file: Option<PathBuf>,
    last: Arc<Mutex<HeaderValue>>,
}

impl Token {
    fn take(user: &mut AuthInfo) -> Result<Option<Self>, String> {
        let inline = user.token.take().filter(|token| !token.expose_secret().trim().is_empty());
        let (header, file) = match (inline, user.token_file.take().map(PathBuf::from)) {
            (Some(token), _) => (bearer(token.expose_secret()).map_err(|cause| format!("the token {cause}"))?, None),
            (None, Some(file)) => (read_token(&file)?, Some(file)),
            (None, None) => return Ok(None),
        };
        // A token beats a plugin, as in client-go.
        user.exec = None;
        Ok(Some(Self { file, last: Arc::new(header.into()) }))
    }

    /// Requests are few, so each reads the file. While that is missing or empty, the last token stays in use.
    pub fn header(&self) -> HeaderValue {
        let mut last = self.last.lock().unwrap();
        if let Some(Ok(header)) = self.file.as_deref().map(read_token) {
            *last = header;
        }
        last.clone()
    }
}

fn read_token(file: &Path) -> Result<HeaderValue, String> {
    let text = fs::read_to_string(file).map_err(|error| format!("cannot read the token file {file:?}: {error}"))?;
    bearer(&text).map_err(|cause| format!("the token file {file:?} {cause}"))
}

fn bearer(text: &str) -> Result<HeaderValue, &'static str> {
    let token = Some(text.trim_start_matches('\u{feff}').trim()).filter(|token| !token.is_empty()).ok_or("is empty")?;
    let mut header = HeaderValue::try_from(format!("Bearer {token}")).or(Err("is not one line of text"))?;
    header.set_sensitive(true);
    Ok(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_file_is_trimmed_and_followed_but_not_lost() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let user = AuthInfo { token_file: file.path().to_str().map(Into::into), ..Default::default() };
        assert!(Token::take(&mut user.clone()).is_err_and(|error| error.ends_with("is empty")));
        fs::write(&file, "first\n").unwrap();
        let token = Token::take(&mut user.clone()).unwrap().unwrap();
        for (text, sent) in [("\n", "first"), ("\u{feff} second\r\n", "second"), ("a\nb", "second")] {
            fs::write(&file, text).unwrap();
            assert_eq!(token.header(), format!("Bearer {sent}"));
        }
        drop(file);
        assert_eq!(token.header(), "Bearer second");
    }
}
