use super::*;
use crate::model::{AcceptPolicy, EndpointScope, Family, PolicyMode, TrafficPolicy};

#[test]
fn a_removed_listener_is_gone_once_it_has_been_waited_for() {
    let options = Options {
        workers: 2,
        splice: false,
        udp_timeouts: Default::default(),
        peer_timeout: Duration::MAX,
        socket_memory_limit: usize::MAX,
        preserve_client_ip: false,
        network_policy: PolicyMode::Off,
    };
    let mut dataplane = Dataplane::start(options, DialCapabilities::default(), Arc::default(), None).unwrap();
    let service = ObjectName::new("shop", "dns");
    let key = PortKey { service, name: "".into(), protocol: Protocol::Udp, family: Family::V4 };
    dataplane.set_port(Arc::new(ServicePort { port: 53, ..ServicePort::bare(key.clone()) }));
    let id = ListenerId { port: key, role: Role::Main };
    let admission = Admission { accept_policy: AcceptPolicy::Open, scope: EndpointScope::Set(TrafficPolicy::Cluster) };

    // A worker often closes the socket in time by itself, so one round would prove little.
    for round in 0..100 {
        let socket = Socket::from(std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
        socket.set_nonblocking(true).unwrap();
        let address = sys::local_address(&socket).unwrap();
        let binding = Binding { protocol: Protocol::Udp, address, transparent: false, is_shared: false };
        dataplane.add_listener(&id, socket, binding, admission.clone()).unwrap();
        let listener = Arc::downgrade(dataplane.listener(&id).unwrap());
        dataplane.remove_listener(&id);
        dataplane.wait_until_closed();
        assert_eq!(listener.strong_count(), 0, "in round {round}");
    }
}
