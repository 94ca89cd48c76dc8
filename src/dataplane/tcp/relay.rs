//! Moves bytes from one socket to another. Small messages are copied and bulk is spliced.

use std::net::Shutdown;
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustix::pipe::{SpliceFlags, splice};

use super::side::{Pending, Side};
use super::stream::{BULK_THRESHOLD, ReadMethod, ReadOutcome, StreamEnd};
use crate::dataplane::pipes::{PIPE_SIZE, Pipe, Pipes};
use crate::sys;

/// The bytes that one direction may move before other connections get their turn.
const MAX_BYTES_PER_TURN: usize = PIPE_SIZE;

/// What one call of [`pump`] has written.
#[derive(Default)]
pub struct Moved {
    pub bytes: usize,
    /// The part of `bytes` that was not copied.
    pub spliced: usize,
    /// The turn ended with work left.
    pub has_more: bool,
}

/// Moves bytes until `from` is empty, `to` is full or the turn is over.
pub fn pump(from: &mut Side, to: &mut Side, buffer: &mut [u8], pipes: &mut Pipes) -> Moved {
    let mut moved = Moved::default();
    while to.stream.failure().is_none() {
        if let Some(mut pending) = from.pending.take() {
            if !flush(&mut pending, to, &mut moved) {
                from.pending = Some(pending);
                break;
            }
            if let Pending::Piped { pipe, .. } = *pending {
                pipes.give_back(pipe);
            }
        }
        let Some(method) = from.stream.read_method() else { break };
        if !to.stream.is_writable() {
            break;
        }
        if moved.bytes >= MAX_BYTES_PER_TURN {
            moved.has_more = true;
            break;
        }
        let outcome = match method {
            ReadMethod::CopyToUrgentMark if is_at_urgent_mark(from) => read_urgent_byte(from),
            ReadMethod::Copy | ReadMethod::CopyToUrgentMark => copy_once(from, to, buffer, &mut moved),
            ReadMethod::Bulk => match pipes.take() {
                Some(pipe) => splice_once(from, to, pipe, pipes, &mut moved),
                None => peek_once(from, to, buffer, &mut moved),
            },
        };
        from.stream.on_read(outcome);
    }
    moved
}

/// Forwards the FIN only once nothing is pending. Any sooner, the rest could never be sent, and the peer would take a
/// cut-off stream for a whole one. Returns whether the stream has just finished.
pub fn forward_end(from: &mut Side, to: &mut Side) -> bool {
    if from.pending.is_some() {
        return false;
    }
    let Some(end) = from.stream.finish_if_at_eof(&to.stream) else { return false };
    if end == StreamEnd::Fin && to.socket.shutdown(Shutdown::Write).is_err() {
        to.read_socket_error();
    }
    true
}

/// Returns whether all pending bytes have been written.
fn flush(pending: &mut Pending, to: &mut Side, moved: &mut Moved) -> bool {
    match pending {
        Pending::Bytes { data, urgent } => {
            let flags = if *urgent { SendFlags::NOSIGNAL | SendFlags::OOB } else { SendFlags::NOSIGNAL };
            while !data.is_empty() && to.stream.is_writable() {
                let count = to.stream.on_write(send(&to.socket, data, flags));
                data.drain(..count);
                moved.bytes += count;
            }
            data.is_empty()
        }
        Pending::Piped { pipe, length } => match empty_pipe(pipe, length, to, moved) {
            Ok(()) => *length == 0,
            // The pipe came from a process that was allowed to splice.
            Err(cause) => {
                if pending.move_to_memory().is_err() {
                    to.stream.on_error(cause);
                    return false;
                }
                flush(pending, to, moved)
            }
        },
    }
}

fn denies_splice(error: Errno) -> bool {
    matches!(error, Errno::NOSYS | Errno::INVAL | Errno::PERM | Errno::OPNOTSUPP)
}

/// Writes what `to` takes, and leaves the count of the rest in `length`. It fails only if `splice` is denied.
fn empty_pipe(pipe: &Pipe, length: &mut usize, to: &mut Side, moved: &mut Moved) -> Result<(), Errno> {
    while *length > 0 && to.stream.is_writable() {
        let result = match splice(&pipe.read, None, &to.socket, None, *length, SpliceFlags::NONBLOCK) {
            Err(cause) if denies_splice(cause) => return Err(cause),
            // A pipe that ends before its bytes do would otherwise keep us here for ever.
            Ok(0) => Err(Errno::IO),
            result => result,
        };
        let count = to.stream.on_write(result);
        *length -= count;
        moved.bytes += count;
        moved.spliced += count;
    }
    Ok(())
}

fn splice_once(from: &mut Side, to: &mut Side, pipe: Pipe, pipes: &mut Pipes, moved: &mut Moved) -> ReadOutcome {
    let outcome = match splice(&from.socket, None, &pipe.write, None, PIPE_SIZE, SpliceFlags::NONBLOCK) {
        Ok(0) => ReadOutcome::EofOrUrgentMark,
        Ok(count) => {
            // A short count proves nothing, as a pipe can run out of slots before it runs out of room. FIONREAD is
            // cheaper than a splice that finds nothing.
            let is_empty =
                count < PIPE_SIZE && !from.stream.end_is_queued() && rustix::io::ioctl_fionread(&from.socket) == Ok(0);
            let outcome = if is_empty { ReadOutcome::ShortRead(count) } else { ReadOutcome::Data(count) };
            let mut length = count;
            if empty_pipe(&pipe, &mut length, to, moved).is_err() || length > 0 {
                from.pending = Some(Box::new(Pending::Piped { pipe, length }));
                return outcome;
            }
            outcome
        }
        Err(cause) if denies_splice(cause) => {
            pipes.disable(cause);
            ReadOutcome::Retry
        }
        // The pipe is empty, so it is the socket that would block.
        Err(Errno::AGAIN) => ReadOutcome::WouldBlock,
        Err(Errno::INTR) => ReadOutcome::Retry,
        Err(error) => ReadOutcome::SpliceFailed(error),
    };
    pipes.give_back(pipe);
    outcome
}

/// Returns the bytes that `recv` gave, or else why there were none.
fn receive<'a>(from: &Side, buffer: &'a mut [u8], flags: RecvFlags) -> Result<&'a [u8], ReadOutcome> {
    match recv(&from.socket, &mut *buffer, flags) {
        Ok((0, _)) => Err(ReadOutcome::Eof),
        Ok((count, _)) => Ok(&buffer[..count]),
        Err(error) => Err(ReadOutcome::of_recv_error(error)),
    }
}

fn is_at_urgent_mark(side: &Side) -> bool {
    sys::at_urgent_mark(side.socket.as_fd()).unwrap_or(false)
}

/// Moves bulk without a pipe. Only what the other socket has taken is consumed, so a stalled stream holds no memory of
/// ours.
fn peek_once(from: &Side, to: &mut Side, buffer: &mut [u8], moved: &mut Moved) -> ReadOutcome {
    let data = match receive(from, buffer, RecvFlags::PEEK) {
        Ok(data) => data,
        Err(outcome) => return outcome,
    };
    // Urgent data may have come since the last event.
    if is_at_urgent_mark(from) {
        return ReadOutcome::UrgentMark;
    }
    let sent = to.stream.on_write(send(&to.socket, data, SendFlags::NOSIGNAL));
    moved.bytes += sent;
    // With `MSG_TRUNC` the kernel discards the bytes without copying them again.
    if sent > 0 && recv(&from.socket, &mut buffer[..sent], RecvFlags::TRUNC).map(|(count, _)| count) != Ok(sent) {
        return ReadOutcome::Failed(Errno::IO);
    }
    ReadOutcome::Data(sent)
}

fn copy_once(from: &mut Side, to: &mut Side, buffer: &mut [u8], moved: &mut Moved) -> ReadOutcome {
    let data = match receive(from, &mut buffer[..BULK_THRESHOLD], RecvFlags::empty()) {
        Ok(data) => data,
        Err(outcome) => return outcome,
    };
    let sent = to.stream.on_write(send(&to.socket, data, SendFlags::NOSIGNAL));
    moved.bytes += sent;
    if sent < data.len() {
        from.pending = Some(Box::new(Pending::Bytes { data: data[sent..].to_vec(), urgent: false }));
    }
    if data.len() == BULK_THRESHOLD { ReadOutcome::FullBuffer } else { ReadOutcome::ShortRead(data.len()) }
}

/// Leaves the byte pending, for `flush` to send with `MSG_OOB`.
fn read_urgent_byte(from: &mut Side) -> ReadOutcome {
    match receive(from, &mut [0], RecvFlags::empty()) {
        Ok(byte) => {
            from.pending = Some(Box::new(Pending::Bytes { data: byte.to_vec(), urgent: true }));
            ReadOutcome::UrgentByte
        }
        Err(outcome) => outcome,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use rustix::event::epoll::EventFlags;
    use rustix::event::{PollFd, PollFlags, poll};
    use socket2::Socket;

    use super::*;
    use crate::dataplane::tcp::stream::{SocketFailure, StreamState};

    fn pair() -> (Socket, Socket) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connecting = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (connecting.into(), listener.accept().unwrap().0.into())
    }

    /// The urgent byte and the RST both come after the last event, so `splice` is the first to meet them.
    #[test]
    fn a_reset_behind_urgent_data_costs_no_byte() {
        let (sender, from) = pair();
        let (to, mut receiver) = pair();
        from.set_out_of_band_inline(true).unwrap();
        receiver.set_out_of_band_inline(true).unwrap();
        sender.set_tcp_nodelay(true).unwrap();
        sender.send_out_of_band(b"before!").unwrap();
        sender.send(b"after").unwrap();
        sender.set_linger(Some(Duration::ZERO)).unwrap();
        drop(sender);
        poll(&mut [PollFd::new(&from, PollFlags::empty())], None).unwrap();

        let [mut from, mut to] = [from, to].map(|socket| Side::new(socket, StreamState::default(), None));
        from.stream.on_event(EventFlags::IN | EventFlags::RDHUP);
        from.stream.on_read(ReadOutcome::FullBuffer);
        to.stream.on_event(EventFlags::OUT);
        let mut pipes = Pipes::new(false, Default::default(), Default::default());
        while from.stream.read_method() == Some(ReadMethod::Bulk) {
            let (read, write) = rustix::pipe::pipe().unwrap();
            let pipe = Pipe::inherited(read, write, &Default::default());
            let outcome = splice_once(&mut from, &mut to, pipe, &mut pipes, &mut Moved::default());
            from.stream.on_read(outcome);
        }
        pump(&mut from, &mut to, &mut [0; BULK_THRESHOLD], &mut pipes);
        drop(to);
        let mut bytes = Vec::new();
        receiver.read_to_end(&mut bytes).unwrap();
        assert_eq!(bytes, b"before!after");
        assert_eq!(from.stream.failure(), Some(SocketFailure::Reset));
    }
}
