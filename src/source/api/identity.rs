//! A client certificate and its private key.

use std::sync::Arc;

use rustls::ClientConfig;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

pub type Identity = Arc<CertifiedKey>;

#[derive(Debug, thiserror::Error)]
pub enum IdentityError {
    #[error("the client certificate is not PEM: {0}")]
    CertificateNotPem(pem::Error),
    #[error("the client certificate has no PEM section CERTIFICATE")]
    NoCertificate,
    #[error("the client certificate does not parse: {0}")]
    BadCertificate(webpki::Error),
    #[error("the client key is not an unencrypted PEM key: {0}")]
    KeyNotPem(pem::Error),
    #[error("the client key is unusable: {0}; use RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519")]
    UnusableKey(rustls::Error),
    #[error("the client key does not belong to the client certificate")]
    Mismatch,
}

/// Takes a PEM chain, and a PEM key in PKCS#1, SEC1 or PKCS#8. Other sections are skipped, so one file may hold both.
pub fn from_pem(certificate: &[u8], key: &[u8], tls: &ClientConfig) -> Result<Identity, IdentityError> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(certificate).collect();
    let chain = chain.map_err(IdentityError::CertificateNotPem)?;
    let leaf = chain.first().ok_or(IdentityError::NoCertificate)?;
    let key = PrivateKeyDer::from_pem_slice(key).map_err(IdentityError::KeyNotPem)?;
    let key = tls.crypto_provider().key_provider.load_private_key(key).map_err(IdentityError::UnusableKey)?;

    // rustls compares the keys with a parser that refuses X.509 v1, which MicroK8s issues. The parser for trust
    // anchors takes it, and gives the public key without the header of its outer SEQUENCE.
    let parsed = webpki::anchor_from_trusted_cert(leaf).map_err(IdentityError::BadCertificate)?;
    if key.public_key().is_some_and(|public_key| !public_key.ends_with(&parsed.subject_public_key_info)) {
        return Err(IdentityError::Mismatch);
    }
    Ok(Arc::new(CertifiedKey::new(chain, key)))
}
