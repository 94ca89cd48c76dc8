use std::net::Ipv4Addr;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const STICKY: Policies = Policies {
    proxy_protocol: None,
    serve: crate::model::Serve::OnFailure,
    internal: TrafficPolicy::Cluster,
    external: TrafficPolicy::Cluster,
    affinity: Some(Duration::from_secs(100)),
    algorithm: Algorithm::RoundRobin,
    drain_timeout: None,
};

fn address(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// The tests tell endpoints apart by their port. The one with port 1 is local.
fn endpoints(ports: impl IntoIterator<Item = u16>) -> Vec<Endpoint> {
    let endpoint = |port| Endpoint {
        pod: None,
        address: address(port),
        local: port == 1,
        has_node: true,
        ready: true,
        serving: true,
        terminating: false,
        in_cluster_set: true,
        in_local_set: port == 1,
    };
    ports.into_iter().map(endpoint).collect()
}

fn balancer(count: u16, policies: Policies) -> Balancer {
    let balancer = Balancer::default();
    balancer.update(&endpoints(1..=count), policies, 1);
    balancer
}

fn request(client: u32, now: Millis) -> Request<'static> {
    Request { policy: TrafficPolicy::Cluster, client: Ipv4Addr::from(client).into(), candidates: None, tried: &[], now }
}

fn pick(balancer: &Balancer, request: Request<'_>) -> u16 {
    balancer.pick(request, || 3).unwrap().address.port()
}

fn fail(balancer: &Balancer, port: u16, now: Millis) {
    balancer.backend(address(port)).unwrap().eject(now);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn round_robin_is_exact_among_the_healthy(
        dead in prop::collection::vec(any::<bool>(), 1..12),
        rounds in 1..5usize,
    ) {
        let balancer = balancer(dead.len() as u16, Policies::default());
        for (port, _) in (1..).zip(&dead).filter(|(_, dead)| **dead) {
            fail(&balancer, port, 1);
        }
        let all_dead = dead.iter().all(|dead| *dead);
        let expected: Vec<_> = dead.iter().map(|dead| if *dead && !all_dead { 0 } else { rounds }).collect();
        let mut counts = vec![0; dead.len()];
        for _ in 0..expected.iter().sum() {
            counts[usize::from(pick(&balancer, request(1, 2))) - 1] += 1;
        }
        prop_assert_eq!(counts, expected);
    }
}

#[test]
fn backoffs_double_and_one_client_tries_first() {
    let balancer = balancer(1, Policies::default());
    let backend = balancer.backend(address(1)).unwrap();
    let mut now = 1;
    for backoff in [1_000, 2_000, 4_000, 8_000, 10_000, 10_000] {
        backend.eject(now);
        backend.eject(now);
        now += backoff;
        assert!(backend.is_ejected(now - 1) && !backend.is_ejected(now), "{backoff}");
        pick(&balancer, request(1, now));
        assert!(backend.is_ejected(now), "others avoid it while it is on trial");
    }
    pick(&balancer, request(1, now + 1_000));
    assert!(!backend.is_ejected(now + 1_000), "a try without a failure makes it healthy");
}

#[test]
fn a_policy_binds_even_when_its_endpoints_have_failed() {
    let balancer = balancer(2, Policies::default());
    fail(&balancer, 1, 1);
    let local = Request { policy: TrafficPolicy::Local, ..request(1, 2) };
    assert_eq!(pick(&balancer, local), 1);
    assert!(balancer.pick(Request { tried: &[address(1)], ..local }, || 0).is_none());
}

#[test]
fn affinity_runs_from_the_latest_connection_and_survives_changes() {
    let balancer = balancer(3, STICKY);
    assert_eq!([1, 2].map(|client| pick(&balancer, request(client, 1))), [1, 2]);
    balancer.update(&endpoints([2, 3, 4]), STICKY, 2);
    assert_eq!([90_000, 180_000].map(|now| pick(&balancer, request(2, now))), [2, 2]);
    assert_ne!(pick(&balancer, request(2, 280_000)), 2);
}

#[test]
fn a_sticky_client_moves_only_when_its_endpoint_fails_and_then_stays() {
    let balancer = balancer(3, STICKY);
    assert_eq!(pick(&balancer, request(1, 1)), 1);
    assert_eq!(pick(&balancer, Request { tried: &[address(1)], ..request(1, 2) }), 2);
    assert_eq!(pick(&balancer, request(1, 3)), 1, "a race alone moves nobody");
    fail(&balancer, 1, 4);
    assert_eq!([5, 50_000].map(|now| pick(&balancer, request(1, now))), [3, 3]);
}

#[test]
fn the_affinity_table_is_bounded() {
    let balancer = balancer(2, STICKY);
    for client in 0..affinity::MAX_CLIENTS as u32 + 5 {
        pick(&balancer, request(client, 1));
    }
    let clients = balancer.sticky_clients();
    assert_eq!((clients.len(), clients[0].0), (affinity::MAX_CLIENTS, Ipv4Addr::from(5).into()));
}

#[test]
fn least_connections_and_random() {
    let least = balancer(3, Policies { algorithm: Algorithm::LeastConnections, ..Policies::default() });
    let _held = [(); 2].map(|()| least.pick(request(1, 1), || 0));
    assert_eq!([(); 3].map(|()| pick(&least, request(1, 1))), [3, 3, 3]);

    let random = balancer(3, Policies { algorithm: Algorithm::Random, ..Policies::default() });
    fail(&random, 3, 1);
    assert_eq!(pick(&random, request(1, 2)), 2, "the last of the healthy ones");
}

#[test]
fn an_endpoint_that_returns_keeps_its_connections() {
    let balancer = balancer(1, Policies::default());
    let endpoint = balancer.pick(request(1, 1), || 0).unwrap();
    for now in [0, 6] {
        balancer.update(&[], Policies::default(), now);
    }
    assert_eq!(endpoint.left_at(), Some(0));
    balancer.update(&endpoints([1]), Policies::default(), 7);
    assert_eq!(endpoint.left_at(), None);
}

#[test]
fn an_endpoint_that_left_before_a_handover_and_returns_keeps_its_connections() {
    let balancer = balancer(1, Policies::default());
    let (present, departed) = (balancer.resume(address(1), 5), balancer.resume(address(2), 5));
    assert_eq!((present.left_at(), departed.left_at()), (None, Some(5)));
    balancer.update(&endpoints([1, 2]), Policies::default(), 7);
    assert_eq!(departed.left_at(), None);
}

#[test]
fn an_endpoint_on_trial_loses_no_sticky_client() {
    let balancer = balancer(2, STICKY);
    assert_eq!(pick(&balancer, request(1, 1)), 1);
    fail(&balancer, 1, 2);
    assert_eq!([2_000, 2_001].map(|now| pick(&balancer, request(1, now))), [1, 1]);
}

fn pick_among(balancer: &Balancer, client: u32, candidates: &Candidates) -> u16 {
    pick(balancer, Request { candidates: Some(candidates), ..request(client, 1) })
}

fn only(balancer: &Balancer, ports: &[u16]) -> Candidates {
    balancer.candidates(TrafficPolicy::Cluster, |backend| ports.contains(&backend.address.port()))
}

#[test]
fn clients_with_different_candidates_each_get_an_exact_round_robin() {
    let balancer = balancer(4, Policies::default());
    let allowed: [&[u16]; 4] = [&[1], &[1, 2], &[2, 3, 4], &[1, 2, 3, 4]];
    let mut picks = [const { Vec::new() }; 4];
    for _ in 0..12 {
        for (ports, picks) in allowed.iter().zip(&mut picks) {
            picks.push(pick_among(&balancer, 1, &only(&balancer, ports)));
        }
    }
    for (ports, picks) in allowed.iter().zip(picks) {
        for port in *ports {
            assert_eq!(picks.iter().filter(|pick| *pick == port).count(), 12 / ports.len(), "{picks:?}");
        }
    }
}

#[test]
fn a_sticky_client_moves_for_good_when_its_endpoint_is_no_candidate() {
    let balancer = balancer(3, STICKY);
    assert_eq!(pick(&balancer, request(7, 1)), 1);
    assert_eq!(pick_among(&balancer, 7, &only(&balancer, &[3])), 3);
    assert_eq!(pick(&balancer, request(7, 1)), 3);
}

#[test]
fn an_endpoint_that_comes_after_the_candidates_were_chosen_is_not_picked() {
    let balancer = balancer(1, Policies::default());
    let candidates = only(&balancer, &[1]);
    assert!(balancer.is_current(&candidates) && !candidates.are_all_excluded());
    balancer.update(&endpoints(1..=2), Policies::default(), 1);
    assert!(!balancer.is_current(&candidates));
    assert_eq!([(); 3].map(|()| pick_among(&balancer, 1, &candidates)), [1; 3]);
    assert!(only(&balancer, &[]).are_all_excluded());
}
