//! The NetworkPolicy object.

use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::keys::has_only_known_spec_keys;
use super::reading::{Flaw, PolicyInput, Reading};
use super::rule::{RuleSpec, read_rules};
use super::selector::{self, SelectorSpec};
use crate::policy::network_policy::{Direction, NetworkPolicy};
use crate::services::objects::fields::nullable;
use crate::services::objects::{Metadata, name_of};
use crate::services::{Entry, InvalidCause};

/// A policy gets a line of the log for each of at most so many unusable peers and ports.
const MAX_REPORTED_PARTS: usize = 16;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PolicyObject {
    #[serde(deserialize_with = "nullable")]
    metadata: Metadata<IgnoredAny>,
    #[serde(deserialize_with = "nullable")]
    spec: Spec,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    #[serde(deserialize_with = "nullable")]
    pod_selector: SelectorSpec,
    #[serde(deserialize_with = "nullable")]
    policy_types: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    ingress: Vec<RuleSpec>,
    #[serde(deserialize_with = "nullable")]
    egress: Vec<RuleSpec>,
}

impl PolicyInput for PolicyObject {
    type Compact = Arc<NetworkPolicy>;

    fn metadata(&self) -> &Metadata<IgnoredAny> {
        &self.metadata
    }

    fn read(self, _: &str) -> Result<Entry<Reading<Self::Compact>>, InvalidCause> {
        let Spec { pod_selector, policy_types, ingress, egress } = self.spec;
        let directions = directions(&policy_types, !egress.is_empty())?;
        let mut unusable = Vec::new();
        let mut read =
            |direction, rules| directions.contains(&direction).then(|| read_rules(rules, direction, &mut unusable));
        let policy = NetworkPolicy {
            name: self.metadata.object_name(),
            pod_selector: pod_selector.read().map_err(InvalidCause::PodSelector)?,
            ingress: read(Direction::Ingress, ingress),
            egress: read(Direction::Egress, egress),
        };
        unusable.truncate(MAX_REPORTED_PARTS);
        let flaw = (!unusable.is_empty()).then(|| Flaw::Parts(unusable).into());
        Ok(Entry::Present(Reading { value: policy.into(), flaw }))
    }

    /// The stand-in allows nothing, and isolates every pod and direction that the policy may have meant.
    fn stand_in(object: &Value, _: &str) -> Self::Compact {
        let spec = &object["spec"];
        // A key that we don't know may be a misspelt `egress` or `policyTypes`.
        let lacks_egress = spec["egress"].is_null() || spec["egress"].as_array().is_some_and(Vec::is_empty);
        let may_have_egress = !lacks_egress || !has_only_known_spec_keys(spec);
        let types: Option<Vec<String>> = nullable(&spec["policyTypes"]).ok();
        let directions = types.and_then(|types| directions(&types, may_have_egress).ok());
        let directions = directions.unwrap_or(Direction::ALL.into());
        let no_rules = |direction| directions.contains(&direction).then(Box::default);
        Arc::new(NetworkPolicy {
            name: name_of(object),
            pod_selector: selector::readable_part(&spec["podSelector"]),
            ingress: no_rules(Direction::Ingress),
            egress: no_rules(Direction::Egress),
        })
    }
}

/// Reads `policyTypes`, with the API server's default.
fn directions(policy_types: &[String], has_egress_rules: bool) -> Result<Vec<Direction>, InvalidCause> {
    if policy_types.is_empty() {
        return Ok(if has_egress_rules { Direction::ALL.into() } else { vec![Direction::Ingress] });
    }
    let read = |name: &String| match name.as_str() {
        "Ingress" => Ok(Direction::Ingress),
        "Egress" => Ok(Direction::Egress),
        _ => Err(InvalidCause::PolicyType(name.clone())),
    };
    policy_types.iter().map(read).collect()
}
