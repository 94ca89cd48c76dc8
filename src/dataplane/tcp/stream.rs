//! What we know of one socket of a connection, and of the stream that is read from it.
//!
//! This is the relay's state machine. It makes no system call: `relay` makes them, and reports their outcomes here.

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// A read that fills this much is taken for the start of bulk. Below it, one copy beats two splices.
pub const BULK_THRESHOLD: usize = 16 << 10;
/// This many small bursts in a row end bulk mode. One is too few, as a large message's tail often comes alone.
const SMALL_BURSTS: u8 = 4;

/// How far a stream has got. It only moves forward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "PhaseFlags", into = "PhaseFlags")]
pub enum Phase {
    #[default]
    Open,
    /// A read has met EOF or an error. Bytes from before it may still be pending.
    Eof,
    /// Every byte has been written to the other socket, and the FIN has been forwarded if there was one.
    Forwarded,
}

/// The form of a [`Phase`] in handover protocol 1.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct PhaseFlags {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    ended: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    done: bool,
}

impl From<Phase> for PhaseFlags {
    fn from(phase: Phase) -> Self {
        Self { ended: phase != Phase::Open, done: phase == Phase::Forwarded }
    }
}

impl From<PhaseFlags> for Phase {
    fn from(flags: PhaseFlags) -> Self {
        match flags {
            PhaseFlags { done: true, .. } => Self::Forwarded,
            PhaseFlags { ended: true, .. } => Self::Eof,
            PhaseFlags { .. } => Self::Open,
        }
    }
}

/// How a socket failed. It takes no more bytes, but those that it had received can still be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SocketFailure {
    /// An RST has cut the peer's stream short.
    #[serde(rename = "reset")]
    Reset,
    /// The kernel has given up on the peer, which also cuts its stream short. Protocol 1 knows this only as a reset.
    #[serde(rename(serialize = "reset"), skip_deserializing)]
    TimedOut,
    /// The RST came after the peer's FIN, so its stream is whole. The kernel reports this as `EPIPE`.
    #[serde(rename = "afterFin")]
    ResetAfterFin,
}

impl SocketFailure {
    fn of(error: Errno) -> Self {
        match error {
            Errno::PIPE => Self::ResetAfterFin,
            // When retransmission gives up, the kernel reports the last ICMP error if there was one.
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH => Self::TimedOut,
            _ => Self::Reset,
        }
    }

    pub fn cuts_stream_short(self) -> bool {
        self != Self::ResetAfterFin
    }
}

/// The part of a stream that must outlive the process, because the kernel won't report it again. The handover sends
/// it as it is, so a new field needs a default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamState {
    #[serde(flatten)]
    pub phase: Phase,
    #[serde(rename = "broken", default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<SocketFailure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadMethod {
    Copy,
    /// Splice through a pipe, or peek if there is none.
    Bulk,
    /// Copy, and ask before each read whether the next byte is urgent.
    CopyToUrgentMark,
}

/// What one attempt to read from the socket found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadOutcome {
    /// This many bytes were read, and there may be more.
    Data(usize),
    /// A copy filled its whole buffer.
    FullBuffer,
    /// This many bytes were read, and the socket offered no more.
    ShortRead(usize),
    /// The urgent byte itself was read.
    UrgentByte,
    /// Nothing was consumed, because the next byte is urgent.
    UrgentMark,
    Eof,
    /// `splice` returns 0 both at EOF and at an urgent mark with a FIN behind it. Only `recv` can tell which.
    EofOrUrgentMark,
    WouldBlock,
    /// Nothing was read or learned, as after `EINTR`.
    Retry,
    /// `recv` failed, which it does only once all data has been read.
    Failed(Errno),
    /// `splice` failed. At an urgent mark it reports a reset although `recv` still has bytes to give.
    SpliceFailed(Errno),
}

impl ReadOutcome {
    pub fn of_recv_error(error: Errno) -> Self {
        match error {
            Errno::AGAIN => Self::WouldBlock,
            Errno::INTR => Self::Retry,
            error => Self::Failed(error),
        }
    }
}

/// How the other socket's peer learns that a stream has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamEnd {
    /// The other socket must be shut down for writing now.
    Fin,
    /// The other direction is over too, so the close that follows sends the FIN.
    FinAtClose,
    /// The stream was cut short, and a FIN would make it look whole. The close will send RST.
    ResetAtClose,
}

/// All fields but `state` are found again by a new process, as epoll reports a socket's readiness when it is added.
#[derive(Debug, Default)]
pub struct Stream {
    state: StreamState,
    /// Epoll has reported input, and no read has found the socket empty since.
    readable: bool,
    /// Epoll has reported room, and no write has found the socket full since.
    writable: bool,
    /// A FIN or an error is queued behind the data, so a short read does not mean that there is nothing more to learn.
    end_is_queued: bool,
    /// There may be an urgent mark ahead, at which `recv` stops short and `splice` stops altogether.
    may_have_urgent_mark: bool,
    /// Bulk mode lasts until this many more small bursts have come in a row.
    small_bursts_left: u8,
    /// The bytes read since the socket was last found empty. The count saturates above [`BULK_THRESHOLD`].
    burst: u16,
}

impl Stream {
    pub fn new(state: StreamState) -> Self {
        Self { state, ..Self::default() }
    }

    pub fn state(&self) -> StreamState {
        self.state
    }

    /// How far the bytes from this socket have got. It says nothing of those that are written to it.
    pub fn read_phase(&self) -> Phase {
        self.state.phase
    }

    pub fn failure(&self) -> Option<SocketFailure> {
        self.state.failure
    }

    pub fn is_writable(&self) -> bool {
        self.writable && self.state.failure.is_none()
    }

    pub fn end_is_queued(&self) -> bool {
        self.end_is_queued
    }

    /// How to read next, or `None` if there is nothing to read.
    pub fn read_method(&self) -> Option<ReadMethod> {
        if self.state.phase != Phase::Open || !self.readable {
            None
        } else if self.may_have_urgent_mark {
            Some(ReadMethod::CopyToUrgentMark)
        } else if self.small_bursts_left > 0 {
            Some(ReadMethod::Bulk)
        } else {
            Some(ReadMethod::Copy)
        }
    }

    pub fn on_event(&mut self, flags: EventFlags) {
        self.end_is_queued |= flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        self.writable |= flags.intersects(EventFlags::OUT | EventFlags::HUP);
        self.may_have_urgent_mark |= flags.contains(EventFlags::PRI);
        self.readable |= self.end_is_queued || flags.intersects(EventFlags::IN | EventFlags::PRI);
    }

    /// The kernel reports a reset once, to whichever call comes first. Later reads find the data before it and then
    /// what looks like a clean EOF, so the failure must be remembered.
    pub fn on_error(&mut self, error: Errno) {
        self.state.failure.get_or_insert(SocketFailure::of(error));
        self.readable = true;
        self.end_is_queued = true;
    }

    /// Returns the number of bytes that the write took.
    pub fn on_write(&mut self, result: Result<usize, Errno>) -> usize {
        match result {
            Ok(count) => return count,
            Err(Errno::AGAIN) => self.writable = false,
            Err(Errno::INTR) => {}
            Err(error) => self.on_error(error),
        }
        0
    }

    pub fn on_read(&mut self, outcome: ReadOutcome) {
        match outcome {
            ReadOutcome::Data(count) => self.add_to_burst(count),
            ReadOutcome::FullBuffer => {
                self.add_to_burst(BULK_THRESHOLD);
                self.small_bursts_left = SMALL_BURSTS;
            }
            ReadOutcome::ShortRead(count) => {
                self.add_to_burst(count);
                // This saves the read that would find nothing. Epoll reports whatever comes later.
                if !self.end_is_queued && !self.may_have_urgent_mark {
                    self.on_empty();
                }
            }
            ReadOutcome::UrgentByte => {
                self.add_to_burst(1);
                self.may_have_urgent_mark = false;
            }
            ReadOutcome::UrgentMark | ReadOutcome::EofOrUrgentMark => self.may_have_urgent_mark = true,
            ReadOutcome::Eof => self.state.phase = Phase::Eof,
            ReadOutcome::WouldBlock => self.on_empty(),
            ReadOutcome::Retry => {}
            ReadOutcome::Failed(error) => {
                self.on_error(error);
                self.state.phase = Phase::Eof;
            }
            ReadOutcome::SpliceFailed(error) => {
                self.on_error(error);
                self.may_have_urgent_mark = true;
            }
        }
    }

    /// Call this only when no byte is pending. If the stream is at EOF, it becomes finished, and the result says how to
    /// pass its end on to `other`'s socket.
    pub fn finish_if_at_eof(&mut self, other: &Self) -> Option<StreamEnd> {
        if self.state.phase != Phase::Eof {
            return None;
        }
        self.state.phase = Phase::Forwarded;
        Some(match self.state.failure {
            Some(failure) if failure.cuts_stream_short() => StreamEnd::ResetAtClose,
            None if other.read_phase() == Phase::Forwarded => StreamEnd::FinAtClose,
            _ => StreamEnd::Fin,
        })
    }

    fn add_to_burst(&mut self, count: usize) {
        self.burst = self.burst.saturating_add(u16::try_from(count).unwrap_or(u16::MAX));
    }

    fn on_empty(&mut self) {
        self.readable = false;
        match usize::from(self.burst) {
            0 => {}
            1..BULK_THRESHOLD => self.small_bursts_left = self.small_bursts_left.saturating_sub(1),
            _ => self.small_bursts_left = SMALL_BURSTS,
        }
        self.burst = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(flags: EventFlags, outcomes: &[ReadOutcome]) -> Stream {
        let mut stream = Stream::default();
        stream.on_event(flags);
        for outcome in outcomes {
            stream.on_read(*outcome);
        }
        stream
    }

    #[test]
    fn a_short_read_ends_the_turn_unless_a_fin_or_an_urgent_mark_is_behind_it() {
        let next = |flags| after(flags, &[ReadOutcome::ShortRead(10)]).read_method();
        assert_eq!(next(EventFlags::IN), None);
        assert_eq!(next(EventFlags::IN | EventFlags::RDHUP), Some(ReadMethod::Copy));
        assert_eq!(next(EventFlags::IN | EventFlags::PRI), Some(ReadMethod::CopyToUrgentMark));
    }

    #[test]
    fn a_full_buffer_starts_bulk_mode_and_four_small_bursts_in_a_row_end_it() {
        let mut stream = after(EventFlags::IN, &[ReadOutcome::FullBuffer, ReadOutcome::WouldBlock]);
        for size in [10, 10, 10, 1 << 16, 10, 10, 0, 10, 10] {
            stream.on_event(EventFlags::IN);
            assert_eq!(stream.read_method(), Some(ReadMethod::Bulk));
            stream.on_read(ReadOutcome::ShortRead(size));
        }
        stream.on_event(EventFlags::IN);
        assert_eq!(stream.read_method(), Some(ReadMethod::Copy));
    }

    #[test]
    fn only_recv_can_end_a_stream() {
        for outcome in [ReadOutcome::EofOrUrgentMark, ReadOutcome::SpliceFailed(Errno::CONNRESET)] {
            let mut stream = after(EventFlags::IN, &[ReadOutcome::FullBuffer, outcome]);
            assert_eq!(stream.read_method(), Some(ReadMethod::CopyToUrgentMark));
            assert_eq!(stream.finish_if_at_eof(&Stream::default()), None);
            stream.on_read(ReadOutcome::UrgentByte);
            assert_eq!(stream.read_method(), Some(ReadMethod::Bulk));
            stream.on_read(ReadOutcome::Eof);
            assert_eq!((stream.read_phase(), stream.read_method()), (Phase::Eof, None));
        }
    }

    #[test]
    fn a_reset_that_a_write_has_met_leaves_the_data_to_be_read_and_sends_no_fin() {
        let mut stream = after(EventFlags::OUT, &[]);
        assert_eq!(stream.on_write(Err(Errno::CONNRESET)), 0);
        stream.on_write(Err(Errno::PIPE));
        assert!(!stream.is_writable());
        stream.on_read(ReadOutcome::ShortRead(10));
        assert_eq!(stream.read_method(), Some(ReadMethod::Copy));
        stream.on_read(ReadOutcome::Eof);
        assert_eq!(stream.finish_if_at_eof(&Stream::default()), Some(StreamEnd::ResetAtClose));
    }

    #[test]
    fn the_first_fin_is_sent_once_and_the_second_is_left_to_the_close() {
        let [mut first, mut second] = [(); 2].map(|()| after(EventFlags::RDHUP, &[ReadOutcome::Eof]));
        assert_eq!(first.finish_if_at_eof(&second), Some(StreamEnd::Fin));
        assert_eq!(first.finish_if_at_eof(&second), None);
        assert_eq!(second.finish_if_at_eof(&first), Some(StreamEnd::FinAtClose));
    }

    #[test]
    fn a_fin_before_a_reset_is_still_forwarded() {
        let finished = Stream::new(StreamState { phase: Phase::Forwarded, failure: None });
        let mut stream = Stream::default();
        stream.on_error(Errno::PIPE);
        stream.on_read(ReadOutcome::Eof);
        assert_eq!(stream.finish_if_at_eof(&finished), Some(StreamEnd::Fin));
    }

    #[test]
    fn a_full_socket_takes_no_write_until_epoll_says_so() {
        let mut stream = after(EventFlags::OUT, &[]);
        stream.on_write(Err(Errno::AGAIN));
        assert!(!stream.is_writable());
        stream.on_event(EventFlags::OUT);
        assert!(stream.is_writable());
    }

    #[test]
    fn a_timeout_is_handed_over_as_a_reset() {
        let state = after(EventFlags::ERR, &[ReadOutcome::Failed(Errno::TIMEDOUT)]).state();
        let json = serde_json::to_string(&state).unwrap();
        assert_eq!(json, r#"{"ended":true,"broken":"reset"}"#);
        let read: StreamState = serde_json::from_str(&json).unwrap();
        assert_eq!(read, StreamState { phase: Phase::Eof, failure: Some(SocketFailure::Reset) });
    }
}
