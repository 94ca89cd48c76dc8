//! Compares our trees with those of the libraries.

use std::collections::BTreeMap;

use proptest::prelude::*;
use serde::Deserialize;
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use super::*;
use crate::source::manifests::budget::{Budget, Usage};

fn to_value(tree: &Tree, budget: &Budget) -> Value {
    Value::deserialize(Meter::new(budget, |_, _, _| true).deserializer(tree.root())).unwrap()
}

fn ours(text: &str) -> Option<Value> {
    let budget = Budget::new(0, Usage::default());
    let value = yaml::parse(text, &budget).ok().map(|tree| to_value(&tree, &budget));
    assert_eq!(budget.used().memory, 0, "all memory is given back");
    value
}

fn theirs(text: &str) -> Option<Value> {
    serde_saphyr::from_str_with_options(text, crate::config::yaml::options(DuplicateKeyPolicy::Error)).ok()
}

#[test]
fn scalars_have_the_types_that_the_library_gives_them() {
    let words = "~ null NULL nUll y N yes Off tRue 0 -0 80 +80 -80 080 0o17 0x1F 0b11 1_000 80.0 8e1 -1.5e-3 .5 5. \
                 .inf -.inf .nan inf 18446744073709551615 10.0.0.1 1.2 2024-01-01 1:30 100m 1e 0x ::1 - é <<";
    let others = ["", "'80'", "\"null\"", "|\n  80", "!!str 80", "! 80", "!!int '80'", "!!binary d2Vi", "!mine 80"];
    let long = "a".repeat(256);
    for scalar in words.split_whitespace().chain(others).chain([&long[2..], &long[1..], &long]) {
        let text = format!("a: {scalar}\nb: 1");
        assert_eq!(ours(&text), theirs(&text), "{text}");
    }
}

#[test]
fn anchors_and_merge_keys_mean_what_they_do_to_the_library() {
    for text in [
        "{a: &a {p: 1, q: 1}, b: &b {q: 2, r: 2}, c: {p: 3, <<: [*a, *b], r: 3}}",
        "{a: &a {p: 1}, b: &b {<<: *a, p: &hidden 2, q: 2}, c: {<<: *b}, d: *hidden}",
        "{<<: {p: &inner [1], q: 1}, q: 2, r: *inner}",
        "{a: &a 1, b: *a, c: &a 2, d: *a}",
        "{&key a: 1, b: *key, c: {*key : 2}}",
        "{'<<': 1, a: <<, b: {<<: ~}}",
    ] {
        assert!(ours(text).is_some(), "{text}");
        assert_eq!(ours(text), theirs(text), "{text}");
    }
    for text in ["&a [*a]", "[*a]", "{<<: 1}", "{a: 1, b: 2, 'a': 3}", "{[a]: 1}", "{a: &a [], *a : 1}", "[] []"] {
        assert_eq!((ours(text), theirs(text)), (None, None), "{text}");
    }
}

#[test]
fn a_key_of_another_type_is_no_repeat_and_the_last_one_counts() {
    for key in ["1", "1.5", "true", "null"] {
        let last = Some(serde_json::json!({key: "b"}));
        assert_eq!(ours(&format!("{{{key}: a, '{key}': b}}")), last);
        assert_eq!(ours(&format!("{{!!str {key}: a, {key}: b}}")), last);
        assert_eq!(ours(&format!("[&k {key}, {{*k : a, '{key}': b}}]")).map(|list| list[1].clone()), last);
    }
    for repeat in ["{1: a, 1: b}", "{a: a, 'a': b}", "{1: a, '1': b, 1: c}", "{1: a, '1': b, '1': c}"] {
        assert_eq!(ours(repeat), None, "{repeat}");
    }
}

#[test]
fn a_mismatch_has_the_path_that_the_library_gives_it() {
    type Nested = BTreeMap<String, Vec<Vec<BTreeMap<String, u8>>>>;
    for text in ["{a: 1}", "{a: [], b: [[], 1]}", "{a: [[{}, {}, []]]}", "{a: [[], [{b: 1, c.d: 256}]]}"] {
        let budget = Budget::new(0, Usage::default());
        let Ok(tree) = yaml::parse(text, &budget) else { panic!("{text} is not YAML") };
        let meter = Meter::new(&budget, |_, _, _| true);
        let Err(ReadError::Mismatch { path, .. }) = Nested::deserialize(meter.deserializer(tree.root())) else {
            panic!("{text} was read");
        };
        let theirs = serde_path_to_error::deserialize::<_, Nested>(meter.deserializer(tree.root())).unwrap_err();
        assert_eq!(path, format!(".{}", theirs.path()), "{text}");
    }
}

#[test]
fn json_may_repeat_a_key_below_the_top() {
    let budget = Budget::new(0, Usage::default());
    let text = r#"{"a": {"b": 1, "c": "1", "b": 2, "b": [null, true, -1, 1.0, 1e300, "\u0000"]}, "<<": 1}"#;
    let tree = json::parse(text, &budget).unwrap().unwrap();
    assert_eq!(to_value(&tree, &budget), serde_json::from_str::<Value>(text).unwrap());
    assert!(json::parse(r#"{"a": 1, "a": 1}"#, &budget).unwrap().is_none());
}

fn flow_yaml() -> impl Strategy<Value = String> {
    "[0-9][0-9._ex]{0,3}|[a-c]|~|\\*[pq] ".prop_recursive(4, 24, 4, |inner| {
        let list = prop::collection::vec(inner.clone(), 0..4).prop_map(|items| format!("[{}]", items.join(", ")));
        let map = prop::collection::btree_map("[a-d]|<<", inner, 0..4).prop_map(|entries| {
            format!("{{{}}}", String::from_iter(entries.iter().rev().map(|(key, value)| format!("{key}: {value}, "))))
        });
        ("(&[pq] )?", prop_oneof![list, map]).prop_map(|(anchor, node)| anchor + &node)
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::with_cases(500)
    })]

    #[test]
    fn any_document_reads_as_the_library_reads_it(node in flow_yaml()) {
        let text = format!("- &p {{a: 1, b: [2]}}\n- &q {{b: 3, c: 4}}\n- {node}");
        prop_assert_eq!(ours(&text), theirs(&text), "{}", text);
    }
}
