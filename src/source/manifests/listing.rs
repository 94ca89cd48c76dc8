//! Lists the files, with stamps that tell whether they have changed.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::error::Error;
use crate::config::yaml;

/// The limit is for all files together. 10,000 Services with slices, as `kubectl get -o yaml` prints them, take about a
/// tenth of it.
pub const MAX_BYTES: u64 = 256 << 20;
const MAX_FILES: usize = 100_000;

pub type Listing = BTreeMap<PathBuf, Stamp>;

/// Tells one version of a file from another. Links are followed, so swapping one changes the stamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    inode: (u64, u64),
    size: u64,
    /// This is the ctime, as `cp -p` and `rsync` set the modification time back.
    changed: (i64, i64),
}

impl Stamp {
    /// Returns `None` for anything but a regular file, as reading a pipe could block for ever.
    pub fn of(path: &Path) -> io::Result<Option<Self>> {
        let file = fs::metadata(path)?;
        if !file.is_file() {
            return Ok(None);
        }
        Ok(Some(Self { inode: (file.dev(), file.ino()), size: file.len(), changed: (file.ctime(), file.ctime_nsec()) }))
    }

    /// Makes this match no version, but remembers which file took its place, in case that one proves broken.
    pub fn outdate(&mut self, by: &Self) {
        *self = Self { size: u64::MAX, ..*by };
    }

    /// Whether the file was truncated in place, as opposed to replaced by an empty file.
    pub fn is_emptied_from(&self, earlier: &Self) -> bool {
        self.size == 0 && self.inode == earlier.inode
    }
}

/// The size of all files together. One that is over the limit will not be read.
pub fn size(listing: &Listing) -> u64 {
    listing.values().map(|stamp| stamp.size).sum::<u64>().min(MAX_BYTES)
}

pub fn list(path: &Path) -> Result<Listing, Error> {
    let unreadable = |path: &Path, cause| Error::File(yaml::Error::Read { path: path.to_owned(), cause });
    if let Some(stamp) = Stamp::of(path).map_err(|cause| unreadable(path, cause))? {
        return Ok(Listing::from([(path.to_owned(), stamp)]));
    }
    let entries = fs::read_dir(path).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotADirectory => Error::NotAFile(path.to_owned()),
        _ => unreadable(path, cause),
    })?;
    let mut files = Vec::new();
    let mut bytes = 0;
    for entry in entries {
        let name = entry.map_err(|cause| unreadable(path, cause))?.file_name();
        if !is_manifest(name.as_ref()) {
            continue;
        }
        let file = path.join(name);
        match Stamp::of(&file) {
            Ok(Some(stamp)) => {
                bytes += stamp.size;
                files.push((file, stamp));
            }
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(unreadable(&file, cause)),
            // The entry is a subdirectory, or a link to nothing, as a key that has left a ConfigMap is for a moment.
            Ok(None) | Err(_) => {}
        }
        if files.len() > MAX_FILES || bytes > MAX_BYTES {
            return Err(Error::TooMuch { path: path.to_owned(), max_files: MAX_FILES, max_bytes: MAX_BYTES });
        }
    }
    Ok(files.into_iter().collect())
}

/// Editors' swap, lock and backup files are hidden or have other endings. So are a ConfigMap's inner directories.
pub fn is_manifest(name: &Path) -> bool {
    let ending = name.extension().unwrap_or_default();
    !name.as_os_str().as_encoded_bytes().starts_with(b".")
        && ["yaml", "yml", "json"].iter().any(|known| ending.eq_ignore_ascii_case(known))
}
