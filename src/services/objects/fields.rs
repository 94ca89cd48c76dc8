//! Reads single fields as the API server reads them.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::de::{self, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::model::{Protocol, without_leading_zeros};

/// Reads `null` as the default. The API writes it for empty lists, and people leave YAML keys without a value.
pub fn nullable<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// An integer field. It takes `8080.0` too, as Kubernetes turns YAML into JSON first, and that into `8080`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Integer(pub i64);

impl<'de> Deserialize<'de> for Integer {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(IntegerVisitor)
    }
}

struct IntegerVisitor;

/// A number beyond `i64` saturates, which puts it outside the range of every field.
impl Visitor<'_> for IntegerVisitor {
    type Value = Integer;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number")
    }

    fn visit_i64<E>(self, number: i64) -> Result<Integer, E> {
        Ok(Integer(number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Integer, E> {
        Ok(Integer(number.try_into().unwrap_or(i64::MAX)))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Integer, E> {
        if number.fract() != 0.0 {
            return Err(E::invalid_value(Unexpected::Float(number), &self));
        }
        Ok(Integer(number as i64))
    }
}

/// Parses an address that one host can have.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    let ip = without_leading_zeros(text.trim()).parse::<IpAddr>().ok()?.to_canonical();
    if ip.is_unspecified() || ip.is_multicast() { None } else { Some(ip) }
}

pub fn parse_cidr(text: &str) -> Option<IpNet> {
    without_leading_zeros(text.trim()).parse().ok()
}

/// Returns `None` for a protocol that we can't proxy.
pub fn parse_protocol(text: &str) -> Option<Protocol> {
    match text {
        "" | "TCP" => Some(Protocol::Tcp),
        "UDP" => Some(Protocol::Udp),
        _ => None,
    }
}

pub fn parse_port(Integer(number): Integer) -> Option<u16> {
    u16::try_from(number).ok().filter(|port| *port != 0)
}

pub fn parse_time(text: Option<&str>) -> Option<jiff::Timestamp> {
    text?.parse().ok()
}

/// The entries of what should be a list.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
