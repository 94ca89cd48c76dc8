//! Asks the kernel which of the tests' network namespaces still exist.
//!
//! Closing a namespace does not end it: a socket can hold it for minutes, and then it waits for a kernel worker. The
//! ledger is a namespace in which each of the others has an ID, as `ip netns list-id` shows. An ID does not keep its
//! namespace alive, and the kernel removes it when that worker begins the teardown.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::mpsc;
use std::{fs, thread};

use nix::sched::{CloneFlags, unshare};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::host::in_namespace;

const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;
const HEADER_LENGTH: usize = 16;

pub struct Ledger {
    /// Each test has its own table of file descriptors, so they can share the namespace only by a path.
    path: PathBuf,
}

impl Ledger {
    /// Makes the ledger's namespace, and a thread that holds it for as long as the process runs.
    pub fn new() -> Self {
        let (sender, holder) = mpsc::channel();
        thread::spawn(move || {
            unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_FILES).expect("making a network namespace");
            sender.send(fs::read_link("/proc/thread-self").unwrap()).unwrap();
            loop {
                thread::park();
            }
        });
        let holder = holder.recv().expect("these tests need root, so start them with tests/run");
        Self { path: format!("/proc/{}/ns/net", holder.display()).into() }
    }

    pub fn namespace(&self) -> File {
        File::open(&self.path).unwrap()
    }

    pub fn add(&self, id: u32, namespace: &File) {
        let attributes = [(NETNSA_NSID, id), (NETNSA_FD, namespace.as_raw_fd() as u32)];
        self.request(libc::RTM_NEWNSID, libc::NLM_F_ACK, &attributes);
    }

    /// The IDs of the namespaces that still exist.
    pub fn ids(&self) -> Vec<u32> {
        let replies = self.request(libc::RTM_GETNSID, libc::NLM_F_DUMP, &[]);
        // The ID is the first attribute, after four bytes for the address family and four of its own header.
        replies.iter().map(|reply| word(reply, 8)).collect()
    }

    /// Sends one rtnetlink request, and returns the payload of each reply.
    fn request(&self, kind: u16, flags: libc::c_int, attributes: &[(u16, u32)]) -> Vec<Vec<u8>> {
        let open = || socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None);
        let mut socket = File::from(in_namespace(&self.namespace(), open).unwrap());
        socket.write_all(&encode(kind, flags, attributes)).unwrap();

        let mut replies = Vec::new();
        let mut buffer = vec![0; 1 << 15];
        loop {
            let length = socket.read(&mut buffer).unwrap();
            let mut unread = &buffer[..length];
            while !unread.is_empty() {
                let (message, rest) = unread.split_at(word(unread, 0) as usize);
                let kind = u16::from_ne_bytes([message[4], message[5]]);
                if [libc::NLMSG_DONE, libc::NLMSG_ERROR].contains(&kind.into()) {
                    let errno = -(word(message, HEADER_LENGTH) as i32);
                    assert_eq!(errno, 0, "the ledger of namespaces: {}", io::Error::from_raw_os_error(errno));
                    return replies;
                }
                replies.push(message[HEADER_LENGTH..].to_vec());
                unread = rest;
            }
        }
    }
}

fn encode(kind: u16, flags: libc::c_int, attributes: &[(u16, u32)]) -> Vec<u8> {
    let length = HEADER_LENGTH + 4 + 8 * attributes.len();
    let mut message = Vec::from((length as u32).to_ne_bytes());
    message.extend(kind.to_ne_bytes());
    message.extend(((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes());
    // The sequence number, the sender and the address family may all be zero.
    message.extend([0; 12]);
    for (name, value) in attributes {
        message.extend(8_u16.to_ne_bytes());
        message.extend(name.to_ne_bytes());
        message.extend(value.to_ne_bytes());
    }
    message
}

fn word(bytes: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(bytes[offset..offset + 4].try_into().unwrap())
}
