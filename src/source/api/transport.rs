//! Connections to the API server, directly or through a proxy.
//!
//! kube's own client speaks only HTTP/1.1, where a quiet watch can't be told from a dead one, and refuses an X.509 v1
//! client certificate. So the connections are made here, under kube's layers and with kube's TLS settings.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::HeaderValue;
use hyper::rt::{Read, Write};
use hyper::{Request, Response, Uri};
use hyper_rustls::builderstates::WantsProtocols1;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use percent_encoding::percent_decode_str;
use rustls::sign::SingleCertAndKey;
use tower::timeout::Timeout;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};
use tower_http::decompression::DecompressionLayer;

use super::access::Access;
use super::error::Error;
use super::identity::Identity;
use super::setup_error::SetupError;

/// This covers TCP, any proxy and TLS together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection that has brought nothing for this long gets an HTTP/2 ping. The two times are client-go's.
const PING_AFTER: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// TCP's keepalive stands in for pings under HTTP/1, and gives up after the same time.
const KEEPALIVE_PROBES: u32 = 3;

pub type Body = UnsyncBoxBody<Bytes, BoxError>;
type Pool = BoxCloneSyncService<Request<Full<Bytes>>, Response<Incoming>, BoxError>;

/// A pool of connections. Under HTTP/2, all lists and watches share one.
pub struct Transport {
    service: BoxCloneSyncService<Request<Full<Bytes>>, Response<Body>, BoxError>,
    /// The host and any proxy, as errors name them.
    route: String,
}

impl Transport {
    /// Connects only when a request needs it, and then presents `identity`.
    pub fn new(access: &Access, identity: Option<&Identity>) -> Result<Self, SetupError> {
        let config = &access.config;
        let setup_error = |error: kube::Error| SetupError::Headers(error.into());
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .layer(DecompressionLayer::new().gzip(!config.disable_compression))
            .option_layer(config.auth_layer().map_err(setup_error)?)
            .layer(config.extra_headers_layer().map_err(setup_error)?)
            .service(pool(access, identity)?)
            .map_response(|response| response.map(BodyExt::boxed_unsync));
        let route = match config.proxy_url.as_ref().and_then(|url| url.authority()?.as_str().rsplit('@').next()) {
            Some(proxy) => format!("{} through the proxy {proxy}", access.host()),
            None => access.host(),
        };
        Ok(Self { service: BoxCloneSyncService::new(service), route })
    }

    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, Error> {
        let sending = ServiceExt::oneshot(self.service.clone(), request.map(Full::new));
        sending.await.map_err(|error| Error::of_connection(&self.route, error))
    }
}

fn pool(access: &Access, identity: Option<&Identity>) -> Result<Pool, SetupError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(PING_AFTER));
    tcp.set_keepalive_interval(Some(PING_TIMEOUT / KEEPALIVE_PROBES));
    tcp.set_keepalive_retries(Some(KEEPALIVE_PROBES));
    let to_server = tls(access, identity)?;
    Ok(match access.config.proxy_url.clone() {
        None => pool_over(tcp, to_server),
        Some(proxy) if proxy.scheme_str() == Some("socks5") => pool_over(SocksV5::new(proxy, tcp), to_server),
        Some(proxy) => {
            let authorization = proxy_authorization(&proxy);
            let mut tunnel = Tunnel::new(proxy, tls(access, identity)?.enable_http1().wrap_connector(tcp));
            if let Some(authorization) = authorization {
                tunnel = tunnel.with_auth(authorization);
            }
            pool_over(tunnel, to_server)
        }
    })
}

fn pool_over<C>(connector: C, tls: HttpsConnectorBuilder<WantsProtocols1>) -> Pool
where
    C: Service<Uri> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin,
    C::Future: Send,
    C::Error: Into<BoxError>,
{
    let connector = Timeout::new(tls.enable_all_versions().wrap_connector(connector), CONNECT_TIMEOUT);
    let client = Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        // The pool takes an HTTP/2 connection for idle between requests, though watches run on it.
        .pool_idle_timeout(None)
        .http2_keep_alive_interval(PING_AFTER)
        .http2_keep_alive_timeout(PING_TIMEOUT)
        .http2_keep_alive_while_idle(true)
        .build(connector.map_future(Box::pin));
    BoxCloneSyncService::new(ServiceExt::map_err(client, BoxError::from))
}

/// Sets up a connector that uses TLS for `https` URLs, and none for `http`.
fn tls(access: &Access, identity: Option<&Identity>) -> Result<HttpsConnectorBuilder<WantsProtocols1>, SetupError> {
    let mut settings = access.tls.clone();
    // A resumed session would keep the certificate that the first handshake presented.
    settings.resumption = rustls::client::Resumption::disabled();
    if let Some(identity) = identity {
        settings.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity.clone()));
    }
    let builder = HttpsConnectorBuilder::new().with_tls_config(settings).https_or_http();
    let Some(name) = &access.config.tls_server_name else { return Ok(builder) };
    let no_name = |_| SetupError::TlsServerName(name.clone());
    Ok(builder.with_server_name_resolver(FixedServerNameResolver::new(name.clone().try_into().map_err(no_name)?)))
}

/// Makes the header for the `USER:PASSWORD@` of a proxy's URL.
fn proxy_authorization(proxy: &Uri) -> Option<HeaderValue> {
    let (user_and_password, _) = proxy.authority()?.as_str().split_once('@')?;
    let decoded: Vec<u8> = percent_decode_str(user_and_password).collect();
    format!("Basic {}", BASE64_STANDARD.encode(decoded)).try_into().ok()
}
