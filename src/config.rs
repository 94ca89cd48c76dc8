//! One `Settings` from kube-proxy's flags and KubeProxyConfiguration.

mod settings;

pub use settings::*;
