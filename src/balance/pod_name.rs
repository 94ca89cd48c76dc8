//! The name of the Pod at an endpoint's address. A host-network Pod's successor has the same address.

use std::ops::Range;
use std::sync::Arc;

use super::time::Millis;

#[derive(Debug, Default)]
pub struct PodName {
    current: Option<Arc<str>>,
    /// The Pod before, and when it had the address. It is boxed because few endpoints ever have one.
    earlier: Option<Box<(Arc<str>, Range<Millis>)>>,
}

impl PodName {
    pub fn current(&self) -> Option<Arc<str>> {
        self.current.clone()
    }

    /// Of the Pods before the last two, no name is known.
    pub fn at(&self, time: Millis) -> Option<Arc<str>> {
        match self.earlier.as_deref() {
            Some((name, period)) if time < period.end => period.contains(&time).then(|| name.clone()),
            _ => self.current(),
        }
    }

    /// Returns whether this replaces another name.
    pub fn set(&mut self, name: Option<&Arc<str>>, now: Millis) -> bool {
        if self.current.as_ref() == name {
            return false;
        }
        let Some(replaced) = std::mem::replace(&mut self.current, name.cloned()) else { return false };
        let since = self.earlier.as_deref().map_or(0, |(_, period)| period.end);
        self.earlier = Some(Box::new((replaced, since..now)));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_never_gets_a_later_pods_name() {
        let mut pod = PodName::default();
        let changes = [("a", 10), ("a", 15), ("b", 20)].map(|(name, now)| pod.set(Some(&name.into()), now));
        assert_eq!(changes, [false, false, true]);
        assert_eq!([19, 20].map(|time| pod.at(time)), [Some("a".into()), Some("b".into())]);
        pod.set(Some(&"c".into()), 30);
        assert_eq!([19, 29, 30].map(|time| pod.at(time)), [None, Some("b".into()), Some("c".into())]);
    }
}
