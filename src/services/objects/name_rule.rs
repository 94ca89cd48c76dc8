//! The API server's rules for names and labels.

const MAX_LABEL_LENGTH: usize = 63;
pub const MAX_SUBDOMAIN_LENGTH: usize = 253;

#[derive(Clone, Copy, Debug)]
pub enum NameRule {
    /// An RFC 1123 label. Kubernetes lets a Service's name begin with a digit too, with RelaxedServiceNameValidation.
    DnsLabel,
    /// An RFC 1123 subdomain. Kubernetes limits only the whole, and not each part between dots.
    DnsSubdomain,
    LabelValue,
}

impl NameRule {
    pub fn remedy(self) -> String {
        let (limit, characters) = match self {
            Self::DnsLabel => (MAX_LABEL_LENGTH, "a-z, 0-9 and `-`"),
            Self::DnsSubdomain => (MAX_SUBDOMAIN_LENGTH, "a-z, 0-9, `-` and `.`"),
            Self::LabelValue => (MAX_LABEL_LENGTH, "A-Z, a-z, 0-9, `-`, `_` and `.`"),
        };
        format!("use at most {limit} of {characters}, with a letter or digit at each end")
    }

    pub fn allows(self, name: &str) -> bool {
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
