//! Whole nftables tables, by netlink, which needs no program.

use std::io::{self, ErrorKind};

use super::error::{Error, failed_to};
use crate::model::Family;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::{self, Chain, Table};

/// The chains of all tables, or none on a kernel without nf_tables.
pub fn chains() -> Vec<Chain> {
    read_chains(Netlink::netfilter().ok().as_mut()).unwrap_or_default()
}

/// The same, but it fails if others change their rules too fast for them to be read.
pub fn read_chains(netfilter: Option<&mut Netlink>) -> io::Result<Vec<Chain>> {
    empty_unless_interrupted(netfilter.map(nftables::chains))
}

/// A reading that was not made, or failed for any other cause, is that of a kernel without nf_tables.
pub fn empty_unless_interrupted<T>(reading: Option<io::Result<Vec<T>>>) -> io::Result<Vec<T>> {
    match reading {
        Some(Err(error)) if error.kind() == ErrorKind::Interrupted => Err(error),
        Some(Ok(found)) => Ok(found),
        Some(Err(_)) | None => Ok(Vec::new()),
    }
}

/// Returns whether there was one.
pub fn delete(family: Family, name: &str) -> Result<bool, Error> {
    let (Ok(mut netlink), table) = (Netlink::netfilter(), Table::new(family, name)) else { return Ok(false) };
    match nftables::is_active(&mut netlink, &table) {
        Ok(Some(_)) => {}
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return Err(failed_to("read the rules without CAP_NET_ADMIN")(error));
        }
        Ok(None) | Err(_) => return Ok(false),
    }
    nftables::delete_table(&mut netlink, &table)
        .map_err(failed_to(format!("delete the table {} {name}", table.family_keyword())))?;
    Ok(true)
}
