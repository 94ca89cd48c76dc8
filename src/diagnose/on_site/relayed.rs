//! Dials a Service's own addresses through the running proxy, as a client would. The proxy counts these as traffic.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use socket2::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::addresses;
use super::vantage::Vantage;
use crate::admin::control::report::{Dial, Level, PortReport, ServiceDials};
use crate::diagnose::cause::SiteCause;
use crate::diagnose::dial::{self, DIAL_TIMEOUT};
use crate::model::{PolicyMode, Protocol};

/// An endpoint that speaks first, or a proxy that finds none, has this long before the client closes.
const GREETING_TIMEOUT: Duration = Duration::from_millis(100);
/// Most servers close as soon as their client has.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// What the proxy's own dials have shown of the endpoints that the client may use.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Endpoints {
    OneAnswers,
    Unproven,
}

pub async fn dial(port: &mut PortReport, vantage: &Vantage, policy_mode: PolicyMode) {
    let mut dials = Vec::new();
    for dialled in addresses::to_dial(port, vantage) {
        let frontend = &port.frontends[dialled.frontend];
        let usable = || port.used_by(frontend).filter(|endpoint| endpoint.takes_client(policy_mode));
        let endpoints = if usable().any(|endpoint| endpoint.dial.is_answered()) {
            Endpoints::OneAnswers
        } else {
            Endpoints::Unproven
        };
        let is_worth_it = match (vantage, port.protocol) {
            // The proxy would eject an endpoint that is closed only to the node, and so take it from its clients.
            (Vantage::Node, _) if usable().any(|endpoint| endpoint.dial_is_inconclusive) => false,
            // Silence tells something only if every endpoint that the proxy may choose answers.
            (_, Protocol::Udp) => {
                endpoints == Endpoints::OneAnswers && usable().all(|endpoint| endpoint.dial != Dial::Silent)
            }
            (_, Protocol::Tcp) => usable().next().is_some(),
        };
        if is_worth_it {
            let (protocol, datagram) = (port.protocol, dial::datagram_for(port.port));
            dials.push(async move {
                (dialled.frontend, one(vantage, protocol, dialled.address, datagram, endpoints).await)
            });
        }
    }
    for (frontend, dial) in join_all(dials).await {
        port.frontends[frontend].dials.push(ServiceDials { dial, count: 1, endpoints: Vec::new() });
    }
}

async fn one(
    vantage: &Vantage,
    protocol: Protocol,
    address: SocketAddr,
    datagram: &[u8],
    endpoints: Endpoints,
) -> Dial {
    let socket = match vantage.connect(protocol, address) {
        Ok(socket) => socket,
        Err(error) => return dial::failed(&error),
    };
    match protocol {
        Protocol::Tcp => over_tcp(socket, endpoints).await,
        Protocol::Udp => match dial::await_answer(socket, protocol, datagram, DIAL_TIMEOUT).await {
            Dial::Silent => Dial::Timeout,
            other => other,
        },
    }
}

/// The handshake is the proxy's. Bytes or a FIN can only have come from an endpoint.
async fn over_tcp(socket: Socket, endpoints: Endpoints) -> Dial {
    let started = Instant::now();
    let mut stream = match timeout(DIAL_TIMEOUT, dial::connected(socket)).await {
        Ok(Ok(stream)) => stream,
        Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionReset => return Dial::Reset,
        Ok(Err(error)) => return dial::failed(&error),
        Err(_) => return Dial::Timeout,
    };
    let answered = Dial::Answered { micros: started.elapsed().as_micros() as u64 };
    // Closing with unread bytes would send a reset, so there is room for any usual greeting.
    let mut greeting = [0; 4096];
    let heard = match timeout(GREETING_TIMEOUT, stream.read(&mut greeting)).await {
        Ok(Err(_)) => return Dial::Reset,
        Ok(Ok(_)) => return answered,
        Err(_) => {
            let limit = if endpoints == Endpoints::OneAnswers { CLOSE_TIMEOUT } else { DIAL_TIMEOUT };
            let closing = async {
                stream.shutdown().await?;
                stream.read(&mut greeting).await
            };
            timeout(limit, closing).await
        }
    };
    match heard {
        Ok(Ok(_)) => answered,
        // Some servers reset a client that closes without a request.
        Ok(Err(_)) | Err(_) => Dial::Accepted,
    }
}

/// What was seen beats what was inferred: if an endpoint has answered this very client at every address, the proxy's
/// faults, which it drew from its own dials, don't stop the client.
pub fn judge(port: &mut PortReport) -> Vec<(Level, SiteCause)> {
    let mut causes = Vec::new();
    for frontend in &port.frontends {
        if let (Some(address), Some(ServiceDials { dial, .. })) = (frontend.reached_at, frontend.dials.first())
            && dial.has_failed()
        {
            causes.push((Level::Fault, SiteCause::NotRelayed { address, dial: dial.clone() }));
        }
    }
    let is_answered_everywhere =
        port.frontends.iter().all(|frontend| frontend.dials.first().is_some_and(|dials| dials.dial.is_answered()));
    if is_answered_everywhere && !port.frontends.is_empty() {
        for finding in &mut port.findings {
            finding.level = finding.level.min(Level::Warning);
        }
    }
    causes
}
