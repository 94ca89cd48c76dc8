//! Checks names as the API server does. Objects from an API server have passed its checks, and don't come here.
//!
//! Every byte that is not valid text decodes to U+FFFD, so without these checks two objects could share a name.

use std::fmt;

use super::tree::Node;
use crate::model::{ObjectName, printable_within};
use crate::services::ObjectKind;
use crate::services::objects::{MAX_SUBDOMAIN_LENGTH, NameRule, SERVICE_NAME_LABEL};

#[derive(Debug, thiserror::Error)]
pub struct InvalidName {
    kind: ObjectKind,
    /// What the message calls the field.
    field: &'static str,
    /// The key under which the file has the name.
    pub key: &'static str,
    pub name: String,
    rule: NameRule,
}

impl fmt::Display for InvalidName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The limit leaves room for the quotes.
        let shown = printable_within(format_args!("{:?}", self.name), MAX_SUBDOMAIN_LENGTH + 2);
        write!(f, "the {} {shown} of this {} is not valid", self.field, self.kind)?;
        if self.name.contains(char::REPLACEMENT_CHARACTER) {
            f.write_str(", and has bytes that are not UTF-8")?;
        }
        write!(f, "; {}", self.rule.remedy())
    }
}

/// Returns `None` for an object without a name.
pub fn name_of(object: Node) -> Option<ObjectName> {
    let field = |key| object.get("metadata").get(key).as_str().filter(|text| !text.is_empty());
    Some(ObjectName::new(field("namespace").unwrap_or("default"), field("name")?))
}

/// Checks the names by which objects and their ports find each other.
pub fn check(kind: ObjectKind, object: Node) -> Result<(), InvalidName> {
    // A field that is absent, empty or not a string gets its default, or is reported when the object is parsed.
    let check_field = |field, parent: Node, key, rule: NameRule| match parent.get(key).as_str() {
        Some(name) if !name.is_empty() && !rule.allows(name) => {
            Err(InvalidName { kind, field, key, name: name.into(), rule })
        }
        _ => Ok(()),
    };
    let metadata = object.get("metadata");
    let ports = match kind {
        ObjectKind::Service => {
            check_field("name", metadata, "name", NameRule::DnsLabel)?;
            object.get("spec").get("ports")
        }
        ObjectKind::EndpointSlice => {
            check_field("name", metadata, "name", NameRule::DnsSubdomain)?;
            check_field("service-name label", metadata.get("labels"), SERVICE_NAME_LABEL, NameRule::LabelValue)?;
            object.get("ports")
        }
        ObjectKind::Pod | ObjectKind::NetworkPolicy => {
            check_field("name", metadata, "name", NameRule::DnsSubdomain)?;
            Node::NULL
        }
        ObjectKind::Namespace => return check_field("name", metadata, "name", NameRule::DnsLabel),
        // A Node's name is only compared with ours, which may be any host name.
        ObjectKind::Node => return Ok(()),
    };
    check_field("namespace", metadata, "namespace", NameRule::DnsLabel)?;
    for port in ports.items() {
        check_field("port name", port, "name", NameRule::DnsLabel)?;
    }
    Ok(())
}
