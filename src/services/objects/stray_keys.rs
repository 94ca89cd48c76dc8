//! Finds the keys of a Service that were meant as our annotations, and are misspelt or among the labels.

use strsim::{jaro_winkler, osa_distance};

use super::metadata::Metadata;
use crate::services::notice::{ANNOTATIONS, Notice};

const PREFIX: &str = "kube-splice/";
/// This is the prefix as [`letters`] gives it.
const PREFIX_LETTERS: &str = "kubesplice";
/// A word is taken for another if so many letters are wrong, missing, added or swapped.
const MAX_TYPOS: usize = 2;
/// Only so many characters of a key are compared and quoted.
const MAX_KEY_LENGTH: usize = 100;
/// A Service's further stray keys are only counted.
const MAX_NOTICES: usize = 8;

/// Whether an annotation is ours, or would get a notice.
pub fn looks_like_our_annotation(key: &str) -> bool {
    key.starts_with(PREFIX) || meant_by(key).is_some()
}

pub fn notices(metadata: &Metadata) -> Vec<Notice> {
    let unknown = metadata.annotation_keys().filter(|key| !ANNOTATIONS.contains(key)).filter_map(|key| {
        let nearest = meant_by(key).or_else(|| key.strip_prefix(PREFIX).map(nearest_to))?;
        Some(Notice::UnknownAnnotation { key: shortened(key).into(), nearest })
    });
    let misplaced = metadata.labels().filter_map(|(key, _)| {
        // A label that repeats an annotation is there to select the Service by.
        let meant = meant_by(key).filter(|meant| metadata.annotation(meant).is_none())?;
        Some(Notice::AnnotationAsLabel { key: shortened(key).into(), meant })
    });
    let mut all = unknown.chain(misplaced);
    let mut notices: Vec<_> = all.by_ref().take(MAX_NOTICES).collect();
    let more = all.count();
    if more > 0 {
        notices.push(Notice::MoreStrayKeys(more));
    }
    notices
}

/// The annotation that this key is, or nearly is. Other programs have prefixes much like ours, such as `kubeslice.io`,
/// and names like ours, such as `balance`. So there may be typos in the prefix or in the name, but not in both, and
/// none in a prefix that is a domain.
fn meant_by(key: &str) -> Option<&'static str> {
    let key = shortened(key);
    let Some((prefix, name)) = key.rsplit_once('/') else {
        let key = letters(key);
        let name = key.strip_prefix(PREFIX_LETTERS)?;
        return known_within(0, name);
    };
    let prefix_letters = letters(prefix);
    if prefix_letters == PREFIX_LETTERS || prefix.split(['.', '/']).any(|part| letters(part) == PREFIX_LETTERS) {
        known_within(MAX_TYPOS, &letters(name))
    } else if !prefix.contains('.') && is_within(MAX_TYPOS, &prefix_letters, PREFIX_LETTERS) {
        known_within(0, &letters(name))
    } else {
        None
    }
}

fn known_within(typos: usize, name: &str) -> Option<&'static str> {
    ANNOTATIONS.into_iter().find(|known| is_within(typos, name, &name_letters(known)))
}

fn is_within(typos: usize, a: &str, b: &str) -> bool {
    a.chars().count().abs_diff(b.len()) <= typos && osa_distance(a, b) <= typos
}

/// Unlike a count of typos, this measure takes `proxy` for `proxy-protocol` and not for the shorter `serve`.
fn nearest_to(name: &str) -> &'static str {
    let name = letters(shortened(name));
    let likeness = |known: &str| {
        let known = name_letters(known);
        let is_a_part = known.contains(&name) || name.contains(&known);
        jaro_winkler(&name, &known) + f64::from(u8::from(is_a_part))
    };
    ANNOTATIONS.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default()
}

/// Leaves out the differences of case, punctuation and spaces.
fn letters(text: &str) -> String {
    text.chars().filter(|character| character.is_alphanumeric()).map(|letter| letter.to_ascii_lowercase()).collect()
}

fn name_letters(annotation: &str) -> String {
    letters(annotation.trim_start_matches(PREFIX))
}

fn shortened(key: &str) -> &str {
    &key[..key.floor_char_boundary(MAX_KEY_LENGTH)]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Map, Value, json};

    use super::*;

    fn notices_of(metadata: Value) -> Vec<Notice> {
        notices(&serde_json::from_value(metadata).unwrap())
    }

    #[test]
    fn a_misspelt_annotation_is_told_the_nearest_known_one() {
        for (key, name) in [
            ("kube-splice/proxy-protocl", "proxy-protocol"),
            ("kube-splice/proxyProtocol", "proxy-protocol"),
            ("kube-splice/proxy", "proxy-protocol"),
            ("kube-splice/send-proxy-protocol-v2", "proxy-protocol"),
            ("kube-splice/timeout", "drain-timeout"),
            ("kube-splice/load-balancing", "balance"),
            ("kube-splice/serve ", "serve"),
            ("kubesplice/serve", "serve"),
            ("kube-splice.io/balance", "balance"),
            ("service.kube-splice.io/balanec", "balance"),
            ("kube_splice/drain_timeout", "drain-timeout"),
            ("kube.splice/serve", "serve"),
            ("Kube-Splice/Serve", "serve"),
            ("kube-slpice/serve", "serve"),
            ("kube-slice/proxy-protocol", "proxy-protocol"),
            ("kube-splice.serve", "serve"),
            ("kube\u{2011}splice/serve", "serve"),
        ] {
            let [Notice::UnknownAnnotation { key: quoted, nearest }] =
                &notices_of(json!({"annotations": {key: ""}}))[..]
            else {
                panic!("{key} gets no notice")
            };
            assert_eq!((quoted.as_str(), nearest.strip_prefix(PREFIX)), (key, Some(name)));
            assert!(looks_like_our_annotation(key), "{key}");
        }
    }

    #[test]
    fn the_keys_of_other_programs_get_no_notice() {
        for key in [
            "haproxy.org/proxy-protocol",
            "haproxy.router.openshift.io/balance",
            "service.beta.kubernetes.io/aws-load-balancer-proxy-protocol",
            "kubeslice.io/slice",
            "kubeslice.io/serve",
            "kube-slice/server",
            "kube-vip/balance",
            "kube-router.io/service.scheduler",
            "kube-splice.example.com/owner",
            "example.com/kube-splice",
            "kube-splice",
            "proxy-protocol",
            "",
        ] {
            assert_eq!(notices_of(json!({"annotations": {key: "v2"}, "labels": {key: "v2"}})), [], "{key}");
            assert!(!looks_like_our_annotation(key), "{key}");
        }
    }

    #[test]
    fn a_label_gets_a_notice_only_in_the_place_of_an_annotation() {
        for key in ["kube-splice/serve", "kubesplice/Serve"] {
            let expected = Notice::AnnotationAsLabel { key: key.into(), meant: "kube-splice/serve" };
            assert_eq!(notices_of(json!({"labels": {key: "never"}})), [expected]);
        }
        let ours = json!({"kube-splice/serve": "never"});
        assert_eq!(notices_of(json!({"labels": ours, "annotations": ours})), []);
        assert_eq!(notices_of(json!({"labels": {"kube-splice/node": "a"}})), []);
    }

    #[test]
    fn notices_are_few_and_short() {
        let keys = (0..1000).map(|number| (format!("kube-splice/{number}{}", "é".repeat(1000)), json!("")));
        let notices = notices_of(json!({"annotations": Map::from_iter(keys)}));
        assert_eq!(notices[MAX_NOTICES..], [Notice::MoreStrayKeys(1000 - MAX_NOTICES)]);
        assert!(notices.iter().all(|notice| notice.to_string().len() < 250), "{notices:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// Manifests keep only the annotations that look like ours, so those must be the ones that get a notice.
        #[test]
        fn an_edited_key_gets_a_notice_if_it_looks_like_ours(
            known in prop::sample::select(&ANNOTATIONS[..]),
            at: prop::sample::Index,
            removed in 0..3_usize,
            added in "(?s).{0,3}",
        ) {
            let at = at.index(known.len());
            let key = format!("{}{added}{}", &known[..at], &known[known.len().min(at + removed)..]);
            let notices = notices_of(json!({"annotations": {&key: ""}}));
            prop_assert_eq!(notices.len(), usize::from(key != known && looks_like_our_annotation(&key)), "{}", key);
            prop_assert!(notices.iter().all(|notice| !notice.to_string().contains(char::is_control)));
        }
    }
}
