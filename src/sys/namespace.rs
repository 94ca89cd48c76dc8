//! The network namespaces of the node's pods, in which `explain` opens sockets. A proxy never leaves its own.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::netlink::{Netlink, route};
use super::process;

pub struct NetworkNamespace(File);

impl NetworkNamespace {
    pub fn own() -> io::Result<Self> {
        File::open("/proc/thread-self/ns/net").map(Self)
    }

    /// `process` is a directory of `/proc`.
    pub fn of_process(process: &Path) -> io::Result<Self> {
        File::open(process.join("ns/net")).map(Self)
    }

    /// Each namespace in which a visible process runs, once. Every pod has at least its pause process.
    pub fn all() -> impl Iterator<Item = Self> {
        let mut seen = HashSet::new();
        let namespaces = process_directories().filter_map(|process| Self::of_process(&process).ok());
        namespaces.filter(move |namespace| seen.insert(namespace.inode()))
    }

    fn inode(&self) -> Option<u64> {
        self.0.metadata().ok().map(|metadata| metadata.ino())
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.inode() == other.inode()
    }

    /// Runs `work` with this thread in the namespace. A socket stays where it was made. It takes `CAP_SYS_ADMIN`.
    pub fn enter<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let home = Self::own()?;
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?;
        let result = work();
        move_into_link_name_space(home.0.as_fd(), Some(LinkNameSpaceType::Network))?;
        result
    }

    /// Whether one of its interfaces has its peer or its parent in `node`. An address does not tell whose pod it is:
    /// the nodes of several clusters may share one machine, and their pods the same addresses.
    pub fn is_attached_to(&self, node: &Self) -> io::Result<bool> {
        let mut netlink = self.enter(Netlink::route)?;
        // Listing the links is what gives their peers' namespaces a number.
        let links = route::links(&mut netlink)?;
        let node_id = route::namespace_id(&mut netlink, node.0.as_fd())?;
        Ok(node_id.is_some() && links.iter().any(|link| link.peer_namespace == node_id))
    }
}

pub fn process_directories() -> impl Iterator<Item = PathBuf> {
    process::visible_ids().map(|id| format!("/proc/{id}").into())
}
