//! Messages with files, over a Unix socket between two processes of one user.
//!
//! A frame is its length in four big-endian bytes, then JSON. Its `files` follow in groups, each attached to one byte.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::io::retry_on_intr;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::{Deserialize, Serialize};

use super::Error;
use super::wire::Message;

/// The kernel's limit for one message.
const FILES_AT_ONCE: usize = 253;
const LARGEST_FRAME: usize = 1 << 30;

#[derive(Serialize, Deserialize)]
struct Frame<M> {
    #[serde(default)]
    files: usize,
    message: M,
}

pub struct Channel {
    stream: UnixStream,
    deadline: Instant,
}

impl Channel {
    pub fn new(stream: UnixStream, time: Duration) -> Result<Self, Error> {
        let (theirs, ours) = (crate::sys::peer_user(stream.as_fd())?, rustix::process::geteuid().as_raw());
        if theirs != ours {
            return Err(Error::Refused(format!("user {theirs} may not exchange sockets with user {ours}")));
        }
        stream.set_nonblocking(false)?;
        Ok(Self { stream, deadline: Instant::now() + time })
    }

    /// Sets the deadline for everything that follows.
    pub fn allow(&mut self, time: Duration) {
        self.deadline = Instant::now() + time;
    }

    fn arm(&self) -> io::Result<()> {
        let left = self.deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        let left = Some(left.ok_or(io::ErrorKind::TimedOut)?);
        self.stream.set_read_timeout(left).and_then(|()| self.stream.set_write_timeout(left))
    }

    pub fn send(&mut self, message: &Message, files: &[BorrowedFd<'_>]) -> Result<(), Error> {
        let mut frame = vec![0; 4];
        serde_json::to_writer(&mut frame, &Frame { files: files.len(), message }).map_err(io::Error::from)?;
        let length = u32::try_from(frame.len() - 4).map_err(|_| Error::Protocol("the state exceeds 4 GiB".into()))?;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        self.write_all(&frame)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES_AT_ONCE))];
        for group in files.chunks(FILES_AT_ONCE) {
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(group));
            self.arm()?;
            retry_on_intr(|| sendmsg(&self.stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL))
                .map_err(io::Error::from)?;
        }
        Ok(())
    }

    /// Waits for the peer to close, and fails if it did so without reading all that we sent, which the kernel reports
    /// as a reset. A peer that outlasts the deadline may still read it.
    pub fn confirm_read(&mut self) -> Result<(), Error> {
        match self.read_exact(&mut [0]) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn receive(&mut self) -> Result<(Message, Vec<OwnedFd>), Error> {
        let mut length = [0; 4];
        self.read_exact(&mut length)?;
        let length = u32::from_be_bytes(length) as usize;
        if length > LARGEST_FRAME {
            return Err(Error::Protocol(format!("a message of {length} bytes exceeds the limit of {LARGEST_FRAME}")));
        }
        let mut bytes = vec![0; length];
        self.read_exact(&mut bytes)?;
        let frame: Frame<Message> = serde_json::from_slice(&bytes)
            .map_err(|error| Error::Protocol(error.to_string().replace(char::is_control, " ")))?;
        let mut files = Vec::new();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FILES_AT_ONCE))];
        while files.len() < frame.files {
            let mut control = RecvAncillaryBuffer::new(&mut space);
            self.arm()?;
            let received = retry_on_intr(|| {
                recvmsg(&self.stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)
            });
            match received.map_err(io::Error::from)? {
                received if received.flags.contains(ReturnFlags::CTRUNC) => return Err(Error::TooManyFiles),
                received if received.bytes == 0 => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
                _ => {}
            }
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(group) = message {
                    files.extend(group);
                }
            }
        }
        Ok((frame.message, files))
    }
}

impl Read for Channel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.arm()?;
        self.stream.read(buffer)
    }
}

impl Write for Channel {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.arm()?;
        self.stream.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
