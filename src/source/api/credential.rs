//! Reads the credential that a plugin has printed. No error quotes the output, as that holds a secret.

use hyper::header::HeaderValue;
use jiff::Timestamp;
use rustls::ClientConfig;
use serde::Deserialize;
use serde_json::Value;

use super::identity::{self, Identity, IdentityError};
use super::token::{self, BadToken};

/// A token, a client certificate or both.
pub struct Credential {
    pub authorization: Option<HeaderValue>,
    pub identity: Option<Identity>,
    pub expires: Option<Timestamp>,
}

pub enum OutputFormat {
    /// An `exec` plugin prints an ExecCredential.
    ExecCredential,
    /// The command of a gcp `auth-provider` prints JSON, and the keys are paths such as `{.credential.access_token}`.
    Json { token_key: String, expiry_key: Option<String> },
    /// The command of a gcp `auth-provider` without a `token-key` prints only the token.
    BareToken,
}

#[derive(Debug, thiserror::Error)]
pub enum OutputError {
    #[error("its output is not an ExecCredential with a `status` object")]
    NoStatus,
    #[error("its output is not JSON with a string at {0:?}")]
    NoStringAt(String),
    #[error("it needs a token, or both clientCertificateData and clientKeyData")]
    Incomplete,
    #[error("the token {0}")]
    Token(#[from] BadToken),
    #[error(transparent)]
    Identity(#[from] IdentityError),
    #[error("its expiry is not a time: {0}")]
    Expiry(#[from] jiff::Error),
}

#[derive(Deserialize)]
struct ExecCredential {
    status: ExecCredentialStatus,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecCredentialStatus {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<String>,
}

impl OutputFormat {
    pub fn parse(&self, output: &[u8], tls: &ClientConfig) -> Result<Credential, OutputError> {
        let status = self.status(output)?;
        let given = |field: Option<String>| field.filter(|text| !text.is_empty());
        let authorization = given(status.token).map(|text| token::bearer(&text)).transpose()?;
        let identity = match (given(status.client_certificate_data), given(status.client_key_data)) {
            (Some(certificate), Some(key)) => Some(identity::from_pem(certificate.as_bytes(), key.as_bytes(), tls)?),
            (None, None) if authorization.is_some() => None,
            _ => return Err(OutputError::Incomplete),
        };
        let expires = given(status.expiration_timestamp).map(|text| text.parse::<Timestamp>()).transpose()?;
        // A credential that has expired already, by a wrong clock, would run the plugin for each request. It serves
        // until a 401 instead.
        Ok(Credential { authorization, identity, expires: expires.filter(|time| *time > Timestamp::now()) })
    }

    fn status(&self, output: &[u8]) -> Result<ExecCredentialStatus, OutputError> {
        Ok(match self {
            // client-go takes YAML as well as JSON.
            Self::ExecCredential => {
                serde_saphyr::from_slice::<ExecCredential>(output).or(Err(OutputError::NoStatus))?.status
            }
            Self::Json { token_key, expiry_key } => ExecCredentialStatus {
                token: Some(string_at(output, token_key)?),
                expiration_timestamp: expiry_key.as_ref().map(|key| string_at(output, key)).transpose()?,
                ..Default::default()
            },
            Self::BareToken => {
                ExecCredentialStatus { token: Some(String::from_utf8_lossy(output).into()), ..Default::default() }
            }
        })
    }
}

/// Follows a JSONPath of plain keys and indexes, such as `{.credential.access_token}` or `$.tokens[0]`.
fn string_at(json: &[u8], path: &str) -> Result<String, OutputError> {
    let steps = path.split(['{', '}', '$', '.', '[', ']', '\'', '"']).filter(|step| !step.is_empty());
    let pointer: String = steps.map(|step| format!("/{step}")).collect();
    let value: Value = serde_json::from_slice(json).unwrap_or_default();
    let found = value.pointer(&pointer).and_then(Value::as_str);
    found.map(str::to_owned).ok_or_else(|| OutputError::NoStringAt(path.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_key_is_found_in_each_spelling() {
        let json = br#"{"credential": {"token": "t"}, "list": ["t"]}"#;
        for path in ["{.credential.token}", "\"{.credential.token}\"", "credential.token", "$['list'][0]"] {
            assert_eq!(string_at(json, path).unwrap(), "t", "{path}");
        }
        assert!(matches!(string_at(json, "{.credential}"), Err(OutputError::NoStringAt(_))));
    }
}
