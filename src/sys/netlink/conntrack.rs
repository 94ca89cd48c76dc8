//! The kernel's table of tracked connections.

mod entry;
mod lookup;
mod source_nat;
mod tuple;

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufRead, BufReader};

pub use entry::{ConntrackEntry, IPS_DST_NAT, IPS_SEEN_REPLY};
use entry::{parse_message, parse_proc_line};
pub use lookup::{Flow, Tracked};
pub use source_nat::{SocketTuple, can_translate_source, sources_on_the_wire};
use tuple::{CTA_TUPLE_ORIG, IPCTNL_MSG_CT_DELETE, IPCTNL_MSG_CT_GET, SUBSYSTEM};

use super::message::NETFILTER_HEADER_LENGTH as HEADER_LENGTH;
use super::{ACK, DUMP, Message, NESTED, Netlink, address_family, find};
use crate::model::Family;

const ALL_FAMILIES: u8 = libc::AF_UNSPEC as u8;

// This is the name of `linux/netfilter/nfnetlink_conntrack.h`.
const CTA_ZONE: u16 = 18;

/// Deletes the entries for which `should_delete` holds, and returns how many there were. If the listing has to begin
/// again, `should_delete` sees some entries twice.
pub fn delete_where(should_delete: impl FnMut(&ConntrackEntry) -> bool) -> io::Result<usize> {
    let should_delete = RefCell::new(should_delete);
    let mut netlink = Netlink::netfilter()?;
    let requests = netlink.dump(&dump_request(), |body| {
        let entry = parse_message(body)?;
        if should_delete.borrow_mut()(&entry) { delete_request(&entry, body) } else { None }
    })?;
    let count = requests.len();
    for request in requests {
        match netlink.ask(request, |_| {}) {
            Ok(()) => {}
            // The entry has expired since it was listed.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(count)
}

/// Gives `visit` every entry, at least once. On a kernel without ctnetlink it reads them from `/proc`.
pub fn for_each(visit: impl FnMut(&ConntrackEntry)) -> io::Result<()> {
    let visit = RefCell::new(visit);
    let visit_message = |body: &[u8]| parse_message(body).map(|entry| visit.borrow_mut()(&entry));
    if Netlink::netfilter().and_then(|mut netlink| netlink.dump(&dump_request(), visit_message)).is_ok() {
        return Ok(());
    }
    for line in BufReader::new(File::open("/proc/net/nf_conntrack")?).lines() {
        if let Some(entry) = parse_proc_line(&line?) {
            visit.borrow_mut()(&entry);
        }
    }
    Ok(())
}

fn dump_request() -> Message {
    Message::netfilter(SUBSYSTEM, IPCTNL_MSG_CT_GET, DUMP, ALL_FAMILIES)
}

/// The kernel finds an entry by its original tuple and its zone, which are copied from `listed`, its message in a dump.
fn delete_request(entry: &ConntrackEntry, listed: &[u8]) -> Option<Message> {
    let family = address_family(Family::of(entry.dialled.ip()));
    let tuple = find(listed, HEADER_LENGTH, &[CTA_TUPLE_ORIG])?;
    let mut request =
        Message::netfilter(SUBSYSTEM, IPCTNL_MSG_CT_DELETE, ACK, family).with(CTA_TUPLE_ORIG | NESTED, tuple);
    if let Some(zone) = find(listed, HEADER_LENGTH, &[CTA_ZONE]) {
        request = request.with(CTA_ZONE, zone);
    }
    Some(request)
}
