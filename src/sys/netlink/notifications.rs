//! Netlink's multicast notifications.

use std::io;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

/// A subscription that tells that something has changed in the kernel's routing state, but not what.
pub struct Notifications(OwnedFd);

impl Notifications {
    pub(super) fn open(groups: u32) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        Ok(Self(socket))
    }

    /// Discards the queued notifications, and returns whether there were any.
    pub fn take(&self) -> bool {
        let mut any = false;
        while matches!(net::recv(&self.0, &mut [0; 16], RecvFlags::empty()), Ok(_) | Err(Errno::NOBUFS)) {
            any = true;
        }
        any
    }

    pub fn wait(&self) {
        while !self.take() {
            let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None);
        }
    }
}
