//! Tests of what a file's text means. `watching` has those of files that change.

mod bounds;
mod policies;
mod watching;

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::contents::Contents;
use super::error::Warning;
use super::listing::MAX_BYTES;
use super::*;

fn service(name: &str, ip: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name},
           "spec": {"clusterIP": ip, "ports": [{"port": 80}]}})
}

fn slice(service: &str, ip: &str) -> Value {
    json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
           "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
           "ports": [{"port": 8080}], "endpoints": [{"addresses": [ip]}]})
}

fn to_yaml(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{}", serde_saphyr::to_string(object).unwrap())).collect()
}

fn web(pod: &str) -> String {
    to_yaml(&[service("web", "10.96.0.1"), slice("web", pod)])
}

fn reader(policy_mode: PolicyMode) -> Reader {
    Reader { node_name: "node1".into(), policy_mode }
}

fn parse(text: &str) -> Result<Contents, String> {
    parse_as(PolicyMode::Off, text, None)
}

fn parse_as(policy_mode: PolicyMode, text: &str, earlier: Option<&Contents>) -> Result<Contents, String> {
    let budget = Budget::new(text.len() as u64, Usage::default());
    documents::parse(Path::new("f"), text, &reader(policy_mode), &budget, earlier).map_err(|error| error.to_string())
}

#[test]
fn a_name_that_the_api_would_refuse_is_an_error_at_its_own_line() {
    let mut service = service("3scale", "10.96.0.1");
    service["metadata"]["namespace"] = "shop".into();
    service["spec"]["ports"][0]["name"] = "front".into();
    let mut slice = slice("owner", "10.0.0.1");
    slice["metadata"]["name"] = "part.1".into();
    slice["ports"][0]["name"] = "back".into();
    let list = json!({"kind": "List", "items": [service, slice]});
    for good in [format!("\n{list:#}"), to_yaml(&[list]), to_yaml(&[service, slice])] {
        assert_eq!(parse(&good).unwrap().objects.len(), 2);
        for name in ["3scale", "shop", "front", "owner", "part.1", "back"] {
            let line = 1 + good.lines().position(|line| line.contains(name)).unwrap();
            let error = parse(&good.replace(name, &format!("{name}_"))).unwrap_err();
            assert!(error.starts_with(&format!("f:{line}: ")) && error.contains(name), "{name}: {error}");
        }
    }
}

#[test]
fn every_integer_may_have_a_zero_fraction() {
    let text = "kind: Service\nmetadata: {name: web}\nspec:\n  clusterIP: 10.96.0.1\n  \
                ports: [{port: 80.0, nodePort: 30080.0}]\n  externalTrafficPolicy: Local\n  \
                healthCheckNodePort: 32000.0\n  sessionAffinity: ClientIP\n  \
                sessionAffinityConfig: {clientIP: {timeoutSeconds: 60.0}}\n";
    let whole = text.replace("0.0", "0");
    let [with_fractions, whole] = [text, &whole].map(|text| format!("{:?}", parse(text).unwrap().objects));
    assert!(whole.contains("Present"), "{whole}");
    assert_eq!(with_fractions, whole);
}

#[test]
fn a_pasted_no_break_space_is_shown() {
    let error = parse(&web("10.0.0.1").replace("clusterIP: ", "clusterIP:\u{a0}")).unwrap_err();
    assert!(error.contains(r"line 7 reads `  clusterIP:\u{a0}"), "{error}");
}

#[test]
fn a_broken_file_is_named_with_its_line() {
    for (text, said) in [
        ("kind: Pod\n---\n\nkind: Service\n  spec: [", "f:5: "),
        ("kind: Pod\n---\nkind: Service\nspec: {}\nkind: Service", "f:5: duplicate"),
        ("kind: Pod\n---\n# web\nKind: Service", "f:4: this object has no `kind`"),
        ("kind: service", "f:1: kind \"service\" is not known; write Service"),
        ("apiVersion: v1\nkind: Servce", "f:2: kind \"Servce\" is not known"),
        ("apiVersion: discovery.k8s.io/v1\nkind: EndpointSlices", "f:2: kind \"EndpointSlices\" is not known"),
        ("kind: ServceList\nitems: [{}]", "f:1: kind \"Servce\" is not known"),
        ("{\"kind\": \"Pod\",\n\"kind\": \"Pod\"}", "f:2: duplicate"),
        ("kind: list\nitems: [{kind: Service, metadata: {name: a}}]", "f:1: kind \"list\" is not known"),
        ("\n\nConnection refused", "f:3: found plain text"),
        ("kind: List\nitems: [{metadata: {}}]", "f:1: an item of this list has no `kind`"),
        ("kind: List\nitems: {kind: Service}", "f:1: `items` is not a list"),
        ("{\"kind\": \"Pod\"}\n{\n\"kind\" \"Pod\"}", "f:3: "),
        ("{\"kind\": \"Pod\"}\n\n{\"spec\": 1}", "f:3: this object has no `kind`"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.starts_with(said), "{said}: {error}");
    }
}

#[test]
fn reusing_documents_gives_what_parsing_them_gives() {
    let stream = format!("---\n{:#}\n{}\n", service("a", "10.96.0.2"), service("b", "10.96.0.3"));
    let parts = [web("10.0.0.1"), stream, to_yaml(&[service("bad", "?"), service("", "10.96.0.4")])];
    let earlier = parse(&parts.concat()).unwrap();
    let text = format!("# moved\n{}{}{}{}", parts[2], web("10.0.0.2"), parts[1], parts[0]);
    let reused = parse_as(PolicyMode::Off, &text, Some(&earlier)).unwrap();
    let [reused, fresh] =
        [reused, parse(&text).unwrap()].map(|all| format!("{:?}", (all.objects, all.warnings, all.usage)));
    assert_eq!(reused, fresh);
}

#[test]
fn aliases_and_nesting_are_bounded() {
    let mut doubling = "kind: Pod\na0: &a0 [x, x]\n".to_owned();
    doubling.extend((1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)));
    let wide = format!("kind: Pod\na: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(1000));
    for text in [doubling, wide, "[".repeat(100_000), format!("{}{}", "[".repeat(1000), "]".repeat(1000))] {
        assert!(parse(&text).is_err(), "{}", &text[..40]);
    }
}

#[test]
fn a_list_may_exceed_the_parsers_default_limits() {
    let item = "- {kind: Service, metadata: {name: s}, spec: {clusterIP: 10.96.0.1, ports: *ports}}\n";
    let text = format!("ports: &ports [{}]\nitems:\n{}kind: List\n", "{port: 80},".repeat(8), item.repeat(10_000));
    assert_eq!(parse(&text).unwrap().objects.len(), 10_000);
}

#[test]
fn a_broken_start_is_an_error() {
    let directory = tempfile::tempdir().unwrap();
    let start =
        |path: &Path| watch(path.into(), "node1".into(), PolicyMode::Off, tokio::sync::mpsc::channel(1).0).unwrap_err();
    let file = directory.path().join("a.yaml");
    assert!(start(&file).to_string().contains("a.yaml: No such file"));
    fs::write(&file, "kind: [").unwrap();
    assert!(start(directory.path()).to_string().contains("a.yaml:1: "));
    fs::File::create(&file).unwrap().set_len(MAX_BYTES + 1).unwrap();
    assert!(matches!(start(directory.path()), Error::TooMuch { .. }));
    assert!(matches!(start(Path::new("/dev/null")), Error::NotAFile(_)));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::with_cases(1000)
    })]

    #[test]
    fn damage_is_survived_and_reported_in_one_line(
        json: bool,
        at: prop::sample::Index,
        junk in "([-:&*!|>\\[{}\"'#\n\t\x1b aé0]|\n---|\n\\.\\.\\.){0,4}",
    ) {
        let whole = if json { format!("{:#}\n{}", service("a", "::1"), slice("a", "::2")) } else { web("10.0.0.1") };
        let (head, tail) = whole.split_at(at.index(whole.len()));
        for text in [format!("{head}{junk}{tail}"), format!("{head}{junk}")] {
            match parse(&text) {
                Ok(contents) => prop_assert!(contents.objects.len() <= 2),
                Err(error) => prop_assert!(error.starts_with("f:") && !error.contains(char::is_control), "{error:?}"),
            }
        }
    }
}
