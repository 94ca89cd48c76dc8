//! A worker's UDP flows: one for each client socket, with a connected socket of its own to an endpoint.

mod flow;
mod outbox;
mod resting;

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use slab::Slab;

use flow::Fate;
pub use flow::{ANSWER_TIMEOUT, Flow, rest_session};
pub use outbox::Outbox;
pub use resting::{Resting, SourcePort};

use super::listener::Listener;
use super::poll::Slot;
use super::worker::Context;
use crate::balance::{Lease, Millis};
use crate::model::EndpointScope;
use crate::stats::Counter;
use crate::sys;

const BATCHES_PER_TURN: usize = 4;
/// How many flows an eviction passes over because they are busy or await an answer.
const MAX_SPARED: usize = 16;
/// DNS makes a flow for each query, and a new socket costs a third of that. With this many flows, the oldest has been
/// silent for about as long as a closed port would stay unused, so its socket is as safe as a new one. That
/// holds only for DNS: in other protocols an endpoint may send again long after its first answer.
const REUSE_FROM: usize = 4096;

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
        Self { listener: identity(listener), client, local }
    }
}

#[derive(Default)]
pub struct Flows {
    slab: Slab<Flow>,
    /// Without the retired ones, which only wait for answers.
    by_key: HashMap<FlowKey, Slot>,
    /// The slab indices of each listener's flows, so that closing a listener does not walk those of all the others.
    by_listener: HashMap<usize, HashSet<u32>>,
    /// For each Service, its flows in the order in which they were last seen to be in use, with that time. A busy flow
    /// is moved back only when it comes up for eviction, which keeps the work out of the path of each datagram.
    ages: HashMap<usize, VecDeque<(Slot, Millis)>>,
}

fn identity(listener: &Arc<Listener>) -> usize {
    Arc::as_ptr(listener).addr()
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
        let mut inbox = std::mem::take(&mut context.inbox);
        let (stats, admission) = (&listener.port.stats, listener.admission.load());
        for _ in 0..BATCHES_PER_TURN {
            let received = sys::receive_datagrams(listener.socket.as_fd(), &mut inbox, |datagram, data| {
                // No rule sends us a broadcast, so it would be a way round them.
                if datagram.to_many || !admission.accept_policy.admits(datagram.client.ip()) {
                    return stats.count(Counter::NotAllowed);
                }
                let key = FlowKey::new(listener, datagram.client, datagram.local);
                if let Err(reason) = self.forward(listener, &admission.scope, key, data, context) {
                    stats.count(reason);
                }
            });
            if received.ok() != Some(sys::BATCH) {
                break;
            }
        }
        context.inbox = inbox;
    }

    fn forward(
        &mut self,
        listener: &Arc<Listener>,
        scope: &EndpointScope,
        key: FlowKey,
        data: &[u8],
        context: &mut Context,
    ) -> Result<(), Counter> {
        let known = self.by_key.get(&key).copied();
        let slot = match known.and_then(|slot| live(&mut self.slab, slot)) {
            Some(flow) if flow.may_keep_endpoint(scope) => flow.slot,
            Some(flow) => {
                flow.retire(context.now);
                self.by_key.remove(&key);
                self.open(listener, key, context)?
            }
            None => self.open(listener, key, context).inspect(|_| listener.port.stats.count(Counter::Connections))?,
        };
        self.drive(slot, context, |flow, context| flow.send(data, context));
        Ok(())
    }

    fn open(&mut self, listener: &Arc<Listener>, key: FlowKey, context: &mut Context) -> Result<Slot, Counter> {
        let (port, admission) = (&listener.port, listener.admission.load());
        let policy = admission.scope.policy(key.client.ip());
        let lease = port.pick(policy, key.client.ip(), &[], context.now).ok_or(Counter::NoEndpoints)?;
        if !port.has_room() {
            let may_keep_source =
                admission.scope == EndpointScope::Outside || context.shared.options.preserve_client_ip;
            if port.is_dns()
                && !may_keep_source
                && context.shared.files.has_plenty()
                && let Some(slot) = self.take_reusable(listener, lease.address)
            {
                return Ok(self.reuse(slot, key, lease, context.now));
            }
            if !port.is_dns() && context.shared.resting.is_full() {
                return Err(Counter::Overload);
            }
            // One eviction makes room. The second lets a Service shrink to its share once others need files too.
            if (0..2).take_while(|_| !port.has_room() && self.evict(listener, context)).count() == 0 && !port.has_room()
            {
                return Err(Counter::Overload);
            }
        }
        let slot = context.poll.slot(self.slab.vacant_key());
        self.insert(Flow::open(slot, listener, key, lease, context).ok_or(Counter::Undeliverable)?);
        Ok(slot)
    }

    /// One of the Service's oldest flows, if its socket can serve a new client of this endpoint as it is.
    fn take_reusable(&mut self, listener: &Arc<Listener>, endpoint: SocketAddr) -> Option<Slot> {
        let ages = self.ages.get_mut(&service_of(listener)).filter(|ages| ages.len() >= REUSE_FROM)?;
        let index = ages.iter().take(MAX_SPARED).position(|(slot, seen)| {
            live(&mut self.slab, *slot).is_some_and(|flow| {
                flow.lease.address == endpoint
                    && Arc::ptr_eq(&flow.listener, listener)
                    && !flow.was_used_after(*seen)
                    && flow.is_settled()
            })
        })?;
        ages.remove(index).map(|(slot, _)| slot)
    }

    fn reuse(&mut self, slot: Slot, key: FlowKey, lease: Lease, now: Millis) -> Slot {
        let flow = &mut self.slab[slot.index as usize];
        self.by_key.remove(&flow.key);
        self.by_key.insert(key, slot);
        flow.reassign(key, lease);
        flow.listener.port.stats.count(Counter::EvictedFlows);
        self.ages.entry(service_of(&flow.listener)).or_default().push_back((slot, now));
        slot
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
        self.by_listener.entry(flow.key.listener).or_default().insert(flow.slot.index);
        self.slab.insert(flow);
    }

    /// Ends the oldest flow of the listener's own Service.
    fn evict(&mut self, listener: &Listener, context: &mut Context) -> bool {
        let Some(ages) = self.ages.get_mut(&service_of(listener)) else { return false };
        let mut spared = 0;
        while let Some((slot, seen)) = ages.pop_front() {
            let Some(flow) = live(&mut self.slab, slot) else { continue };
            if spared < MAX_SPARED && (flow.was_used_after(seen) || flow.awaits_answer(context.now)) {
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
        if let Some(indices) = self.by_listener.get_mut(&flow.key.listener) {
            indices.remove(&slot.index);
        }
        if !flow.retired {
            self.by_key.remove(&flow.key);
        }
    }

    fn slots_of(&self, listener: &Arc<Listener>) -> Vec<Slot> {
        let indices = self.by_listener.get(&identity(listener)).into_iter().flatten();
        indices.map(|index| self.slab[*index as usize].slot).collect()
    }

    pub fn retire_listener(&mut self, listener: &Arc<Listener>, now: Millis) {
        for slot in self.slots_of(listener) {
            let flow = &mut self.slab[slot.index as usize];
            self.by_key.remove(&flow.key);
            flow.retire(now);
        }
    }

    pub fn close_listener(&mut self, listener: &Arc<Listener>, context: &mut Context) {
        for slot in self.slots_of(listener) {
            self.remove(slot, context);
        }
    }

    /// The next datagram of each of their clients opens a new flow.
    pub fn close_bound_to(&mut self, lost: &[IpAddr], context: &mut Context) {
        let is_stranded =
            |flow: &&Flow| sys::local_address(&flow.socket).is_some_and(|local| lost.contains(&local.ip()));
        let stranded: Vec<_> = self.iter().filter(is_stranded).map(|flow| flow.slot).collect();
        for slot in stranded {
            self.remove(slot, context);
        }
    }

    pub fn sweep(&mut self, context: &mut Context) {
        let now = context.now;
        context.shared.resting.sweep(now);
        let timeout = context.shared.options.udp_idle_timeout.as_millis() as Millis;
        let expired: Vec<_> = self.iter().filter(|flow| flow.has_expired(timeout, now)).map(|flow| flow.slot).collect();
        for slot in expired {
            self.remove(slot, context);
        }
        self.ages.retain(|_, ages| {
            ages.retain(|(slot, _)| live(&mut self.slab, *slot).is_some());
            !ages.is_empty()
        });
        self.by_listener.retain(|_, indices| !indices.is_empty());
        if self.slab.is_empty() {
            *self = Self::default();
        }
    }
}
