//! A connection until an endpoint has accepted it.

use super::{Connection, Link, Next, Peer};
use crate::dataplane::context::Context;
use crate::dataplane::record::CloseReason;
use crate::dataplane::source_ports::SourcePortPermit;
use crate::dataplane::tcp::dial::Upstream;
use crate::dataplane::tcp::traffic_class;

impl Connection {
    /// Starts an attempt on the next endpoint if one is due, or gives the client up.
    pub(in crate::dataplane::tcp) fn advance_dial(&mut self, context: &mut Context) -> Next {
        let Link::Dialling(dial) = &mut self.link else { return Next::OnEvent };
        // A client that sent something before it failed still gets it delivered.
        if let Some(failure) = self.client.stream.failure()
            && !self.client.has_unread_bytes()
        {
            return Next::Finish(Peer::Client.close_reason(failure));
        }
        match dial.advance(&self.permit, self.state.client, self.slot, context) {
            Ok(()) => Next::OnTick,
            Err(reason) => Next::Finish(reason),
        }
    }

    /// Ends the dial with the attempt that has won. `class` is the client's DSCP.
    pub(super) fn take_upstream(
        &mut self,
        upstream: Upstream,
        source_port: Option<SourcePortPermit>,
        class: u8,
        context: &Context,
    ) -> Result<(), CloseReason> {
        // `TCP_DEFER_ACCEPT` holds the handshake's last ACK back for the first data. With nothing to send yet, the ACK
        // must go now: the backend may speak first.
        if self.client.pending.is_none() && self.client.stream.read_method().is_none() {
            let _ = upstream.side.socket.set_tcp_quickack(true);
        }
        traffic_class::follow_backend(&upstream.side.socket, &self.client.socket, self.permit.key.family, class);
        self.source_port = source_port.map(SourcePortPermit::keep);
        self.link = Link::Up(upstream);
        // The journal counts from where the sockets stand when it gets them, so it never meets the header.
        self.send_header(context)?;
        self.keep_with_backend(context);
        Ok(())
    }
}
