//! Words for what `doctor` finds in the configuration file, in annotations, and in the way to this node's pods.

use super::on_site::bypass;
use super::words::{fact, problem};
use crate::diagnose::Words;
use crate::diagnose::cause::SetupCause;
use crate::intercept::tuning::forwarding_sysctl;

pub fn setup(cause: &SetupCause) -> Words {
    match cause {
        SetupCause::ConfigUnchanged(path) => {
            fact(format!("{} says what it did when the proxy read it", path.display()))
        }
        SetupCause::ConfigChanged { path, fields } => problem(
            format!(
                "{} has changed since the proxy read it, in {}; the old values are in force",
                path.display(),
                fields.join(", ")
            ),
            "restart or upgrade the proxy, which reads the file only as it starts",
        ),
        SetupCause::ConfigBroken(error) => problem(
            format!("the config file has changed since the proxy read it, and the next start would fail: {error}"),
            "mend the file before the proxy restarts; the old values are in force until then",
        ),
        SetupCause::Annotation(service, notice) => fact(format!("Service {service}: {notice}")),
        SetupCause::MoreAnnotations(count) => {
            problem(format!("{count} more annotations are wrong"), "mend these, and run this again")
        }
        SetupCause::ForwardingOff(family) => problem(
            format!("this node does not FORWARD {family} packets, so other nodes can't reach its pods"),
            format!("run `sysctl {}=1`, and set that in /etc/sysctl.d", forwarding_sysctl(*family)),
        ),
        SetupCause::PodsShutOff { block, source, pod } => {
            let replies = if block.hits_replies { "the replies to " } else { "" };
            problem(
                format!(
                    "the chain {} stops {replies}other nodes' connections to this node's pods, such as from {source} to \
                     {pod}; those must pass FORWARD here, under kube-splice as under kube-proxy",
                    block.chain
                ),
                format!("unless that is meant, {}", bypass(block)),
            )
        }
    }
}
