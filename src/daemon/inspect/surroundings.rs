//! Words for what other programs on the node do to Services, as the log, `doctor` and `explain` give them.

use crate::admin::control::report::{Finding, Level};
use crate::intercept::Presence;
use crate::intercept::audit::{Client, Effect, Leg, MarkUser, Obstruction, OpenMesh, Outranked, Overlap};
use crate::intercept::diagnosis::{self, Neighbours};
use crate::model::Marks;

const CALICO_REMEDY: &str = "Calico stays below us with `chainInsertMode: Append` in its FelixConfiguration";

pub fn log(finding: &Finding) {
    let text = format!("{}; {}", finding.message, finding.remedy.as_deref().unwrap_or("see `kube-splice doctor`"));
    if finding.level == Level::Fault {
        tracing::error!("{text}");
    } else {
        tracing::warn!("{text}");
    }
}

pub fn obstruction(obstruction: &Obstruction) -> Finding {
    let Obstruction { chain, effect, is_certain, example, hits_replies, is_above_ours, command, .. } = obstruction;
    let (does, may_do) = match effect {
        Effect::Drops => ("drops or rejects", "may drop or reject"),
        Effect::Queues => ("queues", "may leave another program to judge"),
        Effect::Steers => ("sends elsewhere", "may send elsewhere"),
        Effect::Untracks => {
            ("hides from conntrack, and so from our rules,", "may hide from conntrack, and so from our rules,")
        }
        Effect::SkipsOurRule => ("accepts", "may accept"),
        Effect::ChangesMark => ("overwrites our mark on", "may overwrite our mark on"),
    };
    let traffic = match example.leg {
        Leg::First(Client::Pod(ip)) => format!("Service traffic from the pod {ip}"),
        Leg::First(Client::Neighbour(ip)) => format!("Service traffic from {ip}"),
        Leg::First(Client::Outsider) => "Service traffic from outside".into(),
        Leg::First(Client::Node) => "Service traffic from the node itself".into(),
        Leg::Dial => "the proxy's dials".into(),
        Leg::DialAsClient => "the proxy's dials with a client's address".into(),
    };
    let verb = if *is_certain { does } else { may_do };
    let replies = if *hits_replies { "the replies to " } else { "" };
    let order = if *is_above_ours { ", before our rule" } else { "" };
    let message =
        format!("the chain {chain} {verb} {replies}{traffic}, such as to {}/{}{order}", example.to, example.protocol);

    let condition = if *is_certain { "unless that is meant" } else { "if it does, and that is not meant" };
    let mut remedy = match command {
        Some(command) if *is_above_ours => format!(
            "{condition}, run `{command}`, which lets Services' traffic skip that rule. A plugin that keeps its rule \
             on top undoes that, and must itself allow the traffic to the node's proxy ports"
        ),
        Some(command) => format!("{condition}, run `{command}`, and the like for other addresses that it hits"),
        None => format!("{condition}, accept that traffic at the top of the chain"),
    };
    if obstruction.is_calicos {
        remedy += &format!(". {CALICO_REMEDY}");
    }
    if *is_certain { Level::Fault } else { Level::Warning }.because(message).remedy(remedy)
}

pub fn displaced(chain: &str) -> Finding {
    Level::Warning
        .because(format!(
            "the chain {chain} came above a jump of ours that must be first, and we moved ours back up; each time \
             that happens, connections that keep the client's address can break, and dials can pass for a mesh's probes"
        ))
        .remedy(format!(
            "if it recurs, use --intercept=nftables, which needs no place in others' chains. {CALICO_REMEDY}"
        ))
}

pub fn outranked(Outranked { family, priorities, loses_services }: &Outranked) -> Finding {
    let priorities: Vec<_> = priorities.iter().map(u32::to_string).collect();
    let lost = if *loses_services { "Services' traffic" } else { "the replies to dials with a client's address" };
    Level::Fault
        .because(format!(
            "an {family} routing rule at priority {} comes before ours and takes {lost}",
            priorities.join(" or ")
        ))
        .remedy(format!("give it a priority of 80 or more; `ip {} rule` lists it", family.pick("-4", "-6")))
}

pub fn open_mesh(OpenMesh { chain, mode }: &OpenMesh) -> Finding {
    Level::Fault
        .because(format!(
            "the mesh's chain {chain} takes the proxy's dials for the kubelet's probes, and {mode} can't prevent that \
             here, so every client of a Service gets past mTLS and authorization at this node's pods"
        ))
        .remedy("use --intercept=nftables, or keep kube-proxy on nodes that have pods of the mesh")
}

pub fn mark_user(MarkUser { place, mark, overlap }: &MarkUser, free: Option<Marks>) -> Finding {
    let (level, effect) = match overlap {
        Overlap::BitsOnly => (Level::Warning, "shares bits with ours; the values differ, so it does no harm as it is"),
        Overlap::MatchesOurs => (Level::Warning, "our dials or their replies can match"),
        Overlap::SetsOurs => (Level::Fault, "is one of ours, so its packets can be taken for the proxy's"),
    };
    let remedy = match free {
        Some(free) => format!("move ours with --mark-mask={free}"),
        None => "free two bits of the mark, and name them in --mark-mask".into(),
    };
    level.because(format!("{place} uses the mark {mark:#x}, which {effect}")).remedy(remedy)
}

/// `presence` is what a serving proxy makes of kube-proxy.
pub fn rivals(Neighbours { kube_proxy, unread, .. }: &Neighbours, presence: Option<Presence>) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !kube_proxy.is_empty() {
        let rules = format!("kube-proxy has rules in {}", kube_proxy.join(" and "));
        findings.push(match presence {
            None => match diagnosis::running_kube_proxy() {
                Some(evidence) => Level::Warning
                    .because(format!("{rules}, and is running {evidence}"))
                    .remedy("stop it on this node; kube-splice leaves them alone until then"),
                None => {
                    Level::Warning.because(rules).remedy("if it has stopped, kube-splice removes them as it starts")
                }
            },
            Some(Presence::Running(evidence)) => Level::Fault
                .because(format!("{rules}, and is running {evidence}, so it serves the Services that it knows"))
                .remedy("stop it on this node; kube-splice then removes them and takes over"),
            Some(Presence::Hidden) => Level::Fault
                .because(format!("{rules}, and puts them back, so it serves the Services that it knows"))
                .remedy("stop it on this node, then restart kube-splice, which removes them"),
            Some(Presence::Unremovable) => Level::Fault
                .because(format!("{rules}, which could not be removed and compete with ours"))
                .remedy("run `kube-proxy --cleanup`; the proxy's log has the cause"),
            Some(Presence::Unknown | Presence::Absent | Presence::Suspected(_) | Presence::Stopped) => Level::Fault
                .because(format!("{rules}, which compete with ours"))
                .remedy("stop kube-proxy on this node; kube-splice removes them once it is sure that it has gone"),
        });
    }
    findings.extend(diagnosis::ipvs_warning().map(|warning| Level::Warning.because(warning)));
    findings
        .extend(unread.iter().map(|cause| Level::Warning.because(cause.to_string()).remedy(diagnosis::UNREAD_REMEDY)));
    findings
}
