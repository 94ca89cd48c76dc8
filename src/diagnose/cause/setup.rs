//! What `doctor` finds in the settings of the proxy, of Services, and of the node as the home of endpoints.

use std::net::IpAddr;
use std::path::PathBuf;

use crate::config;
use crate::intercept::audit::Block;
use crate::model::{Family, ObjectName};
use crate::services::Notice;

#[derive(Debug)]
pub enum SetupCause {
    ConfigUnchanged(PathBuf),
    /// These fields of the file are no longer what they were when the proxy read it.
    ConfigChanged {
        path: PathBuf,
        fields: Vec<&'static str>,
    },
    /// The next start would fail with this error.
    ConfigBroken(config::Error),
    Annotation(ObjectName, Notice),
    MoreAnnotations(usize),
    ForwardingOff(Family),
    /// A chain stops another node's connections to this node's pods, such as those from `source` to `pod`.
    PodsShutOff {
        block: Block,
        source: IpAddr,
        pod: IpAddr,
    },
}
