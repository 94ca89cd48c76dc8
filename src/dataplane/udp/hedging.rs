//! Sends an overdue query on port 53 to a second endpoint, and ejects the first if it turns out to be silent.
//!
//! The second leg is a flow of its own that is retired from the start, so it only passes on answers.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::IpAddr;

use foldhash::HashMap;
use rustix::io::Errno;

use super::flow::UdpFlow;
use super::queries::{Answer, Leg, Progress};
use super::table::Table;
use crate::balance::Millis;
use crate::dataplane::context::Context;
use crate::dataplane::poll::Slot;
use crate::stats::Counter;
use crate::sys::Datagrams;

/// In each second, a client's first overdue queries are all hedged, as long as the worker has not hedged too many that
/// way.
const FREE_FOR_CLIENT: u32 = 5;
const FREE_FOR_WORKER: u32 = 200;
/// Of a client's further ones, one in this many is.
const SAMPLED: u32 = 10;
/// The memory that busy flows may take in each second for queries beyond their own allowance.
const EXTRA_BYTES: usize = 1 << 20;

/// Bounds the extra load on name servers that are alive, and may be slow because they have too much already.
#[derive(Default)]
struct Budget {
    second: Millis,
    overdue: HashMap<IpAddr, u32>,
    free_hedges: u32,
    extra_bytes: usize,
}

impl Budget {
    fn renew(&mut self, now: Millis) {
        if now / 1000 != self.second {
            *self = Self { second: now / 1000, ..Self::default() };
        }
    }

    fn allows_extra(&mut self, bytes: usize, now: Millis) -> bool {
        self.renew(now);
        self.extra_bytes += bytes;
        self.extra_bytes <= EXTRA_BYTES
    }

    fn allows(&mut self, client: IpAddr, now: Millis) -> bool {
        self.renew(now);
        let overdue = self.overdue.entry(client).or_default();
        *overdue += 1;
        let is_free = *overdue <= FREE_FOR_CLIENT && self.free_hedges < FREE_FOR_WORKER;
        self.free_hedges += u32::from(is_free);
        is_free || overdue.is_multiple_of(SAMPLED)
    }
}

#[derive(Default)]
pub struct Hedging {
    /// The times at which flows have a query overdue, unless it has been answered by then.
    checks: BinaryHeap<Reverse<(Millis, Slot)>>,
    budget: Budget,
}

impl Hedging {
    pub fn next_check(&self) -> Option<Millis> {
        self.checks.peek().map(|Reverse((due, _))| *due)
    }

    /// Follows a query that the flow has just passed on, if there is a second endpoint for it.
    pub fn follow(&mut self, flow: &mut UdpFlow, query: Datagrams<'_>, now: Millis) {
        if flow.listener.port.has_several_endpoints()
            && let Some(due) =
                flow.queries.push(query, flow.endpoint.answer_time(), now, |bytes| self.budget.allows_extra(bytes, now))
        {
            self.checks.push(Reverse((due, flow.slot)));
        }
    }

    pub fn hedge_overdue(&mut self, table: &mut Table, context: &mut Context) {
        while self.next_check().is_some_and(|due| due <= context.now)
            && let Some(Reverse((_, slot))) = self.checks.pop()
        {
            if self.choose_queries(table, slot, context.now) {
                send_overdue(table, slot, context);
            }
        }
    }

    /// Defers the overdue queries that the budget has no room for, and returns whether any are left.
    fn choose_queries(&mut self, table: &mut Table, slot: Slot, now: Millis) -> bool {
        let Some(flow) = table.get(slot) else { return false };
        let mut has_any = false;
        for query in flow.queries.iter_mut().filter(|query| query.is_overdue(now)) {
            // What an ejected endpoint had would have gone to the others anyway.
            if flow.endpoint.is_ejected(now)
                || (query.progress == Progress::Waiting && self.budget.allows(flow.state.client.ip(), now))
            {
                has_any = true;
            } else if let Some(due) = query.defer(now) {
                self.checks.push(Reverse((due, slot)));
            }
        }
        has_any
    }
}

fn send_overdue(table: &mut Table, slot: Slot, context: &mut Context) {
    let Some(second_slot) = second_leg(table, slot, context) else { return };
    let Some((first, second)) = table.get_both(slot, second_slot) else { return };
    for query in first.queries.iter_mut().filter(|query| query.is_overdue(context.now)) {
        query.progress = Progress::Hedged;
        first.listener.port.stats.count(Counter::HedgedQueries);
        second.repeat(query.datagram(), context.now);
    }
}

/// Finds or opens the flow that takes this one's overdue queries.
fn second_leg(table: &mut Table, slot: Slot, context: &mut Context) -> Option<Slot> {
    let flow = table.get(slot)?;
    let (listener, key, client, silent) = (flow.listener.clone(), flow.key(), flow.client(), flow.endpoint.address);
    if let Some(second) = flow.second_leg.and_then(|second| table.get(second))
        && second.endpoint.address != silent
        && second.endpoint.down_at().is_none()
        && second.may_keep_endpoint(&listener.admission.load().scope)
    {
        return Some(second.slot);
    }
    let endpoint = context.pick(&listener.port, client, &[silent], context.now).ok()?;
    if endpoint.down_at().is_some() || !table.make_room(&listener, client.ip, context) {
        return None;
    }
    let mut second = UdpFlow::open(table.vacant_slot(context), &listener, key, client, endpoint, context)?;
    second.state.retire(context.now);
    second.first_leg = Some(slot);
    let second_slot = table.insert(second);
    table.get(slot)?.second_leg = Some(second_slot);
    Some(second_slot)
}

/// Notes an answer that has come on a flow to port 53, and returns whether it is for the client.
pub fn is_first_answer(table: &mut Table, slot: Slot, data: &[u8], context: &Context) -> bool {
    let now = context.now;
    let Some(flow) = table.get(slot) else { return false };
    let Some((first, second)) = flow.first_leg.and_then(|first| table.get_both(first, slot)) else {
        let Some(flow) = table.get(slot) else { return false };
        let answer = flow.queries.on_answer(Leg::First, data);
        let (Answer::First(sent) | Answer::Duplicate(sent)) = answer else {
            flow.endpoint.note_answer(None, now);
            return true;
        };
        flow.endpoint.note_answer((sent >= flow.connected_at).then(|| now - sent), now);
        return answer == Answer::First(sent);
    };
    second.endpoint.note_answer(None, now);
    let Answer::First(sent) = first.queries.on_answer(Leg::Second, data) else { return false };
    first.note_answer_elsewhere();
    // An endpoint that has answered anything since is only slow for this name, or has lost one datagram.
    if sent >= first.connected_at && !first.endpoint.has_answered_after(sent) {
        first.report_failure(Errno::TIMEDOUT, context);
        first.mark_endpoint_down(now);
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_a_tenth_hedged_and_takes_nothing_from_another_client() {
        let mut budget = Budget::default();
        let mut hedged =
            |client: u32, count, now| (0..count).filter(|_| budget.allows(client.to_be_bytes().into(), now)).count();
        assert_eq!(hedged(1, 1000, 0), 105);
        assert_eq!(hedged(2, 5, 0), 5);
        assert_eq!((10..1000).map(|client| hedged(client, 1, 999)).sum::<usize>(), 190);
        assert_eq!(hedged(1, 5, 1000), 5);
    }
}
