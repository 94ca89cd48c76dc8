//! What listeners leave to connections, and how the Services share the rest.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::*;

const DIRECT: ListenMode = ListenMode::Frontend(AddressSupport::Ports);

/// The Service `number`, with a cluster IP of its own and these ports.
fn service(number: u8, ports: RangeInclusive<u16>) -> Vec<Arc<ServicePort>> {
    let template = service_port(&number.to_string(), TrafficPolicy::Cluster);
    let on_port = |port: u16| ServicePort {
        key: PortKey { name: port.to_string().into(), ..template.key.clone() },
        port,
        frontends: vec![Frontend { kind: FrontendKind::ClusterIp, address: ([10, 96, 0, number], port).into() }],
        ..(*template).clone()
    };
    ports.map(on_port).map(Arc::new).collect()
}

fn keys(service: &[Arc<ServicePort>]) -> Vec<PortKey> {
    service.iter().map(|service_port| service_port.key.clone()).collect()
}

struct Node {
    listeners: Listeners,
    sockets: FakeSockets,
}

impl Node {
    fn new(mode: ListenMode, proxy_ports: RangeInclusive<u16>, sockets: FakeSockets) -> Self {
        Self { listeners: listeners(mode, proxy_ports), sockets }
    }

    fn with_fds(mode: ListenMode, capacity: usize) -> Self {
        Self::new(mode, 1000..=9999, FakeSockets { fd_capacity: Some(capacity), ..FakeSockets::default() })
    }

    fn apply(&mut self, changed: &[Arc<ServicePort>], removed: &[PortKey]) {
        self.listeners.apply(&mut self.sockets, changed, removed);
        self.settle();
    }

    /// Writes rules and cleans conntrack until nothing changes any more.
    fn settle(&mut self) {
        for _ in 0..20 {
            self.listeners.retry(&mut self.sockets);
            let Some(batch) = self.listeners.take_batch() else { return };
            self.listeners.on_rules_status(&mut self.sockets, batch.id, &BTreeSet::new());
            self.sockets.wait_until_closed();
            self.listeners.conntrack_cleaned(&mut self.sockets, batch.id, &BTreeSet::new());
        }
        panic!("the listeners keep changing");
    }

    /// Takes over from a proxy that has given these Service ports one proxy port after the other.
    fn adopt(&mut self, service_ports: &[Arc<ServicePort>], first_port: u16) {
        self.listeners.follow_predecessor();
        for (service_port, port) in service_ports.iter().zip(first_port..) {
            let plan = self.listeners.plans(service_port).remove(0);
            let id = ListenerId { port: service_port.key.clone(), role: plan.role };
            self.sockets.open(&id, plan.bind_address(Family::V4, port), plan.admission.clone()).unwrap();
            self.listeners.adopt(&mut self.sockets, service_port, &plan, port);
        }
    }

    fn served(&self, service: &[Arc<ServicePort>]) -> usize {
        service.iter().filter(|service_port| !self.listeners.redirects_of(&service_port.key).is_empty()).count()
    }

    fn ports_in(&self, range: RangeInclusive<u16>) -> BTreeSet<u16> {
        self.sockets.open.values().map(|(address, _)| address.port()).filter(|port| range.contains(port)).collect()
    }
}

#[test]
fn what_each_service_gets_does_not_depend_on_how_it_came_about() {
    for seed in 0..12 {
        let mut random = SmallRng::seed_from_u64(seed);
        let new_node = || match seed % 3 {
            0 => Node::with_fds(ListenMode::ProxyPort, 160),
            1 => Node::with_fds(DIRECT, 160),
            _ => Node::new(ListenMode::ProxyPort, 1000..=1119, FakeSockets::default()),
        };
        let mut node = new_node();
        let mut services = vec![Vec::new(); 8];
        for _ in 0..20 {
            let number = random.random_range(0..8);
            let most = [0, 8, 30, 150][random.random_range(0..4)];
            let new = service(number, 1..=random.random_range(0..=most));
            let old = mem::replace(&mut services[usize::from(number)], new.clone());
            node.apply(&new, &keys(old.get(new.len()..).unwrap_or_default()));

            assert!(node.sockets.open.len() <= 120, "seed {seed}");
            if services.concat().len() <= 120 {
                assert_eq!(node.listeners.failed_ports().count(), 0, "seed {seed}");
            }
            let served: usize = services.iter().map(|service| node.served(service)).sum();
            assert_eq!(served, node.sockets.open.len(), "seed {seed}");
            assert_eq!(served + node.listeners.failed_ports().count(), services.concat().len(), "seed {seed}");
            for service in &services {
                assert!(node.served(service) >= service.len().min(8), "seed {seed}");
            }
        }
        let mut restarted = new_node();
        restarted.apply(&services.concat(), &[]);
        assert!(services.iter().all(|service| restarted.served(service) == node.served(service)), "seed {seed}");
    }
}

#[test]
fn a_large_service_gives_up_its_least_used_listeners_and_gets_them_back() {
    let mut node = Node::with_fds(ListenMode::ProxyPort, 60);
    let (first, second) = (service(1, 1..=30), service(2, 1..=30));
    node.apply(&first, &[]);
    node.sockets.activity = [(first[29].key.clone(), Activity::Busy), (first[28].key.clone(), Activity::Idle)].into();
    node.apply(&second, &[]);
    assert_eq!([&first[..13], &first[13..28], &first[28..], &second].map(|ports| node.served(ports)), [13, 0, 2, 15]);
    node.apply(&[], &keys(&second));
    assert_eq!(node.served(&first), 30);
}

#[test]
fn small_services_stop_at_the_limit_and_keep_what_they_have_when_it_falls() {
    let mut node = Node::with_fds(DIRECT, 14);
    let services: Vec<_> = (1..=12).flat_map(|number| service(number, 80..=80)).collect();
    node.apply(&services, &[]);
    assert_eq!(
        node.listeners.failed_ports().map(|(_, cause)| cause).collect::<Vec<_>>(),
        [ListenError::TooManyListeners; 2]
    );
    node.sockets.fd_capacity = Some(12);
    node.settle();
    assert_eq!(node.served(&services), 10);
    node.sockets.fd_capacity = Some(16);
    node.settle();
    assert_eq!(node.served(&services), 12);
}

#[test]
fn during_a_flood_only_a_service_with_few_ports_gets_the_last_file_descriptors() {
    let mut node = Node::with_fds(DIRECT, 800);
    node.sockets.fds_of_connections = 690;
    let (huge, modest) = (service(1, 1..=200), service(2, 1..=20));
    node.apply(&[huge.clone(), modest.clone()].concat(), &[]);
    assert_eq!([node.served(&huge), node.served(&modest)], [10, 20]);
    node.sockets.fds_of_connections = 0;
    node.settle();
    assert_eq!(node.served(&huge), 200);
}

#[test]
fn ports_that_other_programs_hold_come_out_of_a_large_services_quota() {
    let sockets = FakeSockets { held_by_others: (100..160).collect(), ..FakeSockets::default() };
    let mut node = Node::new(ListenMode::ProxyPort, 100..=199, sockets);
    let (huge, small) = (service(1, 1..=200), service(2, 1..=2));
    node.apply(&[huge.clone(), small.clone()].concat(), &[]);
    assert_eq!([node.served(&huge), node.served(&small)], [28, 2]);
    node.sockets.held_by_others.clear();
    node.settle();
    assert_eq!(node.served(&huge), 73);
}

#[test]
fn a_predecessors_huge_service_makes_room_for_a_small_one() {
    let mut node = Node::new(ListenMode::ProxyPort, 100..=199, FakeSockets::default());
    let (huge, small) = (service(1, 1..=200), service(2, 1..=2));
    node.adopt(&huge[..100], 100);
    node.apply(&[huge.clone(), small.clone()].concat(), &[]);
    assert_eq!([node.served(&huge), node.served(&small)], [73, 2]);
}

#[test]
fn a_predecessors_listeners_leave_the_source_ports_unless_they_have_had_clients() {
    let sockets = FakeSockets { ephemeral: Some(100..=159), ..FakeSockets::default() };
    let mut node = Node::new(ListenMode::ProxyPort, 100..=299, sockets);
    let services: Vec<_> = (1..=60).flat_map(|number| service(number, 80..=80)).collect();
    node.adopt(&services, 100);
    node.sockets.activity.insert(services[59].key.clone(), Activity::Idle);
    node.apply(&services, &[]);
    assert_eq!(node.served(&services), 60);
    assert_eq!(node.ports_in(100..=159), (100..120).chain([159]).collect());
}

#[test]
fn frontends_take_half_of_the_source_ports_with_the_small_services_first() {
    let mut node = Node::new(DIRECT, 1..=1, FakeSockets { ephemeral: Some(100..=129), ..FakeSockets::default() });
    let huge = service(1, 90..=139);
    node.apply(&huge, &[]);
    assert_eq!(node.ports_in(100..=129), (100..115).collect());
    assert_eq!(node.served(&huge), 35);

    // However many Services have one port, they take only that one.
    let small: Vec<_> = (2..=40).flat_map(|number| service(number, 125..=125)).collect();
    node.apply(&small, &[]);
    assert_eq!(node.served(&small), small.len());
    assert_eq!(node.ports_in(100..=129), (100..114).chain([125]).collect());

    node.sockets.ephemeral = Some(200..=229);
    node.settle();
    assert_eq!(node.listeners.failed_ports().count(), 0);
}

#[test]
fn a_modest_service_keeps_its_listeners_while_small_ones_fill_the_node() {
    let on_ports = Node::new(ListenMode::ProxyPort, 1000..=1119, FakeSockets::default());
    for mut node in [on_ports, Node::with_fds(ListenMode::ProxyPort, 160), Node::with_fds(DIRECT, 160)] {
        let modest = service(0, 1..=9);
        node.apply(&modest, &[]);
        for number in 1..=120 {
            let small = service(number, 80..=80);
            node.apply(&small, &[]);
            assert_eq!([node.served(&modest), node.served(&small)], [9.min(120 - usize::from(number)), 1]);
        }
    }
}

#[test]
fn many_modest_services_that_just_do_not_fit_lose_few_listeners() {
    let mut node = Node::with_fds(DIRECT, 800);
    let balancers: Vec<_> = (1..=50).flat_map(|number| service(number, 1..=12)).collect();
    node.apply(&balancers, &[]);
    assert_eq!(node.served(&balancers), 600);
    let small = service(51, 80..=80);
    node.apply(&small, &[]);
    assert_eq!([node.served(&balancers), node.served(&small)], [598, 1]);
}

#[test]
fn proxy_ports_of_the_other_family_count_towards_half_of_the_source_ports() {
    let mut node = Node::new(DIRECT, 120..=129, FakeSockets { ephemeral: Some(100..=129), ..FakeSockets::default() });
    let support = FamilySupport { listen_mode: ListenMode::ProxyPort, ..node.listeners.families[&Family::V4] };
    node.listeners.families.insert(Family::V6, support);
    let huge = service(1, 100..=119);
    node.apply(&huge, &[]);
    assert_eq!(node.served(&huge), 15);

    let in_ipv6 = |port: &Arc<ServicePort>| {
        let address = (std::net::Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1), port.port).into();
        let frontends = vec![Frontend { kind: FrontendKind::ClusterIp, address }];
        Arc::new(ServicePort { key: PortKey { family: Family::V6, ..port.key.clone() }, frontends, ..(**port).clone() })
    };
    let other: Vec<_> = service(2, 1..=4).iter().map(in_ipv6).collect();
    node.apply(&other, &[]);
    assert_eq!([node.served(&huge), node.served(&other)], [11, 4]);
}

#[test]
fn listeners_keep_off_health_check_ports_and_leave_them_unless_they_have_had_clients() {
    let mut node = Node::new(ListenMode::ProxyPort, 100..=109, FakeSockets::default());
    let web = service(1, 1..=3);
    node.listeners.set_health_ports([100].into());
    node.apply(&web, &[]);
    assert_eq!(node.ports_in(100..=109), [101, 102, 103].into());

    node.sockets.activity.insert(web[1].key.clone(), Activity::Idle);
    node.listeners.set_health_ports([100, 101, 102, 104].into());
    node.settle();
    assert_eq!(node.ports_in(100..=109), [102, 103, 105].into());
}
