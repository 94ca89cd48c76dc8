//! What a connection tells of itself, while it is open and when it ends.

use super::Connection;
use crate::dataplane::context::Context;
use crate::dataplane::record::{CloseReason, Record};

impl Connection {
    pub fn record(&self) -> Record<'_> {
        Record {
            port: &self.port().key,
            client: self.state.client.address(),
            dialled: self.dialled_address(),
            endpoint: self.upstream().map(|upstream| upstream.endpoint.address),
            usage: self.state.usage,
        }
    }

    pub(super) fn report_end(&self, reason: CloseReason, _context: &Context) {
        if Record::is_logged() {
            self.record().log(reason);
        }
    }
}
