//! A client certificate and its private key.

use std::sync::Arc;

use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

pub type Identity = Arc<CertifiedKey>;

/// Takes a PEM chain, and a PEM key in PKCS#1, SEC1 or PKCS#8. Other sections are skipped, so one file may hold both.
pub fn from_pem(certificate: &[u8], key: &[u8], tls: &ClientConfig) -> Result<Identity, String> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(certificate).collect();
    let chain = chain.map_err(|error| format!("the client certificate is not PEM: {error}"))?;
    let leaf = chain.first().ok_or("the client certificate has no PEM section CERTIFICATE")?;
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|error| format!("the client key is not an unencrypted PEM key: {error}"))?;
    let key = tls.crypto_provider().key_provider.load_private_key(key).map_err(|error| {
        format!("the client key is unusable: {error}; use RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519")
    })?;

    // rustls compares the keys with a parser that refuses X.509 v1, which MicroK8s issues. The parser for trust
    // anchors takes it, and gives the public key without the header of its outer SEQUENCE.
    let parsed = webpki::anchor_from_trusted_cert(leaf)
        .map_err(|error| format!("the client certificate does not parse: {error}"))?;
    if key.public_key().is_some_and(|public_key| !public_key.ends_with(&parsed.subject_public_key_info)) {
        return Err("the client key does not belong to the client certificate".into());
    }
    Ok(Arc::new(CertifiedKey::new(chain, key)))
}
