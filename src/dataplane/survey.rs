//! A worker's part in listing the open connections and flows. It looks at one slice of its slabs in a turn.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::context::Context;
use super::record::Detail;
use super::tcp::Connections;
use super::udp::Flows;
use crate::connections::{Record, Selection, Tally};
use crate::model::Protocol;

/// A full record takes up to three system calls, so a slice takes a millisecond or two.
const PLACES_PER_SLICE: usize = 512;

pub enum Question {
    Slice(SliceRequest, Sender<Slice>),
    /// What has ended since this was first asked. The worker counts that for as long as it is asked again and again.
    Ended(Sender<Tally>),
}

pub struct SliceRequest {
    pub selection: Arc<Selection>,
    pub detail: Detail,
    pub protocol: Protocol,
    /// The first place in that protocol's slab. A connection keeps its place, so none is seen twice.
    pub start: usize,
}

pub struct Slice {
    pub records: Vec<Record>,
    /// Where the next slice starts, unless this is the last.
    pub next: Option<usize>,
}

impl Question {
    /// Whoever has asked may have given up meanwhile.
    pub fn answer(self, connections: &Connections, flows: &Flows, context: &mut Context) {
        match self {
            Self::Slice(request, reply) => drop(reply.send(request.gather(connections, flows, context))),
            Self::Ended(reply) => drop(reply.send(context.reporter.renew_tally(context.now))),
        }
    }
}

impl SliceRequest {
    fn gather(&self, connections: &Connections, flows: &Flows, context: &Context) -> Slice {
        let end = self.start + PLACES_PER_SLICE;
        let mut records = Vec::new();
        let places = match self.protocol {
            Protocol::Tcp => {
                for connection in (self.start..end).filter_map(|index| connections.at(index)) {
                    if self.selection.includes(&connection.port().key.service, connection.state().client.address()) {
                        records.push(connection.record(self.detail, context));
                    }
                }
                connections.places()
            }
            Protocol::Udp => {
                for flow in (self.start..end).filter_map(|index| flows.at(index)) {
                    if self.selection.includes(&flow.listener.port.key.service, flow.state.client) {
                        records.push(flow.record(self.detail, context));
                    }
                }
                flows.places()
            }
        };
        Slice { records, next: (end < places).then_some(end) }
    }
}
