//! What a connection tells of itself, while it is open and when it ends.

use std::net::SocketAddr;

use super::Connection;
use crate::balance::Millis;
use crate::connections::{Record, Source};
use crate::dataplane::context::Context;
use crate::dataplane::record::{CloseReason, Detail};
use crate::dataplane::tcp::dial::Upstream;
use crate::model::Protocol;
use crate::sys;

/// An older connection may have come through a frontend that its port no longer has.
const SAME_FRONTENDS: Millis = 100;

impl Connection {
    pub fn record(&self, detail: Detail, context: &Context) -> Record {
        let mut record = self.state.usage.record(&self.port().key, self.state.client.address());
        record.endpoint = self.upstream().map(|upstream| upstream.endpoint.address);
        if detail == Detail::Full {
            let only_frontend = self.port().only_frontend().filter(|_| record.duration() < SAME_FRONTENDS);
            record.dialled = only_frontend.or_else(|| self.dialled_address());
            record.endpoint_pod =
                self.upstream().and_then(|upstream| upstream.endpoint.pod_at(self.state.usage.started));
            record.source = self.upstream().and_then(|upstream| source_of(upstream, record.client, context));
        }
        record
    }

    pub(super) fn report_end(&self, reason: CloseReason, context: &Context) {
        context.reporter.report_end(reason, &|detail| self.record(detail, context));
        if let Some(Upstream { side, .. }) = self.upstream()
            && side.stream.failure().is_some()
        {
            context.dialer.source_nat.forget_removed(&side.socket);
        }
    }
}

fn source_of(Upstream { side, endpoint }: &Upstream, client: SocketAddr, context: &Context) -> Option<Source> {
    let source_nat = &context.dialer.source_nat;
    if side.has_source_nat {
        return Some(Source::OnTheWire(source_nat.source_of(&side.socket, Protocol::Tcp, endpoint.address, client)));
    }
    let removed = side.stream.failure().and_then(|_| source_nat.removed_source(&side.socket));
    removed.map(Source::OnTheWire).or_else(|| sys::local_address(&side.socket).map(Source::Socket))
}
