//! Tests of the budget. `tests/e2e/memory_bounds.rs` checks it against the memory that the process really takes.

use super::*;

const SERVICE: &str = "kind: Service\nspec: {clusterIP: 10.96.0.1, ports: [{port: 80}]}\nmetadata:\n  name: web\n";

/// A small document whose aliases repeat about 10 MiB.
pub fn repeating(number: usize) -> String {
    format!("--- {{kind: Secret, n: {number}, a: &a {}, b: [{}]}}\n", "x".repeat(10_000), "*a,".repeat(1000))
}

#[test]
fn all_documents_share_the_budget_for_aliases_even_if_they_are_reused() {
    let two = repeating(1) + &repeating(2);
    let earlier = parse(&two).unwrap();
    for earlier in [None, Some(&earlier)] {
        let error = parse_as(PolicyMode::Off, &(two.clone() + &repeating(3)), earlier).unwrap_err();
        assert!(error.starts_with("f:3: the aliases of all manifests together repeat more than 24 MiB"), "{error}");
    }
}

#[test]
fn aliases_cannot_nest_deeper_than_text_can() {
    let chain = |depth| {
        let links =
            String::from_iter((1..depth).map(|n| format!("a{n}: &a{n} {{kind: List, items: [*a{}]}}\n", n - 1)));
        format!("a0: &a0 {{kind: Secret}}\n{links}kind: List\nitems: [*a{}]", depth - 1)
    };
    parse(&chain(60)).unwrap();
    assert!(parse(&chain(70)).unwrap_err().contains("nested more than 128 deep"));
}

#[test]
fn what_is_not_read_is_not_kept() {
    let many = |entry: fn(usize) -> String| String::from_iter((0..1000).map(entry));
    let (annotations, list) = (many(|n| format!("a{n}: b, ")), many(|_| "{a: 1}, ".into()));
    let padded = format!("{SERVICE}  annotations: {{{annotations}}}\n  uid: [{list}]\nstatus: {{a: [{list}]}}");
    assert_eq!(parse(&padded).unwrap().usage, parse(SERVICE).unwrap().usage);

    let wrong_type = parse(&format!("{SERVICE}  annotations: {{a: 1}}")).unwrap();
    assert!(wrong_type.objects[0].body.is_invalid());
    let ours = parse(&format!("{SERVICE}  annotations: {{kube-splice/balance: random}}")).unwrap();
    assert!(format!("{:?}", ours.objects).contains("Random"));
    let misspelt = parse(&format!("{SERVICE}  annotations: {{KubeSplice/balance: random}}")).unwrap();
    assert_eq!(misspelt.objects[0].body.complaints(), 1);
}

#[test]
fn the_largest_objects_that_an_api_server_takes_are_within_the_budget() {
    let ports = String::from_iter((1..=40_000).map(|n| format!("{{name: p{n}, port: {n}}}, ")));
    let peers =
        String::from_iter((0..30_000).map(|n| format!("{{ipBlock: {{cidr: 10.0.{}.{}/32}}}}, ", n / 256, n % 256)));
    let policy = format!("kind: NetworkPolicy\nmetadata: {{name: p}}\nspec: {{ingress: [{{from: [{peers}]}}]}}");
    for text in [SERVICE.replace("{port: 80}", &ports), policy] {
        assert_eq!(parse_as(PolicyMode::Enforce, &text, None).unwrap().objects[0].body.complaints(), 0);
    }
}

#[test]
fn a_flood_of_mistakes_is_refused() {
    let nameless = format!(r#"{{"kind": "ServiceList", "items": [{}{{}}]}}"#, "{},".repeat(100_000));
    let not_ips = String::from_iter((0..70_000).map(|n| format!("a{n},")));
    let bad_ips = SERVICE.replace("ports:", &format!("externalIPs: [{not_ips}], ports:"));
    for text in [nameless, bad_ips] {
        let error = parse(&text).unwrap_err();
        assert!(error.starts_with("f:1: the manifests would take more than 24 MiB of memory"), "{error}");
    }
}
