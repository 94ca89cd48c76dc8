//! The calls that have no safe binding. This is the only file with `unsafe` code.

use std::io;
use std::mem::{size_of, size_of_val, zeroed};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use libc::c_int;
use socket2::{SockAddr, SockAddrStorage};

use crate::model::Family;

/// Not in libc for Linux; the same on x86 and Arm.
const SIOCATMARK: u32 = 0x8905;
/// `IPT_SO_GET_INFO` and `IPT_SO_GET_ENTRIES`, and their IPv6 twins.
const XTABLES_GET_INFO: c_int = 64;
const XTABLES_GET_ENTRIES: c_int = 65;

fn checked(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn enable(fd: BorrowedFd<'_>, level: c_int, option: c_int) -> io::Result<()> {
    let on: c_int = 1;
    // SAFETY: the pointer and the length describe `on`, which the kernel only reads.
    let result =
        unsafe { libc::setsockopt(fd.as_raw_fd(), level, option, (&raw const on).cast(), size_of_val(&on) as _) };
    checked(result as isize).map(drop)
}

fn read_option(fd: BorrowedFd<'_>, level: c_int, option: c_int, value: &mut [u8]) -> io::Result<()> {
    let mut length = value.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes to `value`.
    let result = unsafe { libc::getsockopt(fd.as_raw_fd(), level, option, value.as_mut_ptr().cast(), &mut length) };
    checked(result as isize).map(drop)
}

fn read_ioctl(fd: BorrowedFd<'_>, request: u32) -> io::Result<c_int> {
    let mut value: c_int = 0;
    // SAFETY: both requests that this file makes write one int.
    checked(unsafe { libc::ioctl(fd.as_raw_fd(), request as _, &mut value) } as isize)?;
    Ok(value)
}

/// glibc keeps freed memory, and listing a large cluster frees more than serving it takes.
pub fn release_free_memory() {
    // SAFETY: it takes no pointer and may be called from any thread.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Once glibc has freed a large block, such as a list from the API server, it keeps blocks up to that size in each
/// thread's heap, where [`release_free_memory`] can't get at them. Setting the limit, even to its default, stops that.
pub fn keep_no_large_blocks() {
    // SAFETY: it takes no pointer, and any value is valid.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// Whether the next byte to read is urgent data.
pub fn at_urgent_mark(fd: BorrowedFd<'_>) -> io::Result<bool> {
    Ok(read_ioctl(fd, SIOCATMARK)? != 0)
}

/// What has been written and would be lost if the socket were reset now.
pub fn unacknowledged_bytes(fd: BorrowedFd<'_>) -> io::Result<u32> {
    Ok(read_ioctl(fd, libc::TIOCOUTQ as _)?.unsigned_abs())
}

/// Puts off the choice of a source port until `connect`, which may give one port to many backends.
pub fn share_source_ports(fd: BorrowedFd<'_>) -> io::Result<()> {
    enable(fd, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT)
}

/// Holds back the last packet of a handshake that is about to begin, so that the first data can carry it.
pub fn defer_handshake(fd: BorrowedFd<'_>) -> io::Result<()> {
    enable(fd, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT)
}

/// The user at the other end of a Unix socket. rustix's call needs a process id, and a peer in another pod has none.
pub fn peer_user(fd: BorrowedFd<'_>) -> io::Result<u32> {
    let mut credentials = [0; size_of::<libc::ucred>()];
    read_option(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, &mut credentials)?;
    Ok(u32::from_ne_bytes([credentials[4], credentials[5], credentials[6], credentials[7]]))
}

/// The packets that the socket's filter or its full queue has dropped so far (Linux 4.12).
pub fn dropped_packets(fd: BorrowedFd<'_>) -> io::Result<u32> {
    const AT: usize = libc::SK_MEMINFO_DROPS as usize * 4;
    let mut info = [0; AT + 4];
    read_option(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, &mut info)?;
    Ok(u32::from_ne_bytes([info[AT], info[AT + 1], info[AT + 2], info[AT + 3]]))
}

pub struct TcpProgress {
    /// Retransmissions or probes in a row that the peer has not answered.
    pub unanswered: u8,
    pub silent_for: Duration,
}

pub fn tcp_progress(fd: BorrowedFd<'_>) -> io::Result<TcpProgress> {
    // The start of `struct tcp_info`: retransmits at 2, probes at 3, last_ack_recv at 56.
    let mut info = [0; 60];
    read_option(fd, libc::IPPROTO_TCP, libc::TCP_INFO, &mut info)?;
    let silent = u32::from_ne_bytes([info[56], info[57], info[58], info[59]]);
    Ok(TcpProgress { unanswered: info[2].max(info[3]), silent_for: Duration::from_millis(silent.into()) })
}

/// The offsets, rule count and size of a legacy iptables table, which change when its rules do. `fd` is any socket
/// of the family.
pub fn legacy_table_info(fd: BorrowedFd<'_>, family: Family, table: &str) -> io::Result<[u8; 84]> {
    let mut info = [0; 84];
    info.iter_mut().zip(table.bytes().take(31)).for_each(|(slot, byte)| *slot = byte);
    read_option(fd, family.pick(libc::IPPROTO_IP, libc::IPPROTO_IPV6), XTABLES_GET_INFO, &mut info)?;
    Ok(info)
}

/// The rules of such a table, as the kernel stores them. It fails if they no longer take `size` bytes.
pub fn legacy_table_entries(fd: BorrowedFd<'_>, family: Family, table: &str, size: u32) -> io::Result<Vec<u8>> {
    // `struct ipt_get_entries`: the name, the size, and the entries, which hold counters of 64 bits.
    let entries_at = 36usize.next_multiple_of(align_of::<u64>());
    let mut buffer = vec![0; entries_at + size as usize];
    buffer.iter_mut().zip(table.bytes().take(31)).for_each(|(slot, byte)| *slot = byte);
    buffer[32..36].copy_from_slice(&size.to_ne_bytes());
    read_option(fd, family.pick(libc::IPPROTO_IP, libc::IPPROTO_IPV6), XTABLES_GET_ENTRIES, &mut buffer)?;
    Ok(buffer.split_off(entries_at))
}

pub fn enable_packet_info(fd: BorrowedFd<'_>, family: Family) -> io::Result<()> {
    match family {
        Family::V4 => enable(fd, libc::IPPROTO_IP, libc::IP_PKTINFO),
        Family::V6 => enable(fd, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO),
    }
}

/// Makes a UDP socket report every ICMP error, not just "port unreachable". They also fill its error queue.
pub fn report_unreachable(fd: BorrowedFd<'_>, family: Family) -> io::Result<()> {
    match family {
        Family::V4 => enable(fd, libc::IPPROTO_IP, libc::IP_RECVERR),
        Family::V6 => enable(fd, libc::IPPROTO_IPV6, libc::IPV6_RECVERR),
    }
}

/// Takes the oldest entry off a socket's error queue, and says whether it means that the peer can't be reached. That
/// the peer has missed a fragment does not, and has the same `errno`.
pub fn take_queued_error(fd: BorrowedFd<'_>) -> io::Result<bool> {
    const REASSEMBLY_TIME_EXCEEDED: (u8, u8, u8) = (libc::SO_EE_ORIGIN_ICMP6, 3, 1);
    let mut control = Control::default();
    // SAFETY: all zeros are a valid msghdr. Its one pointer is to `control`, with that length. `control` is aligned for
    // a header and has room for the error after it, of which any bits are valid.
    let error = unsafe {
        let mut header: libc::msghdr = zeroed();
        (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), size_of::<Control>() as _);
        checked(libc::recvmsg(fd.as_raw_fd(), &mut header, libc::MSG_ERRQUEUE))?;
        libc::CMSG_DATA(control.as_ptr().cast()).cast::<libc::sock_extended_err>().read_unaligned()
    };
    Ok((error.ee_origin, error.ee_type, error.ee_code) != REASSEMBLY_TIME_EXCEEDED
        && ![libc::EMSGSIZE, libc::EPROTO].contains(&(error.ee_errno as c_int)))
}

pub struct Datagram {
    pub client: SocketAddr,
    /// The address that it was sent to, if the socket reports packet info.
    pub local: Option<IpAddr>,
    /// Sent to a broadcast or multicast address.
    pub to_many: bool,
}

/// Room for one control message of either family, aligned for its header.
type Control = [usize; 64 / size_of::<usize>()];

/// The most datagrams that one call moves.
pub const BATCH: usize = 16;
pub const LARGEST_DATAGRAM: usize = 1 << 16;

/// What the headers of one batch point to.
struct Parts {
    names: [SockAddrStorage; BATCH],
    controls: [Control; BATCH],
    data: [libc::iovec; BATCH],
}

impl Parts {
    fn new() -> Self {
        let data = [libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; BATCH];
        Self { names: std::array::from_fn(|_| SockAddrStorage::zeroed()), controls: Default::default(), data }
    }

    /// Valid until `self` is moved or changed.
    fn headers(&mut self) -> [libc::mmsghdr; BATCH] {
        let (names, controls, data) = (self.names.as_mut_ptr(), self.controls.as_mut_ptr(), self.data.as_mut_ptr());
        std::array::from_fn(|index| {
            // SAFETY: all zeros are a valid mmsghdr.
            let mut message: libc::mmsghdr = unsafe { zeroed() };
            let header = &mut message.msg_hdr;
            (header.msg_name, header.msg_namelen) =
                (names.wrapping_add(index).cast(), size_of::<SockAddrStorage>() as _);
            (header.msg_iov, header.msg_iovlen) = (data.wrapping_add(index), 1);
            (header.msg_control, header.msg_controllen) =
                (controls.wrapping_add(index).cast(), size_of::<Control>() as _);
            message
        })
    }
}

/// Receives one datagram into each `LARGEST_DATAGRAM` bytes of `buffer`, and says how many there were.
pub fn receive_datagrams(
    fd: BorrowedFd<'_>,
    buffer: &mut [u8],
    mut each: impl FnMut(Datagram, &[u8]),
) -> io::Result<usize> {
    let (mut parts, mut room) = (Parts::new(), 0);
    for (part, chunk) in parts.data.iter_mut().zip(buffer.chunks_exact_mut(LARGEST_DATAGRAM)) {
        (*part, room) = (libc::iovec { iov_base: chunk.as_mut_ptr().cast(), iov_len: chunk.len() }, room + 1);
    }
    let mut headers = parts.headers();
    // SAFETY: each pointer in the first `room` headers is to a live buffer of the length given beside it.
    let count = checked(
        unsafe { libc::recvmmsg(fd.as_raw_fd(), headers.as_mut_ptr(), room, 0, std::ptr::null_mut()) } as isize,
    )?;
    let places = headers.iter().zip(parts.names).zip(&parts.controls).zip(buffer.chunks_exact(LARGEST_DATAGRAM));
    for (((message, name), control), chunk) in places.take(count) {
        // SAFETY: the kernel has written an address of that length.
        let client = unsafe { SockAddr::new(name, message.msg_hdr.msg_namelen) }.as_socket();
        let (local, to_many) = packet_info(control);
        if let Some(client) = client {
            each(Datagram { client, local, to_many }, &chunk[..message.msg_len as usize]);
        }
    }
    Ok(count)
}

/// The address asked, and whether it is a broadcast or multicast one. `control` is all zeros if nothing was reported.
fn packet_info(control: &Control) -> (Option<IpAddr>, bool) {
    let message = control.as_ptr().cast::<libc::cmsghdr>();
    // SAFETY: `control` is aligned for a header, has room for either kind of data after it, and any bits are valid.
    unsafe {
        match ((*message).cmsg_level, (*message).cmsg_type) {
            (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                let info = libc::CMSG_DATA(message).cast::<libc::in_pktinfo>().read_unaligned();
                let (asked, own) = (info.ipi_addr.s_addr, info.ipi_spec_dst.s_addr);
                (Some(Ipv4Addr::from(asked.to_ne_bytes()).into()), own != 0 && own != asked)
            }
            (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                let info = libc::CMSG_DATA(message).cast::<libc::in6_pktinfo>().read_unaligned();
                let asked = Ipv6Addr::from(info.ipi6_addr.s6_addr);
                (Some(asked.into()), asked.is_multicast())
            }
            _ => (None, false),
        }
    }
}

/// Sends data, from an address, to an address. Says how many went, and fails only if the first did.
pub fn send_datagrams<'a>(
    fd: BorrowedFd<'_>,
    datagrams: impl Iterator<Item = (&'a [u8], Option<IpAddr>, SocketAddr)>,
) -> io::Result<usize> {
    let (mut parts, mut lengths, mut count) = (Parts::new(), [(0, 0); BATCH], 0);
    for (data, from, to) in datagrams.take(BATCH) {
        let (name, control) = (SockAddr::from(to), &mut parts.controls[count]);
        let control_length = match from {
            None => 0,
            Some(IpAddr::V4(ip)) => {
                let [ipi_spec_dst, ipi_addr] =
                    [u32::from_ne_bytes(ip.octets()), 0].map(|s_addr| libc::in_addr { s_addr });
                put(
                    control,
                    libc::IPPROTO_IP,
                    libc::IP_PKTINFO,
                    libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst, ipi_addr },
                )
            }
            Some(IpAddr::V6(ip)) => {
                let info = libc::in6_pktinfo { ipi6_addr: libc::in6_addr { s6_addr: ip.octets() }, ipi6_ifindex: 0 };
                put(control, libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, info)
            }
        };
        lengths[count] = (name.len(), control_length);
        parts.names[count] = name.as_storage();
        parts.data[count] = libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() };
        count += 1;
    }
    let mut headers = parts.headers();
    for (message, (name, control)) in headers.iter_mut().zip(lengths) {
        (message.msg_hdr.msg_namelen, message.msg_hdr.msg_controllen) = (name, control as _);
    }
    // SAFETY: each pointer in the first `count` headers is to a live buffer of the length given beside it. The kernel
    // writes only to the headers.
    checked(unsafe { libc::sendmmsg(fd.as_raw_fd(), headers.as_mut_ptr(), count as _, 0) } as isize)
}

/// Writes one control message and returns the space that it takes.
fn put<T>(control: &mut Control, level: c_int, kind: c_int, data: T) -> u32 {
    const { assert!(size_of::<libc::cmsghdr>() + size_of::<T>() + size_of::<usize>() <= size_of::<Control>()) };
    let message = control.as_mut_ptr().cast::<libc::cmsghdr>();
    // SAFETY: `control` is aligned for a header, and the assertion shows that the header and the data fit.
    unsafe {
        ((*message).cmsg_level, (*message).cmsg_type) = (level, kind);
        (*message).cmsg_len = libc::CMSG_LEN(size_of::<T>() as u32) as _;
        libc::CMSG_DATA(message).cast::<T>().write_unaligned(data);
        libc::CMSG_SPACE(size_of::<T>() as u32)
    }
}
