//! Reads a user's `auth-provider`, the forerunner of `exec`. kube would panic on a bad token, and block on a command.

use std::time::Duration;

use jiff::Timestamp;
use kube::config::{AuthProviderConfig, ExecConfig};

use super::credential::OutputFormat;
use super::plugin::Plugin;
use super::setup_error::SetupError;

/// A stored token that expires sooner than this is not worth trying, if a command can give a new one.
const MIN_TOKEN_LIFE: Duration = Duration::from_secs(60);

pub enum ProviderCredential {
    Token(String),
    Command(Box<Plugin>),
}

/// Picks the provider's stored token, or the `cmd-path` of `gcp`. When the server refuses a stored token that has
/// expired, the kubeconfig is read again, and the command takes over.
pub fn credential(provider: AuthProviderConfig) -> Result<ProviderCredential, SetupError> {
    let mut config = provider.config;
    config.retain(|_, value| !value.is_empty());
    if let Some(token) = config.remove("id-token") {
        return Ok(ProviderCredential::Token(token));
    }
    let has_command = provider.name == "gcp" && config.contains_key("cmd-path");
    let expiry = config.get("expiry").and_then(|text| text.parse::<Timestamp>().ok());
    let is_fresh = expiry.is_some_and(|expiry| Timestamp::now() + MIN_TOKEN_LIFE < expiry);
    if let Some(token) = config.remove("access-token")
        && (is_fresh || !has_command)
    {
        return Ok(ProviderCredential::Token(token));
    }
    if !has_command {
        return Err(SetupError::ProviderWithoutToken(provider.name));
    }
    let words = |text: String| text.split_whitespace().map(str::to_owned).collect();
    let command = ExecConfig {
        command: config.remove("cmd-path"),
        args: config.remove("cmd-args").map(words),
        drop_env: config.remove("cmd-drop-env").map(words),
        ..ExecConfig::default()
    };
    let format = match config.remove("token-key") {
        Some(token_key) => OutputFormat::Json { token_key, expiry_key: config.remove("expiry-key") },
        None => OutputFormat::BareToken,
    };
    Ok(ProviderCredential::Command(Plugin::new(command, format)?.into()))
}
