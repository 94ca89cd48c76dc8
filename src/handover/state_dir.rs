//! The folder under /run. Whoever holds its lock is the node's proxy; the lock passes on with the sockets.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

const HANDOVER_SOCKET: &str = "handover.sock";

pub struct StateDir(PathBuf);

pub enum Claim {
    Ours(OwnedFd),
    Taken,
}

impl StateDir {
    pub fn open(path: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        if fs::metadata(path)?.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another user"));
        }
        let folder = Self(path.into());
        folder.lock_file()?;
        Ok(folder)
    }

    fn lock_file(&self) -> io::Result<File> {
        File::options().create(true).append(true).mode(0o600).open(self.0.join("lock"))
    }

    pub fn claim(&self) -> io::Result<Claim> {
        let file = self.lock_file()?;
        match file.try_lock() {
            Ok(()) => Ok(Claim::Ours(file.into())),
            Err(TryLockError::WouldBlock) => Ok(Claim::Taken),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Replaces the previous owner's socket in one step, with one that only our user can open.
    pub fn listen(&self, name: &str) -> io::Result<tokio::net::UnixListener> {
        let fresh = self.0.join("new.sock");
        let _ = fs::remove_file(&fresh);
        let listener = UnixListener::bind(&fresh)?;
        fs::set_permissions(&fresh, Permissions::from_mode(0o600))?;
        fs::rename(&fresh, self.0.join(name))?;
        listener.set_nonblocking(true)?;
        listener.try_into()
    }

    pub fn listen_for_successors(&self) -> io::Result<tokio::net::UnixListener> {
        self.listen(HANDOVER_SOCKET)
    }

    /// Removes the folder's files, and the folder unless it is a mount point. Returns false if a proxy is using them.
    pub fn remove(path: &Path, other_socket: &str) -> bool {
        let lock = File::open(path.join("lock"));
        if lock.as_ref().is_ok_and(|lock| lock.try_lock().is_err()) {
            return false;
        }
        for name in [HANDOVER_SOCKET, other_socket, "new.sock", "lock"] {
            let _ = fs::remove_file(path.join(name));
        }
        let _ = fs::remove_dir(path);
        true
    }

    pub fn call_owner(&self) -> io::Result<UnixStream> {
        UnixStream::connect(self.0.join(HANDOVER_SOCKET))
    }
}
