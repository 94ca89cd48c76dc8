//! Plain values that every other module shares: Service ports, frontends and endpoints.

mod duration;
mod duty;
mod fallback;
mod intercept_mode;
mod ip;
mod listener;
mod marks;
mod names;
mod node;
mod policy_mode;
mod protocol;
mod rate_limit;
mod service_port;
mod staleness;
mod text;
pub mod usual;

pub use duration::{DurationError, parse_duration};
pub use duty::{Coverage, Duty, Serve};
pub use fallback::{
    Clients, Fallback, FallbackCause, FallbackChanges, FrontendKey, Hold, KernelPath, RelayProgress, Traffic,
};
pub use intercept_mode::InterceptMode;
pub use ip::{Family, any_contains, without_leading_zeros};
pub use listener::{AcceptPolicy, Admission, EndpointScope, ListenerId, RedirectMatch, Role};
pub use marks::Marks;
pub use names::{MAX_POD_NAME_BYTES, ObjectName, PortKey, SERVER_NAME};
pub use node::{Address, Host, Node, NodePortAddresses, PodDetection};
pub use policy_mode::PolicyMode;
pub use protocol::{DNS_PORT, Protocol};
pub use rate_limit::RateLimit;
pub use service_port::{
    Algorithm, Endpoint, Frontend, FrontendKind, HealthCheck, Policies, ProxyProtocol, ServicePort, TrafficPolicy,
};
pub use staleness::Staleness;
pub use text::{is_invisible, label_value, printable, printable_within};
