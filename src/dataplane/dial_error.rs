//! Why a dial to an endpoint failed, and what follows from that.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

use super::loops::DialPath;
use super::port::ServedPort;
use crate::balance::{Backend, Millis};
use crate::model::Protocol;
use crate::stats::{Counter, endpoint_log};

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("it leads back to the proxy")]
    Loop,
    #[error("it is a node port, and the client is a node among the endpoints")]
    RoundTrip,
    #[error(transparent)]
    Refused(io::Error),
    #[error(transparent)]
    Unreachable(io::Error),
    #[error("it did not answer in time")]
    Timeout,
    /// This node has run out of file descriptors, memory or source ports.
    #[error(transparent)]
    Local(io::Error),
}

/// Whose fault it is if a dial is refused or gets no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    Endpoint,
    /// A plugin may have blocked it for having the node's address. Ejecting the endpoint would then take it from the
    /// clients that keep their own.
    Unclear,
}

impl DialError {
    /// Interprets the kernel's error for a dial that took this path.
    pub fn classify(path: DialPath, error: io::Error) -> Self {
        match path {
            // The failure shows that nobody else has a shadowed address.
            DialPath::Loop | DialPath::Shadowed => Self::Loop,
            DialPath::RoundTrip => Self::RoundTrip,
            DialPath::Clear => match Errno::from_io_error(&error) {
                Some(Errno::CONNREFUSED | Errno::CONNRESET) => Self::Refused(error),
                Some(Errno::TIMEDOUT) => Self::Timeout,
                Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC) => Self::Local(error),
                Some(Errno::ADDRNOTAVAIL | Errno::ADDRINUSE | Errno::AGAIN) => Self::Local(error),
                _ => Self::Unreachable(error),
            },
        }
    }

    fn counter(&self) -> Counter {
        match self {
            Self::Loop | Self::RoundTrip => Counter::DialLoop,
            Self::Refused(_) => Counter::DialRefused,
            Self::Unreachable(_) => Counter::DialUnreachable,
            Self::Timeout => Counter::DialTimeout,
            Self::Local(_) => Counter::DialLocal,
        }
    }

    /// An endpoint is not to blame for this node's shortage, nor for who the client is.
    fn ejects_endpoint(&self) -> bool {
        !matches!(self, Self::Local(_) | Self::RoundTrip)
    }

    /// The cause as the log gives it. It has the word of the metric's `reason`.
    fn cause(&self, protocol: Protocol, blame: Blame) -> String {
        let cause = match (self, protocol) {
            (Self::Refused(_), Protocol::Tcp) => "connection refused".to_owned(),
            (Self::Refused(_), Protocol::Udp) => "datagram refused (port unreachable)".to_owned(),
            (Self::Unreachable(error), _) => format!("unreachable ({error})"),
            (Self::Timeout, _) => format!("timeout ({self})"),
            (Self::Loop | Self::RoundTrip, _) => format!("loop ({self})"),
            (Self::Local(error), _) => format!("local ({error})"),
        };
        match blame {
            Blame::Endpoint => cause,
            Blame::Unclear => cause + "; the dial had the node's address, which a NetworkPolicy may not admit",
        }
    }

    /// Counts and logs the failure, and ejects the endpoint if it is to blame.
    pub fn report(&self, port: &ServedPort, backend: &Backend, blame: Blame, now: Millis) {
        port.stats.count(self.counter());
        backend.errors.fetch_add(1, Relaxed);
        tracing::debug!("{}: endpoint {} failed: {self}", port.key, backend.address);
        if !self.ejects_endpoint() {
            return;
        }
        if blame == Blame::Endpoint {
            backend.eject(now);
        }
        // It is no news that an endpoint fails after it has left the Service.
        if backend.left_at().is_none()
            && !backend.is_failing()
            && let Some(backend) = port.balancer.backend(backend.address)
            && backend.mark_failing()
        {
            endpoint_log::note_onset(port.key.clone(), backend, self.cause(port.key.protocol, blame), now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_failure_has_its_counter_and_only_the_endpoints_own_eject_it() {
        for (path, errno, counter, ejects) in [
            (DialPath::Clear, Errno::CONNREFUSED, Counter::DialRefused, true),
            (DialPath::Clear, Errno::HOSTUNREACH, Counter::DialUnreachable, true),
            (DialPath::Clear, Errno::TIMEDOUT, Counter::DialTimeout, true),
            (DialPath::Clear, Errno::MFILE, Counter::DialLocal, false),
            (DialPath::Clear, Errno::ADDRNOTAVAIL, Counter::DialLocal, false),
            (DialPath::Shadowed, Errno::CONNREFUSED, Counter::DialLoop, true),
            (DialPath::RoundTrip, Errno::CONNREFUSED, Counter::DialLoop, false),
        ] {
            let error = DialError::classify(path, errno.into());
            assert_eq!((error.counter(), error.ejects_endpoint()), (counter, ejects), "{errno} on {path:?}");
        }
    }
}
