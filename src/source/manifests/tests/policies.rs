//! Tests of Pods, Namespaces and NetworkPolicies in files.

use super::*;
use crate::services::ObjectKind;

const POLICY: &str = "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: p}\n";

fn parse_with_policies(text: &str) -> Result<Contents, String> {
    parse_as(PolicyMode::Enforce, text, None)
}

#[test]
fn the_three_kinds_are_read_in_every_form_of_a_file() {
    let objects = [
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a.b"}, "status": {"podIP": "10.0.0.1"}}),
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}}),
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "p"}}),
    ];
    let typed_lists = objects.each_ref().map(|object| {
        let mut item = object.clone();
        let kind = item.as_object_mut().unwrap().remove("kind").unwrap();
        json!({"apiVersion": object["apiVersion"], "kind": format!("{}List", kind.as_str().unwrap()), "items": [item]})
    });
    for text in [
        format!("\u{feff}{}", to_yaml(&objects).replace('\n', "\r\n")),
        to_yaml(&typed_lists),
        json!({"kind": "List", "items": objects}).to_string(),
    ] {
        let contents = parse_with_policies(&text).unwrap();
        let valid = contents.objects.iter().filter(|object| !object.body.is_invalid());
        assert_eq!(valid.map(|object| object.body.kind()).collect::<Vec<_>>(), ObjectKind::FOR_POLICIES, "{text}");
        assert_eq!(contents.warnings, []);
        let without = parse(&text).unwrap();
        assert_eq!((without.objects.len(), without.unread_policies), (0, 1));
    }
}

#[test]
fn what_could_hide_a_policy_is_an_error_unless_policies_are_off() {
    for (text, said) in [
        (POLICY.replace("NetworkPolicy", "Networkpolicy"), "f:2: kind \"Networkpolicy\" is not known"),
        (POLICY.replace("name:", "nmae:"), "f:1: this NetworkPolicy needs a metadata.name"),
        (POLICY.replace(": p", ": P"), "f:3: the name \"P\" of this NetworkPolicy is not valid"),
        (POLICY.replace(": p", ": p, namspace: shop"), "f:1: the namespace of this NetworkPolicy is in doubt"),
        (POLICY.replace(": p", ": p, namespace: 7"), "f:1: the namespace of this NetworkPolicy is in doubt"),
        (format!("{POLICY}namespace: shop"), "f:1: the namespace of this NetworkPolicy is in doubt"),
        ("kind: Pod\nmetadata: {name: a_b}".into(), "f:2: the name \"a_b\" of this Pod is not valid"),
    ] {
        let error = parse_with_policies(&text).unwrap_err();
        assert!(error.starts_with(said), "{error}");
        assert_eq!(parse(&text).unwrap().warnings, []);
    }
}

#[test]
fn what_has_no_effect_gets_a_warning_unless_policies_are_off() {
    for (text, said) in [
        (POLICY.replace("networking.k8s.io/v1", "projectcalico.org/v3"), "of \"projectcalico.org/v3\" has no effect"),
        ("kind: Pod\nmetadata: {name: a}\nstatus: {podIp: 10.0.0.1}".into(), "Pod default/a, as it has no address"),
    ] {
        let warning = parse_with_policies(&text).unwrap().warnings[0].to_string();
        assert!(warning.contains(said), "{warning}");
        assert_eq!(parse(&text).unwrap().warnings, []);
    }
}

#[test]
fn a_misspelt_key_makes_an_object_invalid() {
    for text in [
        format!("{POLICY}spec: {{ingress: [{{form: []}}]}}"),
        "kind: Pod\nmetadata: {name: a, lables: {}}".into(),
        "kind: Namespace\nmetadata: {name: a, lables: {}}".into(),
    ] {
        assert!(parse_with_policies(&text).unwrap().objects[0].body.is_invalid(), "{text}");
    }
}

#[test]
fn policies_are_counted_over_all_files_valid_or_not() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("a.yaml"), format!("{POLICY}---\n{POLICY}spec: 1\n{}", web("10.0.0.1"))).unwrap();
    fs::write(directory.path().join("b.yaml"), POLICY).unwrap();
    assert_eq!(count_policies(directory.path()).unwrap(), 3);
}
