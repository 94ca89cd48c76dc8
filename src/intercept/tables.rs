//! Whole nftables tables, by netlink, which needs no program.

use std::io::ErrorKind;

use super::error::{Error, failed_to};
use crate::model::Family;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::{self, Chain, Table};

/// The chains of all tables, or none on a kernel without nf_tables.
pub fn chains() -> Vec<Chain> {
    Netlink::netfilter().and_then(|mut netlink| nftables::chains(&mut netlink)).unwrap_or_default()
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
