//! Checks names as the API server does. Objects from an API server have passed its checks, and don't come here.
//!
//! Every byte that is not valid text decodes to U+FFFD, so without these checks two objects could share a name.

use std::fmt;

use serde_json::Value;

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
        let shown: String = self.name.chars().take(MAX_SUBDOMAIN_LENGTH).collect();
        write!(f, "the {} {shown:?} of this {} is not valid", self.field, self.kind)?;
        if self.name.contains(char::REPLACEMENT_CHARACTER) {
            f.write_str(", and has bytes that are not UTF-8")?;
        }
        write!(f, "; {}", self.rule.remedy())
    }
}

/// Checks the names by which objects and their ports find each other.
pub fn check(kind: ObjectKind, object: &Value) -> Result<(), InvalidName> {
    // A field that is absent, empty or not a string gets its default, or is reported when the object is parsed.
    let check_field = |field, parent: &Value, key, rule: NameRule| match parent[key].as_str() {
        Some(name) if !name.is_empty() && !rule.allows(name) => {
            Err(InvalidName { kind, field, key, name: name.into(), rule })
        }
        _ => Ok(()),
    };
    let metadata = &object["metadata"];
    let ports = match kind {
        ObjectKind::Service => {
            check_field("name", metadata, "name", NameRule::DnsLabel)?;
            &object["spec"]["ports"]
        }
        ObjectKind::EndpointSlice => {
            check_field("name", metadata, "name", NameRule::DnsSubdomain)?;
            check_field("service-name label", &metadata["labels"], SERVICE_NAME_LABEL, NameRule::LabelValue)?;
            &object["ports"]
        }
        ObjectKind::Pod | ObjectKind::NetworkPolicy => {
            check_field("name", metadata, "name", NameRule::DnsSubdomain)?;
            &Value::Null
        }
        ObjectKind::Namespace => return check_field("name", metadata, "name", NameRule::DnsLabel),
        // A Node's name is only compared with ours, which may be any host name.
        ObjectKind::Node => return Ok(()),
    };
    check_field("namespace", metadata, "namespace", NameRule::DnsLabel)?;
    for port in ports.as_array().into_iter().flatten() {
        check_field("port name", port, "name", NameRule::DnsLabel)?;
    }
    Ok(())
}
