//! Moves bytes from one socket to another. Small messages are copied and bulk is spliced.

use std::os::fd::AsFd;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustix::pipe::{SpliceFlags, splice};
use socket2::Socket;

use super::pipes::{PIPE_SIZE, Pipe, Pipes};
use crate::sys;

/// A read that fills this much is taken for the start of bulk. Below it, one copy beats two splices.
const SMALL: usize = 16 << 10;
/// The tail of a large message often comes by itself, and must not end bulk mode.
const SMALL_BURSTS: u8 = 4;
/// What one direction may move before other connections get their turn.
const TURN: usize = PIPE_SIZE;

/// How a socket failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Break {
    /// Its stream was cut short.
    Reset,
    /// Its stream had ended cleanly; it only takes no more.
    AfterFin,
}

/// Bytes that were read from one socket and that the other has not taken yet.
pub enum Held {
    Bytes { data: Vec<u8>, urgent: bool },
    Piped { pipe: Pipe, length: usize },
}

impl Held {
    /// Reads the bytes out of the pipe, if they are in one, and closes it.
    pub fn move_to_memory(&mut self) -> Result<(), Errno> {
        let Self::Piped { pipe, length } = self else { return Ok(()) };
        let mut data = vec![0; *length];
        if rustix::io::read(&pipe.read, &mut data)? != *length {
            return Err(Errno::IO);
        }
        *self = Self::Bytes { data, urgent: false };
        Ok(())
    }
}

/// A socket, and the state of the stream that is read from it.
pub struct Side {
    pub socket: Socket,
    pub held: Option<Box<Held>>,
    /// Nothing more will be read.
    pub ended: bool,
    /// Everything has been written, and the end passed on.
    pub done: bool,
    pub broken: Option<Break>,
    pub readable: bool,
    writable: bool,
    /// The end is queued behind the data, so a short read does not mean that there is nothing more to learn.
    closing: bool,
    /// There may be an urgent mark ahead, at which reads stop short and `splice` stops altogether.
    urgent: bool,
    /// How many small bursts in a row would end bulk mode; 0 outside it.
    bulk: u8,
    /// Bytes since the socket was last found empty.
    burst: u32,
}

/// What one call of `pump` has written.
#[derive(Default)]
pub struct Moved {
    pub bytes: usize,
    pub spliced: usize,
    /// The turn ended with work left.
    pub more: bool,
}

impl Side {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            held: None,
            ended: false,
            done: false,
            broken: None,
            readable: false,
            writable: false,
            closing: false,
            urgent: false,
            bulk: 0,
            burst: 0,
        }
    }

    pub fn note(&mut self, flags: EventFlags) {
        self.closing |= flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        self.readable |= self.closing || flags.intersects(EventFlags::IN | EventFlags::PRI);
        self.writable |= flags.intersects(EventFlags::OUT | EventFlags::HUP);
        self.urgent |= flags.contains(EventFlags::PRI);
        if flags.contains(EventFlags::ERR) {
            self.check_error();
        }
    }

    pub fn check_error(&mut self) {
        if let Ok(Err(error)) = rustix::net::sockopt::socket_error(&self.socket) {
            self.fail(error);
        }
    }

    /// The kernel reports a reset once, to whichever call comes first; later reads find the data before it and then
    /// what looks like a clean end.
    pub fn fail(&mut self, error: Errno) {
        self.broken.get_or_insert(if error == Errno::PIPE { Break::AfterFin } else { Break::Reset });
        (self.readable, self.closing) = (true, true);
    }

    /// The bytes that a write took, if any.
    fn wrote(&mut self, result: Result<usize, Errno>) -> usize {
        match result {
            Ok(count) => return count,
            Err(Errno::AGAIN) => self.writable = false,
            Err(Errno::INTR) => {}
            Err(error) => self.fail(error),
        }
        0
    }

    fn read_failed(&mut self, error: Errno) {
        match error {
            Errno::AGAIN => self.drained(),
            Errno::INTR => {}
            error => {
                self.fail(error);
                self.ended = true;
            }
        }
    }

    fn drained(&mut self) {
        self.readable = false;
        self.bulk = match self.burst as usize {
            0 => self.bulk,
            1..SMALL => self.bulk.saturating_sub(1),
            _ => SMALL_BURSTS,
        };
        self.burst = 0;
    }
}

pub fn pump(from: &mut Side, to: &mut Side, buffer: &mut [u8], pipes: &mut Pipes) -> Moved {
    let mut moved = Moved::default();
    while to.broken.is_none() {
        if let Some(mut held) = from.held.take() {
            let emptied = flush(&mut held, to, &mut moved);
            match *held {
                _ if !emptied => {
                    from.held = Some(held);
                    break;
                }
                Held::Piped { pipe, .. } => pipes.give_back(pipe),
                Held::Bytes { .. } => {}
            }
        }
        if from.ended || !from.readable || !to.writable {
            break;
        }
        if moved.bytes >= TURN {
            moved.more = true;
            break;
        }
        match (from.bulk > 0 && !from.urgent).then(|| pipes.take()).flatten() {
            Some(pipe) => splice_once(from, to, pipe, pipes, &mut moved),
            None if from.bulk > 0 && !from.urgent => peek_once(from, to, buffer, &mut moved),
            None => copy_once(from, to, buffer, &mut moved),
        }
    }
    moved
}

/// Returns whether all of it has been written.
fn flush(held: &mut Held, to: &mut Side, moved: &mut Moved) -> bool {
    match held {
        Held::Bytes { data, urgent } => {
            let flags = if *urgent { SendFlags::NOSIGNAL | SendFlags::OOB } else { SendFlags::NOSIGNAL };
            while !data.is_empty() && to.writable && to.broken.is_none() {
                let count = to.wrote(send(&to.socket, data, flags));
                data.drain(..count);
                moved.bytes += count;
            }
            data.is_empty()
        }
        Held::Piped { pipe, length } => match empty_pipe(pipe, length, to, moved) {
            Ok(emptied) => emptied,
            // The pipe came from a process that was allowed to splice.
            Err(cause) => {
                if held.move_to_memory().is_err() {
                    to.fail(cause);
                    return false;
                }
                flush(held, to, moved)
            }
        },
    }
}

fn denies_splice(error: Errno) -> bool {
    matches!(error, Errno::NOSYS | Errno::INVAL | Errno::PERM | Errno::OPNOTSUPP)
}

/// Returns whether it is empty now, and fails if `splice` is denied.
fn empty_pipe(pipe: &Pipe, length: &mut usize, to: &mut Side, moved: &mut Moved) -> Result<bool, Errno> {
    while *length > 0 && to.writable && to.broken.is_none() {
        let result = match splice(&pipe.read, None, &to.socket, None, *length, SpliceFlags::NONBLOCK) {
            Err(cause) if denies_splice(cause) => return Err(cause),
            result => result,
        };
        // A pipe that ends before its bytes do would otherwise keep us here for ever.
        let count = to.wrote(result.and_then(|count| if count == 0 { Err(Errno::IO) } else { Ok(count) }));
        *length -= count;
        moved.bytes += count;
        moved.spliced += count;
    }
    Ok(*length == 0)
}

/// The pipe is empty, so "would block" can only mean that the socket is.
fn splice_once(from: &mut Side, to: &mut Side, pipe: Pipe, pipes: &mut Pipes, moved: &mut Moved) {
    match splice(&from.socket, None, &pipe.write, None, PIPE_SIZE, SpliceFlags::NONBLOCK) {
        // The end, or an urgent mark with the end behind it. A read can tell which.
        Ok(0) => from.urgent = true,
        Ok(mut length) => {
            from.burst = from.burst.saturating_add(length as u32);
            // A short count proves nothing, as a pipe can run out of slots before it runs out of room. Asking is
            // cheaper than a splice that finds nothing.
            if length < PIPE_SIZE && !from.closing && rustix::io::ioctl_fionread(&from.socket) == Ok(0) {
                from.drained();
            }
            if empty_pipe(&pipe, &mut length, to, moved) != Ok(true) {
                from.held = Some(Box::new(Held::Piped { pipe, length }));
                return;
            }
        }
        Err(cause) if denies_splice(cause) => pipes.disable(cause),
        Err(error @ (Errno::AGAIN | Errno::INTR)) => from.read_failed(error),
        // At an urgent mark, `splice` reports a reset although there are bytes left to read.
        Err(error) => {
            from.fail(error);
            from.urgent = true;
        }
    }
    pipes.give_back(pipe);
}

/// Bulk without a pipe. Only what the other socket has taken is consumed, so a stalled stream holds no memory of ours.
fn peek_once(from: &mut Side, to: &mut Side, buffer: &mut [u8], moved: &mut Moved) {
    let count = match recv(&from.socket, &mut *buffer, RecvFlags::PEEK) {
        Ok((0, _)) => return from.ended = true,
        Ok((count, _)) => count,
        Err(error) => return from.read_failed(error),
    };
    // Urgent data may have come since the last event.
    if sys::at_urgent_mark(from.socket.as_fd()).unwrap_or(false) {
        return from.urgent = true;
    }
    let sent = to.wrote(send(&to.socket, &buffer[..count], SendFlags::NOSIGNAL));
    if sent > 0 && recv(&from.socket, &mut buffer[..sent], RecvFlags::TRUNC).map(|(count, _)| count) != Ok(sent) {
        from.read_failed(Errno::IO);
    }
    from.burst = from.burst.saturating_add(sent as u32);
    moved.bytes += sent;
}

fn copy_once(from: &mut Side, to: &mut Side, buffer: &mut [u8], moved: &mut Moved) {
    let at_mark = from.urgent && sys::at_urgent_mark(from.socket.as_fd()).unwrap_or(false);
    let size = if at_mark { 1 } else { SMALL };
    let data = match recv(&from.socket, &mut buffer[..size], RecvFlags::empty()) {
        Ok((0, _)) => return from.ended = true,
        Ok((count, _)) => &buffer[..count],
        Err(error) => return from.read_failed(error),
    };
    from.burst = from.burst.saturating_add(data.len() as u32);
    let mut sent = 0;
    if at_mark {
        from.urgent = false;
    } else {
        if data.len() == size {
            from.bulk = SMALL_BURSTS;
        } else if !from.closing && !from.urgent {
            from.drained();
        }
        sent = to.wrote(send(&to.socket, data, SendFlags::NOSIGNAL));
        moved.bytes += sent;
    }
    if sent < data.len() {
        from.held = Some(Box::new(Held::Bytes { data: data[sent..].to_vec(), urgent: at_mark }));
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use rustix::event::{PollFd, PollFlags, poll};

    use super::*;

    fn pair() -> (Socket, Socket) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap().into(), listener.accept().unwrap().0.into())
    }

    /// Both come after the last event, so `splice` is the first to meet them.
    #[test]
    fn a_reset_behind_urgent_data_costs_no_byte() {
        let ((sender, from), (to, mut receiver)) = (pair(), pair());
        [&from, &receiver].iter().for_each(|socket| socket.set_out_of_band_inline(true).unwrap());
        sender.set_tcp_nodelay(true).unwrap();
        sender.send_out_of_band(b"before!").unwrap();
        sender.send(b"after").unwrap();
        sender.set_linger(Some(Duration::ZERO)).unwrap();
        drop(sender);
        poll(&mut [PollFd::new(&from, PollFlags::empty())], None).unwrap();

        let mut from = Side { readable: true, bulk: SMALL_BURSTS, ..Side::new(from) };
        let mut to = Side { writable: true, ..Side::new(to) };
        let (mut pipes, mut bytes) = (Pipes::new(false, Default::default(), Default::default()), Vec::new());
        from.closing = true;
        while !from.urgent && !from.ended {
            let (read, write) = rustix::pipe::pipe().unwrap();
            splice_once(
                &mut from,
                &mut to,
                Pipe::inherited(read, write, &Default::default()),
                &mut pipes,
                &mut Moved::default(),
            );
        }
        pump(&mut from, &mut to, &mut [0; SMALL], &mut pipes);
        drop(to);
        receiver.read_to_end(&mut bytes).unwrap();
        assert_eq!((bytes.as_slice(), from.broken), (&b"before!after"[..], Some(Break::Reset)));
    }
}
