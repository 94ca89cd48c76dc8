//! Checks names as the API server does. Objects from an API server have passed its checks, and don't come here.
//!
//! Every byte that is not valid text decodes to U+FFFD, so without these checks two objects could share a name.

use std::fmt;

use serde_json::Value;

use crate::services::ObjectKind;
use crate::services::objects::SERVICE_NAME_LABEL;

const MAX_LABEL_LENGTH: usize = 63;
const MAX_SUBDOMAIN_LENGTH: usize = 253;

#[derive(Clone, Copy, Debug)]
enum NameRule {
    /// An RFC 1123 label. Kubernetes lets a Service's name begin with a digit too, with RelaxedServiceNameValidation.
    DnsLabel,
    /// An RFC 1123 subdomain. Kubernetes limits only the whole, and not each part between dots.
    DnsSubdomain,
    LabelValue,
}

impl NameRule {
    fn allows(self, name: &str) -> bool {
        let is_lower_case = !name.contains(|c: char| c.is_ascii_uppercase());
        match self {
            Self::DnsLabel => name.len() <= MAX_LABEL_LENGTH && is_lower_case && is_word(name, &['-']),
            Self::DnsSubdomain => {
                name.len() <= MAX_SUBDOMAIN_LENGTH && is_lower_case && name.split('.').all(|part| is_word(part, &['-']))
            }
            Self::LabelValue => name.len() <= MAX_LABEL_LENGTH && is_word(name, &['-', '_', '.']),
        }
    }
}

/// Whether `text` has only ASCII letters and digits, with `punctuation` between them.
fn is_word(text: &str, punctuation: &[char]) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.chars().all(|c| is_alphanumeric(c) || punctuation.contains(&c))
}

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
        let (limit, characters) = match self.rule {
            NameRule::DnsLabel => (MAX_LABEL_LENGTH, "a-z, 0-9 and `-`"),
            NameRule::DnsSubdomain => (MAX_SUBDOMAIN_LENGTH, "a-z, 0-9, `-` and `.`"),
            NameRule::LabelValue => (MAX_LABEL_LENGTH, "A-Z, a-z, 0-9, `-`, `_` and `.`"),
        };
        write!(f, "; use at most {limit} of {characters}, with a letter or digit at each end")
    }
}

/// Checks the names by which Services, EndpointSlices and their ports find each other.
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
        // A Node's name is only compared with ours, which may be any host name.
        ObjectKind::Node => return Ok(()),
    };
    check_field("namespace", metadata, "namespace", NameRule::DnsLabel)?;
    for port in ports.as_array().into_iter().flatten() {
        check_field("port name", port, "name", NameRule::DnsLabel)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rules_are_the_api_servers() {
        let rules = [NameRule::DnsLabel, NameRule::DnsSubdomain, NameRule::LabelValue];
        for (name, allowed) in [
            ("3scale", [true, true, true]),
            ("80", [true, true, true]),
            ("a--b", [true, true, true]),
            (&"a".repeat(63), [true, true, true]),
            (&"a".repeat(64), [false, true, false]),
            (&"a".repeat(254), [false, false, false]),
            ("web.v1", [false, true, true]),
            ("My_web", [false, false, true]),
            ("a..b", [false, false, true]),
            ("web-", [false, false, false]),
            ("-web", [false, false, false]),
            ("café", [false, false, false]),
        ] {
            assert_eq!(rules.map(|rule| rule.allows(name)), allowed, "{name}");
        }
    }
}
