//! The Namespace object, of which only the labels count.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::reading::{PolicyInput, Reading};
use crate::policy::labels::Labels;
use crate::services::objects::Metadata;
use crate::services::objects::fields::nullable;
use crate::services::{Entry, InvalidCause};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NamespaceObject {
    #[serde(deserialize_with = "nullable")]
    metadata: Metadata<IgnoredAny>,
}

impl PolicyInput for NamespaceObject {
    type Compact = Labels;

    fn metadata(&self) -> &Metadata<IgnoredAny> {
        &self.metadata
    }

    fn read(self, _: &str) -> Result<Entry<Reading<Labels>>, InvalidCause> {
        Ok(Entry::Present(Reading::flawless(Labels::new(self.metadata.labels()))))
    }

    fn stand_in(object: &Value, _: &str) -> Labels {
        readable_labels(object)
    }
}

/// The labels of an invalid object. The usual mistake is a value that YAML takes for a number or a boolean.
pub fn readable_labels(object: &Value) -> Labels {
    let mut labels = Vec::new();
    for (key, value) in object["metadata"]["labels"].as_object().into_iter().flatten() {
        let text = match value {
            Value::String(text) => text.clone(),
            Value::Number(_) | Value::Bool(_) => value.to_string(),
            Value::Null | Value::Array(_) | Value::Object(_) => String::new(),
        };
        labels.push((key.as_str(), text));
    }
    Labels::new(labels.iter().map(|(key, text)| (*key, text.as_str())))
}
