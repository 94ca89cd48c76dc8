//! Label selectors.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::policy::labels::{Operator, Requirement, Selector};
use crate::services::SelectorProblem;
use crate::services::objects::NameRule;
use crate::services::objects::fields::{items, nullable};

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SelectorSpec {
    #[serde(deserialize_with = "nullable")]
    match_labels: BTreeMap<String, Option<String>>,
    #[serde(deserialize_with = "nullable")]
    match_expressions: Vec<Expression>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Expression {
    key: String,
    operator: String,
    #[serde(deserialize_with = "nullable")]
    values: Vec<String>,
}

impl SelectorSpec {
    pub fn read(self) -> Result<Selector, SelectorProblem> {
        let labels =
            self.match_labels.into_iter().map(|(key, value)| Expression::equals(key, value.unwrap_or_default()));
        let requirements: Result<_, _> = labels.chain(self.match_expressions).map(Expression::read).collect();
        requirements.map(Selector)
    }
}

/// Keeps the requirements that can be read, so it selects at least the pods that were meant.
pub fn readable_part(selector: &Value) -> Selector {
    let labels = selector["matchLabels"].as_object().into_iter().flatten();
    let labels = labels.filter_map(|(key, value)| Some(Expression::equals(key.clone(), value.as_str()?.into())));
    let expressions = items(&selector["matchExpressions"]).iter().filter_map(|item| Expression::deserialize(item).ok());
    Selector(labels.chain(expressions).filter_map(|expression| expression.read().ok()).collect())
}

impl Expression {
    fn equals(key: String, value: String) -> Self {
        Self { key, operator: "In".into(), values: vec![value] }
    }

    /// No pod has a label that is not valid. So `In` would isolate no pod, and `NotIn` would let every pod in.
    fn read(self) -> Result<Requirement, SelectorProblem> {
        let Self { key, operator, values } = self;
        if !is_label_key(&key) {
            return Err(SelectorProblem::Key(key));
        }
        if let Some(value) = values.iter().find(|value| !value.is_empty() && !NameRule::LabelValue.allows(value)) {
            return Err(SelectorProblem::Value(value.clone()));
        }
        let values: Box<[Box<str>]> = values.into_iter().map(Into::into).collect();
        let operator = match (operator.as_str(), values.is_empty()) {
            ("In", false) => Operator::In(values),
            ("NotIn", false) => Operator::NotIn(values),
            ("Exists", true) => Operator::Exists,
            ("DoesNotExist", true) => Operator::DoesNotExist,
            ("In" | "NotIn" | "Exists" | "DoesNotExist", _) => return Err(SelectorProblem::Values { key }),
            _ => return Err(SelectorProblem::Operator(operator)),
        };
        Ok(Requirement { key: key.into(), operator })
    }
}

fn is_label_key(key: &str) -> bool {
    match key.split_once('/') {
        Some((prefix, name)) => NameRule::DnsSubdomain.allows(prefix) && NameRule::LabelValue.allows(name),
        None => NameRule::LabelValue.allows(key),
    }
}
