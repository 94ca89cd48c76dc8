//! How long a connection waits for a peer that has stopped answering.

use std::time::Duration;

use socket2::TcpKeepalive;

const SHORT_TIMEOUT: Duration = Duration::from_secs(60);
/// Probes that begin this soon keep conntrack's entry for a half-closed connection.
const FIRST_PROBE_SECONDS: u64 = 30;
const PROBE_INTERVAL_SECONDS: u64 = 10;
/// The kernel takes up to 127.
const MAX_PROBES: u64 = 120;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// The peer may be asleep, or the network down for a while, and a direct connection would outlast that.
    Long,
    /// The endpoint has left the Service or a peer has sent its FIN, so silence most likely means that it is gone.
    Short,
}

impl Patience {
    /// `peer_timeout` is the setting of that name.
    pub fn timeout(self, peer_timeout: Duration) -> Duration {
        match self {
            Self::Long => peer_timeout,
            Self::Short => peer_timeout.min(SHORT_TIMEOUT),
        }
    }
}

/// Keepalive that gives up after `timeout` of silence, or less than one interval later.
pub fn keepalive(timeout: Duration) -> TcpKeepalive {
    let (idle, interval, probes) = schedule(timeout.as_secs());
    TcpKeepalive::new()
        .with_time(Duration::from_secs(idle))
        .with_interval(Duration::from_secs(interval))
        .with_retries(probes as u32)
}

fn schedule(timeout: u64) -> (u64, u64, u64) {
    let idle = (timeout / 2).clamp(1, FIRST_PROBE_SECONDS);
    let probing = timeout.saturating_sub(idle).max(1);
    let interval = (probing / 3).clamp(1, PROBE_INTERVAL_SECONDS).max(probing.div_ceil(MAX_PROBES));
    (idle, interval, probing.div_ceil(interval))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_probes_last_for_the_timeout_and_are_within_the_kernels_limits() {
        assert_eq!([60, 900].map(schedule), [(30, 10, 3), (30, 10, 87)]);
        for timeout in 5..=86_400 {
            let (idle, interval, probes) = schedule(timeout);
            assert!((timeout..timeout + interval).contains(&(idle + interval * probes)), "{timeout} s");
            assert!((3..=127).contains(&probes), "{probes} probes for {timeout} s");
        }
    }
}
