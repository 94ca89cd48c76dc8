//! Datagrams whose clients wait for a verdict of NetworkPolicy. A resolver would ask again only after five seconds.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::flow::FlowKey;
use crate::balance::Millis;
use crate::dataplane::listener::Listener;
use crate::policy::Direction;

const MAX_DATAGRAMS: usize = 4096;
const MAX_BYTES: usize = 4 << 20;
/// One client may take this fraction of each bound.
const CLIENT_SHARE: usize = 32;

pub struct HeldDatagram {
    pub listener: Arc<Listener>,
    pub key: FlowKey,
    pub data: Box<[u8]>,
    pub class: u8,
    pub since: Millis,
    /// The direction whose verdict it waits for.
    pub direction: Direction,
}

#[derive(Clone, Copy, Default)]
struct Amount {
    datagrams: usize,
    bytes: usize,
}

impl Amount {
    fn and(self, bytes: usize) -> Self {
        Self { datagrams: self.datagrams + 1, bytes: self.bytes + bytes }
    }

    fn fits(self, share: usize) -> bool {
        self.datagrams <= MAX_DATAGRAMS / share && self.bytes <= MAX_BYTES / share
    }
}

#[derive(Default)]
pub struct Held {
    datagrams: VecDeque<HeldDatagram>,
    total: Amount,
    by_client: HashMap<IpAddr, Amount>,
    by_flow: HashMap<FlowKey, Direction>,
    /// The generation of the policies that the datagrams were last tried with.
    pub generation: u64,
}

impl Held {
    pub fn is_empty(&self) -> bool {
        self.datagrams.is_empty()
    }

    /// If the flow has datagrams here, returns the direction whose verdict they wait for.
    pub fn awaited_by(&self, key: FlowKey) -> Option<Direction> {
        self.by_flow.get(&key).copied()
    }

    /// Returns whether there was room.
    pub fn push(&mut self, datagram: HeldDatagram) -> bool {
        let client = datagram.key.client.ip();
        let own = self.by_client.get(&client).copied().unwrap_or_default().and(datagram.data.len());
        let total = self.total.and(datagram.data.len());
        if !own.fits(CLIENT_SHARE) || !total.fits(1) {
            return false;
        }
        self.by_client.insert(client, own);
        self.by_flow.insert(datagram.key, datagram.direction);
        self.total = total;
        self.datagrams.push_back(datagram);
        true
    }

    /// Takes all datagrams out, oldest first.
    pub fn take(&mut self) -> VecDeque<HeldDatagram> {
        std::mem::replace(self, Self { generation: self.generation, ..Self::default() }).datagrams
    }

    /// Drops the listener's datagrams, which would keep its socket open.
    pub fn forget(&mut self, listener: &Arc<Listener>) {
        for datagram in self.take() {
            if !Arc::ptr_eq(&datagram.listener, listener) {
                self.push(datagram);
            }
        }
    }
}
