//! Lists and deletes nftables tables, on a kernel that may have no nf_tables.

use std::io::{self, ErrorKind};

use super::error::{Error, failed_to};
use crate::model::Family;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::{self, Chain, Table, Transaction};

/// The chains of all tables, or none on a kernel without nf_tables.
pub fn chains() -> Vec<Chain> {
    read_chains(Netlink::netfilter().ok().as_mut()).unwrap_or_default()
}

/// Reads the same as [`chains`], but fails if others change their rules too fast for them to be read.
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

/// Deletes a table, and returns whether there was one.
pub fn delete(family: Family, name: &str) -> Result<bool, Error> {
    let Ok(mut netlink) = Netlink::netfilter() else { return Ok(false) };
    let table = Table::new(family, name);
    match nftables::is_active(&mut netlink, &table) {
        Ok(Some(_)) => {}
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return Err(failed_to("read the rules without CAP_NET_ADMIN")(error));
        }
        Ok(None) | Err(_) => return Ok(false),
    }
    change(&mut netlink, &table, Transaction::delete_table)?;
    Ok(true)
}

/// Commits the changes that `build` puts into a transaction.
pub fn change(netlink: &mut Netlink, table: &Table, build: impl FnOnce(&mut Transaction)) -> Result<(), Error> {
    let mut transaction = Transaction::new(table.clone());
    build(&mut transaction);
    transaction.commit(netlink).map_err(failed_to(format!("change the table {table}")))
}
