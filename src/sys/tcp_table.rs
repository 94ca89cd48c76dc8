//! The kernel's list of TCP sockets.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;

// These are the kernel's numbers of the states, as the list prints them.
const TIME_WAIT: &str = "06";
const CLOSE: &str = "07";
const LISTEN: &str = "0A";

/// The local addresses of connections that may still send or receive, whether or not a process still holds them.
pub fn busy_addresses() -> BTreeSet<SocketAddr> {
    let files = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
    let lines = files.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    lines.filter_map(|line| busy_address(&line)).collect()
}

/// A line begins with its number, the local address, the remote address and the state.
fn busy_address(line: &str) -> Option<SocketAddr> {
    let mut fields = line.split_whitespace();
    let local = fields.nth(1)?;
    let state = fields.nth(1)?;
    if [TIME_WAIT, CLOSE, LISTEN].contains(&state) {
        return None;
    }
    let (digits, port) = local.split_once(':')?;
    // Each group of eight digits is four bytes of the address, read as a number in this machine's byte order.
    let word = |start| Some(u32::from_str_radix(digits.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..digits.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    Some(SocketAddr::new(super::netlink::ip(&bytes)?, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn a_listener_is_busy_once_it_has_a_connection() {
        let listener = TcpListener::bind("127.107.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        assert!(!super::busy_addresses().contains(&address));
        let _ends = (TcpStream::connect(address).unwrap(), listener.accept().unwrap());
        // The list is read in pieces while other sockets come and go, so one reading can miss a line.
        assert!((0..5).any(|_| super::busy_addresses().contains(&address)));
    }
}
