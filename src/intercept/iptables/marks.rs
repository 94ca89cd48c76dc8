//! The rules of the table `mangle`, which mark the replies to our dials for the routing rules of `keep_source`.

use crate::intercept::wanted::Wanted;
use crate::model::Protocol;

/// `target` is `MARK` or `CONNMARK`. All 32 bits are set.
fn set_mark(target: &str, mark: u32) -> String {
    format!("-j {target} --set-xmark {mark:#x}/0xffffffff")
}

/// Gives the replies to our dials this mark, and accepts them so that no later rule of the table changes it.
fn mark_replies(mark: u32, wanted: &Wanted) -> Vec<String> {
    let mut rules = Vec::new();
    for dial in wanted.dial_marks() {
        rules.push(format!("-m connmark --mark {dial:#x} -m conntrack --ctdir REPLY {}", set_mark("MARK", mark)));
    }
    rules.push(format!("-m mark --mark {mark:#x} -j ACCEPT"));
    rules
}

/// Returns the rules for incoming packets, which mark the replies of pods and of other nodes.
pub fn incoming_rules(has_socket_match: bool, wanted: &Wanted) -> Vec<String> {
    let reply = wanted.marks.reply();
    // No other packet may get to the routing rule with our mark.
    let mut rules = vec![format!("-m mark --mark {reply:#x} {}", set_mark("MARK", 0))];
    if has_socket_match {
        // If a conntrack mark has our bits and more, another program has added its bits to our entry, or the entry is
        // that program's own. The socket tells which.
        for dial in wanted.dial_marks() {
            let has_more_bits = format!("-m connmark --mark {dial:#x}/{dial:#x} -m connmark ! --mark {dial:#x}");
            rules.push(format!(
                "{has_more_bits} -m conntrack --ctdir REPLY -m socket --transparent {}",
                set_mark("MARK", reply)
            ));
        }
    }
    rules.extend(mark_replies(reply, wanted));
    rules
}

/// Returns the rules for outgoing packets, which copy a dial's mark to its conntrack entry, and mark the replies of
/// endpoints on the node's own network.
pub fn outgoing_rules(keep_source: bool, wanted: &Wanted) -> Vec<String> {
    let mut rules = Vec::new();
    let save = set_mark("CONNMARK", wanted.marks.dial());
    // A tunnel's outer packet inherits the mark. If its entry got it, all that comes through would look like a reply.
    for protocol in Protocol::ALL.map(Protocol::keyword) {
        for dial in wanted.dial_marks() {
            rules.push(format!("-p {protocol} -m mark --mark {dial:#x} -m conntrack --ctdir ORIGINAL {save}"));
        }
    }
    if keep_source {
        rules.extend(mark_replies(wanted.marks.local_reply(), wanted));
    }
    rules
}
