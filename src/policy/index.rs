//! Finds the policies of one namespace that select a pod, without trying all of them.

use std::sync::Arc;

use foldhash::HashMap;

use super::labels::{Labels, Operator};
use super::network_policy::NetworkPolicy;

type Policies = Vec<Arc<NetworkPolicy>>;

#[derive(Default)]
pub struct PolicyIndex {
    /// A policy that demands certain values of a label is filed under its key, and there under each of the values.
    by_label: HashMap<Box<str>, HashMap<Box<str>, Policies>>,
    others: Policies,
}

/// The labels that a policy demands, each as a key and the values that will do.
fn demands(policy: &NetworkPolicy) -> impl Iterator<Item = (&str, &[Box<str>])> {
    policy.pod_selector.0.iter().filter_map(|requirement| match &requirement.operator {
        Operator::In(values) => Some((&*requirement.key, &**values)),
        Operator::NotIn(_) | Operator::Exists | Operator::DoesNotExist => None,
    })
}

impl PolicyIndex {
    pub fn new<'a>(policies: impl Iterator<Item = &'a Arc<NetworkPolicy>>) -> Self {
        let mut index = Self::default();
        for policy in policies {
            // Many policies may share one label, such as a chart's name. The least used one keeps the lists short.
            let Some((key, values)) = demands(policy).min_by_key(|(key, values)| index.count_under(key, values)) else {
                index.others.push(policy.clone());
                continue;
            };
            let by_value = index.by_label.entry(key.into()).or_default();
            for value in values {
                let filed = by_value.entry(value.clone()).or_default();
                let is_repeated_value = filed.last().is_some_and(|last| Arc::ptr_eq(last, policy));
                if !is_repeated_value {
                    filed.push(policy.clone());
                }
            }
        }
        index
    }

    fn filed_under(&self, key: &str, value: &str) -> &[Arc<NetworkPolicy>] {
        self.by_label.get(key).and_then(|by_value| by_value.get(value)).map_or(&[], Vec::as_slice)
    }

    fn count_under(&self, key: &str, values: &[Box<str>]) -> usize {
        values.iter().map(|value| self.filed_under(key, value).len()).sum()
    }

    /// Gives each policy once, as it is filed under one key and a pod has one value for that.
    pub fn selecting<'a>(&'a self, labels: &'a Labels) -> impl Iterator<Item = &'a NetworkPolicy> {
        let candidates = labels.iter().flat_map(|(key, value)| self.filed_under(key, value)).chain(&self.others);
        candidates.map(Arc::as_ref).filter(|policy| policy.pod_selector.matches(labels))
    }
}
