//! Client certificates and CAs in the forms that client-go takes. The shared API server takes no certificates, so a
//! mock checks the handshake's signature and tells which certificate it saw.

use std::fs;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme};
use serde_json::json;

use super::{assert_connects, assert_exits};
use crate::api_load::mock::{Mock, Reply, Request, Verb};
use crate::harness::{Cluster, Launch};

/// The CA is X.509 v1 too. Paths are relative to the kubeconfig.
const TRUST: &str = "certificate-authority: ca-v1.crt";

fn pem(name: &str) -> String {
    fs::read_to_string(format!("{}/tests/e2e/kubeconfig/pki/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn der(name: &str) -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(pem(name).as_bytes()).unwrap()
}

/// The file as a quoted `-data` value, folded as `base64` folds it.
fn data(name: &str) -> String {
    let mut text = BASE64_STANDARD.encode(pem(name));
    text.insert(76, '\n');
    json!(text).to_string()
}

/// Takes any certificate whose key has signed the handshake.
#[derive(Debug)]
struct AnyIssuer(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for AnyIssuer {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        unreachable!("the mock speaks only TLS 1.3")
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = webpki::spki_for_anchor(&webpki::anchor_from_trusted_cert(certificate).unwrap());
        verify_tls13_signature_with_raw_key(message, &key, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

/// Starts the mock, and puts every certificate and key beside the kubeconfig.
fn tls_mock(c: &Cluster, answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Mock {
    for name in
        ["ca-v1.crt", "rsa-v1.crt", "rsa-pkcs1.key", "ec-v1.crt", "ec-sec1.key", "ed25519-v3.crt", "ed25519-pkcs8.key"]
    {
        fs::write(format!("/run/{name}"), pem(name)).unwrap();
    }
    #[expect(deprecated, reason = "ring is the provider that the proxy is built with")]
    let builder = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let builder = builder.with_protocol_versions(&[&rustls::version::TLS13]).unwrap();
    let verifier = Arc::new(AnyIssuer(builder.crypto_provider().signature_verification_algorithms));
    let key = PrivateKeyDer::from_pem_slice(pem("ec-sec1.key").as_bytes()).unwrap();
    let tls = builder.with_client_cert_verifier(verifier).with_single_cert(vec![der("server.crt")], key).unwrap();
    Mock::with_tls(c, Some(tls.into()), answer)
}

#[track_caller]
fn assert_presents(mock: &Mock, launch: Launch, certificate: &str) {
    assert_connects(launch);
    let lists = mock.await_requests("services", Verb::List, 1);
    assert_eq!(lists.last().unwrap().certificate, Some(der(certificate)), "not {certificate}");
}

#[test]
fn every_version_of_certificate_and_format_of_key_works() {
    let c = Cluster::new();
    let mock = tls_mock(&c, Request::usual_reply);
    for (certificate, key) in
        [("rsa-v1.crt", "rsa-pkcs1.key"), ("ec-v1.crt", "ec-sec1.key"), ("ed25519-v3.crt", "ed25519-pkcs8.key")]
    {
        let user = format!("client-certificate: {certificate}, client-key: {key}");
        assert_presents(&mock, mock.proxy_with(&c, TRUST, &user), certificate);
    }
    // The kubelet keeps both in one file.
    fs::write("/run/both.pem", pem("ec-v1.crt") + &pem("ec-sec1.key")).unwrap();
    let launch = mock.proxy_with(&c, TRUST, "client-certificate: both.pem, client-key: both.pem");
    assert_presents(&mock, launch, "ec-v1.crt");
}

#[test]
fn data_beats_a_file_unless_it_is_empty() {
    let c = Cluster::new();
    let mock = tls_mock(&c, Request::usual_reply);
    let files = "client-certificate: ec-v1.crt, client-key: ec-sec1.key";
    let cluster = format!("certificate-authority: missing, certificate-authority-data: {}", data("ca-v1.crt"));
    let user =
        format!("{files}, client-certificate-data: {}, client-key-data: {}", data("rsa-v1.crt"), data("rsa-pkcs1.key"));
    assert_presents(&mock, mock.proxy_with(&c, &cluster, &user), "rsa-v1.crt");

    let cluster = format!("{TRUST}, certificate-authority-data: ''");
    let user = format!("{files}, client-certificate-data: '', client-key-data: '', tokenFile: '', username: ''");
    assert_presents(&mock, mock.proxy_with(&c, &cluster, &user), "ec-v1.crt");
}

#[test]
fn a_plugin_can_give_a_v1_certificate_and_a_token_with_it() {
    let c = Cluster::new();
    let mock = tls_mock(&c, Request::usual_reply);
    let status =
        json!({"clientCertificateData": pem("rsa-v1.crt"), "clientKeyData": pem("rsa-pkcs1.key"), "token": "too"});
    fs::write("/run/credential", json!({"kind": "ExecCredential", "status": status}).to_string()).unwrap();
    let launch = mock.proxy_with(&c, TRUST, "exec: {command: /bin/cat, args: [/run/credential]}");
    assert_presents(&mock, launch, "rsa-v1.crt");
    assert_eq!(mock.requests()[0].header("authorization"), Some("Bearer too"));
}

#[test]
fn a_certificate_without_its_key_is_fatal() {
    let c = Cluster::new();
    let mock = tls_mock(&c, Request::usual_reply);
    for (key, words) in [
        (", client-key: ec-sec1.key", "does not belong"),
        (", client-key: ca-v1.crt", "not an unencrypted PEM key"),
        (", client-key: missing", "/run/missing"),
        ("", "no client-key"),
    ] {
        let launch = mock.proxy_with(&c, TRUST, &format!("client-certificate: rsa-v1.crt{key}"));
        assert_exits(launch, &[c.kubeconfig(), words]);
    }
}

#[test]
fn a_rotated_ca_and_certificate_are_picked_up() {
    let c = Cluster::new();
    let mock = tls_mock(&c, |request| {
        if request.certificate == Some(der("ec-v1.crt")) { request.usual_reply() } else { Reply::failure(401) }
    });
    fs::write("/run/ca-v1.crt", pem("ed25519-v3.crt")).unwrap();
    fs::write("/run/own.crt", pem("rsa-v1.crt")).unwrap();
    fs::write("/run/own.key", pem("rsa-pkcs1.key")).unwrap();
    let proxy = mock.proxy_with(&c, TRUST, "client-certificate: own.crt, client-key: own.key").spawn();
    proxy.await_log(&["UnknownIssuer"]);
    fs::write("/run/ca-v1.crt", pem("ca-v1.crt")).unwrap();
    proxy.await_log(&["answered 401"]);
    fs::write("/run/own.crt", pem("ec-v1.crt")).unwrap();
    fs::write("/run/own.key", pem("ec-sec1.key")).unwrap();
    proxy.await_ready();
}
