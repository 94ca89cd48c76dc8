//! Reads a kubeconfig into kube's `Config`, and takes the odd forms that client-go takes.

use std::path::Path;

use hyper::Uri;
use kube::config::{AuthInfo, Cluster, Config, Kubeconfig};
use secrecy::ExposeSecret;
use serde_saphyr::DuplicateKeyPolicy;

use super::setup_error::SetupError;
use super::url;
use crate::config::yaml::{self, SyntaxError};

const MAX_BYTES: u64 = 64 << 20;
/// A cluster with its context and its user has about 50.
const MAX_NODES: usize = 250_000;

/// `master` replaces the server of the current cluster.
pub fn read(path: &Path, master: Option<Uri>) -> Result<Config, SetupError> {
    let mut file = parse(path, &yaml::read(path, MAX_BYTES)?)?;
    let directory = path.parent().unwrap_or(path);
    for user in file.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        normalize_user(user, directory);
    }
    let cluster = current_cluster(&mut file)?;
    normalize_cluster(cluster, directory);
    let server = match (master, &cluster.server) {
        (Some(master), _) => master,
        (None, Some(server)) => url::server("server", server)?,
        (None, None) => return Err(SetupError::NoServer),
    };
    cluster.server = Some(server.to_string());
    // Without a `proxy-url`, kube would parse `HTTPS_PROXY`, and fail on one that does not even apply.
    let proxy_url = cluster.proxy_url.replace(server.to_string());

    let mut config = Config::try_from(file)?;
    config.proxy_url = proxy_url.as_ref().map(|text| url::proxy("proxy-url", text)).transpose()?;
    if let Some(told_to_plugin) = config.auth_info.exec.as_mut().and_then(|exec| exec.cluster.as_mut()) {
        told_to_plugin.proxy_url = proxy_url;
    }
    Ok(config)
}

/// kube's own reader refuses a Latin-1 byte in a comment, panics on UTF-16 that is cut short, and quotes secrets.
fn parse(path: &Path, text: &str) -> Result<Kubeconfig, SetupError> {
    let options = yaml::options_within(DuplicateKeyPolicy::Error, MAX_NODES, MAX_BYTES as usize);
    let documents: Vec<Kubeconfig> = serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| SyntaxError::without_secrets(path, text, &error, is_public))?;
    Ok(documents.into_iter().try_fold(Kubeconfig::default(), Kubeconfig::merge)?)
}

/// Whether a line is sure to hold no secret, as it has only one of a few keys and a plain word.
fn is_public(line: &str) -> bool {
    let is_padding = |c: char| !c.is_ascii_graphic();
    let Some((key, value)) = line.split_once(':') else { return false };
    let value = value.trim_matches(is_padding);
    let is_word = |punctuation: &str| value.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c));
    match key.trim_matches(|c| is_padding(c) || c == '-' || c == '"') {
        "clusters" | "contexts" | "context" | "users" | "user" | "exec" | "preferences" => value.is_empty(),
        "apiVersion" | "kind" | "current-context" | "cluster" | "name" | "namespace" => is_word("-_./@\"',"),
        "certificate-authority" | "tls-server-name" | "insecure-skip-tls-verify" => is_word("-_./\"',"),
        // A URL with an `@` has a password.
        "server" => is_word("-_./:[]\"',"),
        _ => false,
    }
}

/// Finds the cluster of the current context. An empty one is added if it is missing, as `--master` can stand in for it.
fn current_cluster(file: &mut Kubeconfig) -> Result<&mut Cluster, SetupError> {
    let name = file.current_context.as_ref().ok_or(SetupError::NoCurrentContext)?;
    let context = file.contexts.iter().find(|named| named.name == *name).and_then(|named| named.context.as_ref());
    let context = context.ok_or_else(|| SetupError::UnknownContext(name.clone()))?;
    file.clusters.retain(|named| named.name == context.cluster);
    file.clusters.resize_with(1, Default::default);
    let named = &mut file.clusters[0];
    named.name.clone_from(&context.cluster);
    Ok(named.cluster.get_or_insert_default())
}

/// In Go an empty string is an absent one, and base64 may be folded into lines.
fn normalize_cluster(cluster: &mut Cluster, directory: &Path) {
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
    resolve_path(&mut cluster.certificate_authority, directory);
}

fn normalize_user(user: &mut AuthInfo, directory: &Path) {
    for field in
        [&mut user.username, &mut user.client_certificate_data, &mut user.impersonate, &mut user.impersonate_uid]
    {
        field.take_if(|text| text.is_empty());
    }
    for field in [&mut user.token, &mut user.client_key_data] {
        field.take_if(|secret| secret.expose_secret().trim().is_empty());
    }
    for field in [&mut user.token_file, &mut user.client_certificate, &mut user.client_key] {
        resolve_path(field, directory);
    }
    // A command without a slash is looked up in `PATH`.
    if let Some(exec) = &mut user.exec
        && exec.command.as_ref().is_some_and(|command| command.contains('/'))
    {
        resolve_path(&mut exec.command, directory);
    }
}

/// Makes an empty path absent, and a relative one start at the kubeconfig's directory.
fn resolve_path(field: &mut Option<String>, directory: &Path) {
    field.take_if(|path| path.is_empty());
    if let Some(path) = field {
        *path = directory.join(&path).to_string_lossy().into_owned();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_of(text: &str) -> String {
        parse(Path::new("f"), text).unwrap_err().to_string()
    }

    #[test]
    fn a_line_without_a_secret_is_quoted() {
        let said = error_of("clusters:\n- cluster:\n    server:\u{a0}https://api:6443\n    tls-server-name: api\n");
        assert!(said.contains(r"line 3 reads `    server:\u{a0}https://api:6443`"), "{said}");
    }

    #[test]
    fn no_secret_is_quoted() {
        for user in [
            "user:\n    token:\u{a0}hunter2\n    as: me",
            "user:\n    token: hunter2: x",
            "user:\n    token: |\n      abc\n   hunter2",
            "user:\n    password: 'hunter2",
            "user:\n    exec: {provideClusterInfo: hunter2}",
            "user:\n    exec: hunter2",
            "user:\n    exec: {interactiveMode: hunter2}",
            "user:\n    password: *hunter2",
            "user: hunter2",
            "user: {token: hunter2, exec: 7}",
            "server: https://me:hunter2@api: x",
        ] {
            let said = error_of(&format!("users:\n- name: u\n  {user}\n"));
            assert!(said.contains("f:") && !said.contains("hunter2"), "{said}");
        }
        let said = error_of("users:\n- user:\n    token:\u{a0}hunter2\n    as: me\n");
        assert!(
            said.contains(r"line 3 may hold a secret and is not shown, but it has the invisible '\u{a0}'"),
            "{said}"
        );
    }
}
