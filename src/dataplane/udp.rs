//! A worker's UDP flows: one for each client socket, with a connected socket of its own to an endpoint.

mod flow;
mod resting;

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use flow::Fate;
pub use flow::Flow;
pub use resting::Resting;

use super::listener::Listener;
use super::poll::Slot;
use super::worker::Context;
use crate::balance::Millis;
use crate::stats::Counter;
use crate::sys;

const DATAGRAMS_PER_TURN: usize = 64;
/// How many flows an eviction passes over because they are busy or await an answer.
const MOST_SPARED: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowKey {
    /// The listener's identity.
    listener: usize,
    pub client: SocketAddr,
    /// Replies must come from here, or conntrack and the client would not know them.
    pub local: Option<IpAddr>,
}

impl FlowKey {
    pub fn new(listener: &Arc<Listener>, client: SocketAddr, local: Option<IpAddr>) -> Self {
        Self { listener: Arc::as_ptr(listener).addr(), client, local }
    }
}

#[derive(Default)]
pub struct Flows {
    slab: Slab<Flow>,
    /// Without the retired ones, which only wait for answers.
    by_key: HashMap<FlowKey, Slot>,
    /// For each Service, its flows in the order in which they were last seen to be in use, with that time. A busy flow
    /// is moved back only when it comes up for eviction, which keeps the work out of the path of each datagram.
    ages: HashMap<usize, VecDeque<(Slot, Millis)>>,
}

fn service_of(listener: &Listener) -> usize {
    Arc::as_ptr(&listener.port.share).addr()
}

fn live(slab: &mut Slab<Flow>, slot: Slot) -> Option<&mut Flow> {
    slab.get_mut(slot.index as usize).filter(|flow| flow.slot == slot)
}

impl Flows {
    pub fn count(&self) -> usize {
        self.slab.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Flow> {
        self.slab.iter().map(|(_, flow)| flow)
    }

    pub fn on_datagrams(&mut self, listener: &Arc<Listener>, context: &mut Context) {
        let mut buffer = std::mem::take(&mut context.buffer);
        let admission = listener.admission.load();
        for _ in 0..DATAGRAMS_PER_TURN {
            match sys::receive_datagram(listener.socket.as_fd(), &mut buffer) {
                // No rule sends us a broadcast, so it would be a way round them.
                Ok(datagram) if datagram.to_many || !admission.gate.admits(datagram.client.ip()) => {
                    listener.port.stats.count(Counter::NotAllowed);
                }
                Ok(datagram) => {
                    let key = FlowKey::new(listener, datagram.client, datagram.local);
                    if let Err(reason) = self.forward(listener, key, &buffer[..datagram.length], context) {
                        listener.port.stats.count(reason);
                    }
                }
                Err(_) => break,
            }
        }
        context.buffer = buffer;
    }

    fn forward(
        &mut self,
        listener: &Arc<Listener>,
        key: FlowKey,
        data: &[u8],
        context: &mut Context,
    ) -> Result<(), Counter> {
        let known = self.by_key.get(&key).copied();
        let slot = match known.and_then(|slot| live(&mut self.slab, slot)) {
            Some(flow) if flow.lease.left_at().is_none() => flow.slot,
            moved => {
                match moved {
                    Some(flow) => {
                        flow.retire(context.now);
                        self.by_key.remove(&key);
                    }
                    None => listener.port.stats.count(Counter::Connections),
                }
                self.open(listener, key, context)?
            }
        };
        self.drive(slot, context, |flow, context| flow.send(data, context));
        Ok(())
    }

    fn open(&mut self, listener: &Arc<Listener>, key: FlowKey, context: &mut Context) -> Result<Slot, Counter> {
        // One eviction makes room. The second lets a Service shrink to its share once others need files too.
        let evicted = (0..2).take_while(|_| !listener.port.has_room() && self.evict(listener, context)).count();
        if evicted == 0 && !listener.port.has_room() {
            return Err(Counter::Overload);
        }
        let slot = context.poll.slot(self.slab.vacant_key());
        self.insert(Flow::open(slot, listener, key, context)?);
        Ok(slot)
    }

    /// Takes on a flow of the previous process.
    pub fn restore(&mut self, context: &mut Context, make: impl FnOnce(Slot) -> Flow) -> io::Result<()> {
        let flow = make(context.poll.slot(self.slab.vacant_key()));
        flow.watch(context)?;
        self.insert(flow);
        Ok(())
    }

    fn insert(&mut self, flow: Flow) {
        if !flow.retired {
            self.by_key.insert(flow.key, flow.slot);
        }
        self.ages.entry(service_of(&flow.listener)).or_default().push_back((flow.slot, flow.last_active));
        self.slab.insert(flow);
    }

    /// Ends the oldest flow of the listener's own Service.
    fn evict(&mut self, listener: &Listener, context: &mut Context) -> bool {
        let Some(ages) = self.ages.get_mut(&service_of(listener)) else { return false };
        let mut spared = 0;
        while let Some((slot, seen)) = ages.pop_front() {
            let Some(flow) = live(&mut self.slab, slot) else { continue };
            // An answer soon after the query is part of the same use.
            if spared < MOST_SPARED && (flow.last_active > seen + 100 || flow.awaits_answer(context.now)) {
                spared += 1;
                ages.push_back((slot, flow.last_active));
                continue;
            }
            flow.listener.port.stats.count(Counter::EvictedFlows);
            self.remove(slot, context);
            return true;
        }
        false
    }

    pub fn on_reply(&mut self, slot: Slot, context: &mut Context) {
        self.drive(slot, context, Flow::receive);
    }

    fn drive(&mut self, slot: Slot, context: &mut Context, step: impl FnOnce(&mut Flow, &mut Context) -> Fate) {
        if live(&mut self.slab, slot).map(|flow| step(flow, context)) == Some(Fate::Over) {
            self.remove(slot, context);
        }
    }

    fn remove(&mut self, slot: Slot, context: &mut Context) {
        let flow = self.slab.remove(slot.index as usize);
        flow.let_go(context);
        if !flow.retired {
            self.by_key.remove(&flow.key);
        }
    }

    pub fn retire_listener(&mut self, listener: &Arc<Listener>, now: Millis) {
        for (_, flow) in self.slab.iter_mut().filter(|(_, flow)| Arc::ptr_eq(&flow.listener, listener)) {
            self.by_key.remove(&flow.key);
            flow.retire(now);
        }
    }

    pub fn close_listener(&mut self, listener: &Arc<Listener>, context: &mut Context) {
        if self.ages.contains_key(&service_of(listener)) {
            self.retain(context, |flow| !Arc::ptr_eq(&flow.listener, listener));
        }
    }

    pub fn sweep(&mut self, context: &mut Context) {
        let now = context.now;
        context.resting.sweep(now);
        let timeout = context.shared.options.udp_idle_timeout.as_millis() as Millis;
        self.retain(context, |flow| !flow.has_expired(timeout, now));
        if self.slab.is_empty() {
            *self = Self::default();
        }
    }

    fn retain(&mut self, context: &mut Context, keep: impl Fn(&Flow) -> bool) {
        let over: Vec<_> = self.iter().filter(|flow| !keep(flow)).map(|flow| flow.slot).collect();
        over.into_iter().for_each(|slot| self.remove(slot, context));
        self.ages.retain(|_, ages| {
            ages.retain(|(slot, _)| live(&mut self.slab, *slot).is_some());
            !ages.is_empty()
        });
    }
}
