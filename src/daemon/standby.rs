//! Lets a proxy that must stop give everything back to a process that stands by.
//!
//! Each such process listens on a socket of its own. A connection to it is a call to take over, in the usual way, and
//! the process hangs up once it has tried.

use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use socket2::Socket;
use tokio::net::{UnixListener, UnixStream};

use crate::state_dir::{SocketFile, StateDir};
use crate::sys;

/// How long a process that has been called may take to ask for our sockets.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// The socket of a process that stands by. Its file goes with it.
pub struct Standby {
    listener: UnixListener,
    state_dir: StateDir,
    file: SocketFile,
}

impl Standby {
    /// This comes before the handover, so that the successor can call from its first moment on.
    pub fn listen(state_dir: &StateDir) -> Option<Self> {
        let file = SocketFile::Standby(sys::now_millis());
        let listener = std::os::unix::net::UnixListener::from(state_dir.listen(file).ok()?).try_into().ok()?;
        Some(Self { listener, state_dir: state_dir.clone(), file })
    }

    /// The caller waits for as long as the result is kept.
    pub async fn next_call(&self) -> UnixStream {
        match self.listener.accept().await {
            Ok((stream, _)) => stream,
            // The wait is begun again at the next look at the lock.
            Err(_) => std::future::pending().await,
        }
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        self.state_dir.remove(self.file);
    }
}

/// Calls the processes that stand by, one after another, the latest first.
pub struct HandBack {
    state_dir: StateDir,
    uncalled: Vec<SocketFile>,
    call: Option<Socket>,
    deadline: Instant,
}

impl HandBack {
    pub fn new(state_dir: &StateDir) -> Self {
        let deadline = Instant::now() + CALL_TIMEOUT;
        Self { state_dir: state_dir.clone(), uncalled: state_dir.standby_sockets(), call: None, deadline }
    }

    /// Returns whether a process may still come to take over.
    pub fn is_under_way(&mut self) -> bool {
        let has_hung_up = |call: &mut Socket| {
            !call.recv(&mut [MaybeUninit::uninit()]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        };
        self.call.take_if(has_hung_up);
        while self.call.is_none()
            && let Some(file) = self.uncalled.pop()
        {
            match self.state_dir.connect(file) {
                Ok(call) => {
                    tracing::info!("stopping: handing everything back to the process that stands by");
                    self.call = Some(call);
                }
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => self.state_dir.remove(file),
                Err(_) => {}
            }
        }
        self.call.is_some() && Instant::now() < self.deadline
    }
}
