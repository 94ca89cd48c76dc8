//! What a flow tells of itself, while it is open and when it ends.

use super::UdpFlow;
use crate::connections::{LogSender, Record, Source};
use crate::dataplane::context::Context;
use crate::dataplane::record::Detail;
use crate::dataplane::source_nat::tuple_of;
use crate::model::Protocol;
use crate::sys;

impl UdpFlow {
    pub fn record(&self, detail: Detail, context: &Context) -> Record {
        let mut record = self.state.record(&self.listener.port.key, self.endpoint.address);
        if detail == Detail::Full {
            record.endpoint_pod = self.endpoint.pod_at(self.connected_at);
            record.source = self.source(context);
        }
        record
    }

    fn source(&self, context: &Context) -> Option<Source> {
        if let Some(source) = self.source_on_the_wire.as_ref().and_then(|pending| pending.get()) {
            return Some(Source::OnTheWire(*source));
        }
        if !self.state.has_source_nat {
            return sys::local_address(&self.socket).map(Source::Socket);
        }
        let (endpoint, client) = (self.endpoint.address, self.state.client);
        Some(Source::OnTheWire(context.dialer.source_nat.source_of(&self.socket, Protocol::Udp, endpoint, client)))
    }

    /// A flow's conntrack entry expires when the flow does, so the log has to look at it before. Returns whether this
    /// flow still needed that.
    pub(in crate::dataplane::udp) fn look_up_source(&mut self, log: &LogSender) -> bool {
        if self.source_on_the_wire.is_some() {
            return false;
        }
        let tuple = tuple_of(&self.socket, Protocol::Udp, self.endpoint.address);
        self.source_on_the_wire = tuple.ok().map(|tuple| log.look_up(tuple));
        true
    }
}
