//! Works out exactly where a stream stood when its process died, or finds that this can't be known.
//!
//! The record gives both counts, but for the one system call that may have been under way. The kernel gives both counts
//! too, but with one more for a FIN, and a closed socket does not say whether it had one. Each fills the other's gap,
//! and whatever they both know must agree.

use rustix::io::Errno;

use super::counters::{Counters, TcpState};
use super::progress::{Failure, Progress, Step};

/// Why a connection can't be proved whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Doubt {
    #[error("the keeper lacks one of their sockets; raise its limit on open files, and ours")]
    SocketIsMissing,
    #[error("the kernel does not count their bytes")]
    NoCounters,
    #[error("the journal and the kernel disagree on their bytes")]
    CountsDisagree,
    #[error("a socket failed in the middle of a read, whose length is not known")]
    FailedDuringRead,
    #[error("bytes that were in flight are gone")]
    BytesAreGone,
    #[error("the kernel has no room to watch their sockets; raise fs.epoll.max_user_watches")]
    NoRoom,
}

/// What the kernel says of one socket.
#[derive(Clone, Copy, Debug)]
pub struct Evidence {
    /// Its counters at the point from which the record counts.
    pub origin: Counters,
    pub now: Counters,
    /// The error that nobody had read from it yet.
    pub error: Option<Errno>,
}

impl Evidence {
    fn read(&self) -> Result<u64, Doubt> {
        self.now.read.checked_sub(self.origin.read).ok_or(Doubt::CountsDisagree)
    }

    fn written(&self) -> Result<u64, Doubt> {
        self.now.written.checked_sub(self.origin.written).ok_or(Doubt::CountsDisagree)
    }
}

/// Returns the exact progress of the stream from `source` to `sink`. `written_back` is what the record of the opposite
/// stream has written to `source`. A connection that is dialling has no sink.
pub fn prove(
    recorded: &Progress,
    written_back: u64,
    source: &Evidence,
    sink: Option<&Evidence>,
) -> Result<Progress, Doubt> {
    let counted = source.read()?;
    let has_new_fin = has_new_fin(recorded, written_back, source)?;
    let read = counted.checked_sub(has_new_fin.into()).ok_or(Doubt::CountsDisagree)?;
    if read < recorded.read || (read > recorded.read && recorded.step != Step::Reading) {
        return Err(Doubt::CountsDisagree);
    }

    let has_ended = has_new_fin || !source.origin.state.awaits_fin();
    let counted = sink.map_or(Ok(0), Evidence::written)?;
    let written = match counted.checked_sub(recorded.written) {
        Some(0) => counted,
        Some(_) if recorded.step == Step::Writing => counted,
        // The one more is the FIN, which is passed on only after all bytes.
        Some(1) if has_ended && read == recorded.written => recorded.written,
        _ => return Err(Doubt::CountsDisagree),
    };

    let failure = match (recorded.failure, source.error) {
        (Some(failure), _) => Some(failure),
        (None, Some(Errno::PIPE)) => Some(Failure::AfterFin),
        (None, Some(_)) => Some(Failure::CutShort),
        // The process has read the error, and died before it could store it.
        (None, None) if source.now.state == TcpState::Closed && !has_ended => Some(Failure::CutShort),
        (None, None) => None,
    };
    Ok(Progress { read, written, step: Step::None, failure, ..*recorded })
}

/// Whether the peer's FIN has come since the origin, and so is among what the kernel counts as read.
fn has_new_fin(recorded: &Progress, written_back: u64, source: &Evidence) -> Result<bool, Doubt> {
    if !source.origin.state.awaits_fin() {
        return Ok(false);
    }
    if source.now.state != TcpState::Closed {
        return Ok(!source.now.state.awaits_fin());
    }
    let has_surplus = source.read()? > recorded.read;
    if !has_surplus || recorded.step != Step::Reading {
        return Ok(has_surplus);
    }
    // The surplus is the last read, or a FIN, or both.
    let has_sent_fin = source.origin.state != TcpState::Established || source.written()? != written_back;
    match (recorded.failure, source.error) {
        // A read gives bytes or an error, never both. So this one took no error away, and the close was a clean one.
        (None, None) => Ok(true),
        (Some(Failure::AfterFin), _) | (None, Some(Errno::PIPE)) => Ok(true),
        // After the peer's FIN, the kernel reports a reset in this way only if we had sent ours too.
        (None, Some(Errno::CONNRESET)) if !has_sent_fin => Ok(false),
        _ => Err(Doubt::FailedDuringRead),
    }
}

#[cfg(test)]
mod tests;
