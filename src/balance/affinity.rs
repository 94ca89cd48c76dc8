//! Which endpoint each client of a Service port last used.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use hashlink::LinkedHashMap;

use super::time::Millis;

/// Past this many clients, the one that connected longest ago is forgotten.
pub const MAX_CLIENTS: usize = 65_536;

/// Holds the endpoint and the time of each client's latest connection, oldest first.
#[derive(Default)]
pub struct Affinity(LinkedHashMap<IpAddr, (SocketAddr, Millis)>);

fn expired(since: Millis, timeout: Duration, now: Millis) -> bool {
    u128::from(now.saturating_sub(since)) >= timeout.as_millis()
}

impl Affinity {
    pub fn get(&self, client: IpAddr, timeout: Duration, now: Millis) -> Option<SocketAddr> {
        self.0.get(&client).filter(|(_, since)| !expired(*since, timeout, now)).map(|(endpoint, _)| *endpoint)
    }

    pub fn set(&mut self, client: IpAddr, endpoint: SocketAddr, timeout: Duration, now: Millis) {
        self.0.insert(client, (endpoint, now));
        while self.0.len() > MAX_CLIENTS || self.0.front().is_some_and(|(_, (_, since))| expired(*since, timeout, now))
        {
            self.0.pop_front();
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = (IpAddr, SocketAddr, Millis)> {
        self.0.iter().map(|(client, (endpoint, since))| (*client, *endpoint, *since))
    }
}
