//! The file, pipe or standard output that takes the lines. It gets whole lines only, and a path is followed through
//! rotation.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The log tells who talks to whom. A file that exists keeps its mode.
const MODE: u32 = 0o600;
/// A stream that takes nothing for this long is checked for having been replaced.
const STALL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// A file that grows within this time is being written by the proxy that we are about to replace.
const WRITE_TIME: Duration = Duration::from_millis(20);

pub struct Output {
    /// This is `None` for standard output.
    path: Option<PathBuf>,
    /// A FIFO can't be opened until it has a reader.
    sink: Option<Sink>,
    /// The path was a FIFO at the start. Its reader may remove it and make it again, and no file must take its place.
    is_fifo: bool,
}

struct Sink {
    file: File,
    identity: Identity,
    kind: Kind,
    /// What has been written ends in the middle of a line, and could not be taken back.
    is_torn: bool,
}

type Identity = (u64, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    File,
    Stream,
    /// The proxy's own log goes into the same stream. If we filled that, any thread that logs would hang.
    StreamWithStderr,
}

fn identity(metadata: &Metadata) -> Identity {
    (metadata.dev(), metadata.ino())
}

impl Output {
    pub fn new(path: &Path) -> Self {
        Self { path: (path != Path::new("-")).then(|| path.into()), sink: None, is_fifo: false }
    }

    /// Opens it for the first time. A FIFO that has no reader yet is no error.
    pub fn open(&mut self) -> io::Result<()> {
        let Some(path) = &self.path else {
            // Other processes may share its flags, so it stays blocking.
            self.sink = Some(Sink::new(io::stdout().as_fd().try_clone_to_owned()?.into())?);
            return Ok(());
        };
        self.is_fifo = fs::metadata(path).is_ok_and(|metadata| metadata.file_type().is_fifo());
        match Sink::open(path, !self.is_fifo) {
            Ok(sink) => self.sink = Some(sink),
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) && self.is_fifo => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Writes whole lines, for as long as that takes. After an error, `lines` are those that have not been written.
    pub fn write(&mut self, lines: &mut &[u8]) -> io::Result<()> {
        loop {
            let sink = self.follow_path()?;
            if lines.is_empty() {
                return Ok(());
            }
            sink.end_torn_line()?;
            if sink.kind == Kind::File {
                return sink.write_to_file(lines);
            }
            sink.write_to_stream(lines)?;
        }
    }

    /// Opens the path again if it no longer leads to our file. A file that is truncated needs nothing, as we append.
    fn follow_path(&mut self) -> io::Result<&mut Sink> {
        if let Some(path) = &self.path {
            let found = fs::metadata(path).ok().map(|metadata| identity(&metadata));
            if self.sink.as_ref().is_none_or(|sink| Some(sink.identity) != found) {
                match Sink::open(path, !self.is_fifo) {
                    Ok(sink) => self.sink = Some(sink),
                    // Lines are better in the file that has been renamed than lost.
                    Err(_) if self.sink.as_ref().is_some_and(Sink::has_name) => {}
                    Err(error) => {
                        self.sink = None;
                        return Err(error);
                    }
                }
            }
        }
        self.sink.as_mut().ok_or(ErrorKind::NotFound.into())
    }
}

impl Sink {
    fn open(path: &Path, may_create: bool) -> io::Result<Self> {
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let sink =
            Self::new(File::options().append(true).create(may_create).mode(MODE).custom_flags(flags).open(path)?)?;
        Ok(Self { is_torn: sink.kind == Kind::File && ends_torn(path).unwrap_or(false), ..sink })
    }

    fn new(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let stderr = io::stderr().as_fd().try_clone_to_owned().and_then(|stderr| File::from(stderr).metadata());
        let kind = if metadata.is_file() {
            Kind::File
        } else if stderr.is_ok_and(|stderr| identity(&stderr) == identity(&metadata)) {
            Kind::StreamWithStderr
        } else {
            Kind::Stream
        };
        Ok(Self { file, identity: identity(&metadata), kind, is_torn: false })
    }

    fn has_name(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
    }

    fn end_torn_line(&mut self) -> io::Result<()> {
        if self.is_torn && (self.kind != Kind::File || self.file.metadata()?.len() > 0) {
            self.file.write_all(b"\n")?;
        }
        self.is_torn = false;
        Ok(())
    }

    /// One write appends all lines at once, so that those of another proxy can't come between them.
    fn write_to_file(&mut self, lines: &mut &[u8]) -> io::Result<()> {
        let written = self.file.write(lines)?;
        let whole = whole_lines(&lines[..written]).len();
        *lines = &lines[whole..];
        if whole < written {
            self.is_torn = self.take_back((written - whole) as u64).is_err();
        }
        if lines.is_empty() { Ok(()) } else { Err(ErrorKind::StorageFull.into()) }
    }

    /// Cuts off the last bytes that we wrote, unless the file has changed since.
    fn take_back(&mut self, length: u64) -> io::Result<()> {
        let end = self.file.stream_position()?;
        if self.file.metadata()?.len() != end {
            return Err(ErrorKind::Other.into());
        }
        let start = end.saturating_sub(length);
        self.file.set_len(start)?;
        // Standard output may not have been opened for appending.
        self.file.seek(SeekFrom::Start(start)).map(drop)
    }

    /// Returns early if the reader stalls. A pipe takes up to `PIPE_BUF` bytes whole or not at all, so neither our exit
    /// nor another writer can tear a line.
    fn write_to_stream(&mut self, lines: &mut &[u8]) -> io::Result<()> {
        while !lines.is_empty() && self.await_room()? {
            let piece = whole_lines(&lines[..lines.len().min(libc::PIPE_BUF)]);
            let mut rest = if piece.is_empty() { *lines } else { piece };
            let length = rest.len();
            // A terminal or a socket may take only a part.
            while !rest.is_empty() {
                match self.file.write(rest) {
                    Ok(0) => return Err(ErrorKind::WriteZero.into()),
                    Ok(written) => rest = &rest[written..],
                    Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                        self.await_room()?;
                    }
                    Err(error) => return Err(error),
                }
                self.is_torn = (1..length).contains(&rest.len());
            }
            *lines = &lines[length..];
        }
        Ok(())
    }

    /// Returns whether to write now. A socket counts as writable only while much of its buffer is free.
    fn await_room(&self) -> io::Result<bool> {
        let mut polled = [PollFd::new(&self.file, PollFlags::OUT)];
        if rustix::io::retry_on_intr(|| poll(&mut polled, Some(&STALL)))? == 0 {
            return Ok(false);
        }
        if self.kind != Kind::StreamWithStderr || polled[0].revents() != PollFlags::OUT {
            return Ok(true);
        }
        let Ok(capacity) = rustix::pipe::fcntl_getpipe_size(&self.file) else { return Ok(true) };
        // A pipe's pages may be only half used, and no event tells when it has come down to a given level.
        for millis in [1, 2, 4, 8, 16, 32, 64, 128, 256] {
            if rustix::io::ioctl_fionread(&self.file)? <= capacity as u64 / 4 {
                return Ok(true);
            }
            sleep(Duration::from_millis(millis));
        }
        Ok(false)
    }
}

fn whole_lines(text: &[u8]) -> &[u8] {
    &text[..text.iter().rposition(|byte| *byte == b'\n').map_or(0, |index| index + 1)]
}

/// Whether a process that was killed, or a crash of the machine, has left a part of a line at the end of this file.
fn ends_torn(path: &Path) -> io::Result<bool> {
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    let mut last = *b"\n";
    if length > 0 {
        file.read_exact_at(&mut last, length - 1)?;
    }
    if last == *b"\n" {
        return Ok(false);
    }
    sleep(WRITE_TIME);
    Ok(file.metadata()?.len() == length)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(output: &mut Output, lines: &str) -> io::Result<()> {
        output.write(&mut lines.as_bytes())
    }

    #[test]
    fn a_torn_line_of_an_earlier_process_does_not_spoil_the_next() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (before, after) in [("a\nb", "a\nb\nc\n"), ("a\n", "a\nc\n"), ("", "c\n")] {
            fs::write(&file, before).unwrap();
            write(&mut Output::new(file.path()), "c\n").unwrap();
            assert_eq!(fs::read_to_string(&file).unwrap(), after);
        }
    }

    #[test]
    fn a_fifo_that_is_removed_does_not_become_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let make = || rustix::fs::mkfifoat(rustix::fs::CWD, &path, MODE.into()).unwrap();
        make();
        let mut output = Output::new(&path);
        output.open().unwrap();
        fs::remove_file(&path).unwrap();
        assert_eq!(write(&mut output, "a\n").unwrap_err().kind(), ErrorKind::NotFound);
        make();
        let reader = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path).unwrap();
        write(&mut output, "b\n").unwrap();
        drop(output);
        assert_eq!(io::read_to_string(reader).unwrap(), "b\n");
    }

    #[test]
    fn lines_follow_a_directory_that_is_moved_and_fail_in_one_that_is_deleted() {
        let top = tempfile::tempdir().unwrap();
        let [folder, moved] = ["logs", "moved"].map(|name| top.path().join(name));
        fs::create_dir(&folder).unwrap();
        let mut output = Output::new(&folder.join("log"));
        output.open().unwrap();
        fs::rename(&folder, &moved).unwrap();
        write(&mut output, "a\n").unwrap();
        assert_eq!(fs::read_to_string(moved.join("log")).unwrap(), "a\n");

        fs::remove_dir_all(&moved).unwrap();
        assert_eq!(write(&mut output, "b\n").unwrap_err().kind(), ErrorKind::NotFound);
        fs::create_dir(&folder).unwrap();
        write(&mut output, "c\n").unwrap();
        assert_eq!(fs::read_to_string(folder.join("log")).unwrap(), "c\n");
    }
}
