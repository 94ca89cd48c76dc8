//! A download over UDP, as a QUIC server sends one: many datagrams in one system call, which the kernel cuts apart.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};

use super::{STREAM_REQUEST, pattern};

pub const DATAGRAM_SIZE: u16 = 1200;
pub const SIZE: usize = 40 * DATAGRAM_SIZE as usize;

/// Asks for the batch that begins at `start` in the pattern.
pub fn request(start: u64) -> [u8; 9] {
    let mut request = [STREAM_REQUEST; 9];
    request[1..].copy_from_slice(&start.to_be_bytes());
    request
}

/// Returns the bytes that a datagram asks for, if it is a request for a batch.
pub fn requested_by(datagram: &[u8]) -> Option<&'static [u8]> {
    let start = datagram.strip_prefix(&[STREAM_REQUEST])?.try_into().ok()?;
    Some(pattern::slice(u64::from_be_bytes(start), SIZE))
}

pub fn send(socket: &UdpSocket, bytes: &[u8], client: SocketAddr) -> io::Result<usize> {
    let segments = [ControlMessage::UdpGsoSegments(&DATAGRAM_SIZE)];
    let client = SockaddrStorage::from(client);
    Ok(sendmsg(socket.as_raw_fd(), &[IoSlice::new(bytes)], &segments, MsgFlags::empty(), Some(&client))?)
}
