//! Limits the Events that this node posts. Thousands of Services may fail at once, on thousands of nodes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::model::{ObjectName, RateLimit};

const SERVICE_INTERVAL: Duration = Duration::from_secs(600);
pub const BURST: u32 = 10;
/// After their bursts, the 5,000 nodes that Kubernetes allows post 83 Events a second between them.
type NodeLimit = RateLimit<Instant, BURST, 60>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limited {
    Service,
    Node,
}

#[derive(Default)]
pub struct EventLimit {
    /// The Events of the last [`SERVICE_INTERVAL`], oldest first. The node's limit keeps them to 20.
    recent: VecDeque<(Instant, ObjectName)>,
    node: NodeLimit,
}

impl EventLimit {
    /// Counts an Event on this Service, if one may be posted now.
    pub fn admit(&mut self, service: &ObjectName, now: Instant) -> Result<(), Limited> {
        self.recent.retain(|(time, _)| now < *time + SERVICE_INTERVAL);
        if self.recent.iter().any(|(_, name)| name == service) {
            return Err(Limited::Service);
        }
        if !self.node.admit(now) {
            return Err(Limited::Node);
        }
        self.recent.push_back((now, service.clone()));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service(number: u64) -> ObjectName {
        ObjectName::new("default", &format!("service-{number}"))
    }

    #[test]
    fn a_service_gets_one_event_in_ten_minutes() {
        let start = Instant::now();
        let mut limit = EventLimit::default();
        let admitted = |second: &u64| limit.admit(&service(0), start + Duration::from_secs(*second)).is_ok();
        assert_eq!((0..=1200).filter(admitted).collect::<Vec<_>>(), [0, 600, 1200]);
        assert_eq!(limit.admit(&service(1), start + Duration::from_secs(1200)), Ok(()));
    }

    #[test]
    fn a_node_posts_a_burst_and_then_one_event_a_minute() {
        let start = Instant::now();
        let mut limit = EventLimit::default();
        let mut admitted = Vec::new();
        for second in 0..=3600 {
            for number in 0..30 {
                if limit.admit(&service(second * 30 + number), start + Duration::from_secs(second)).is_ok() {
                    admitted.push(second);
                }
                assert!(limit.recent.len() <= 20);
            }
        }
        assert_eq!(admitted, [0; 10].into_iter().chain((60..=3600).step_by(60)).collect::<Vec<_>>());

        // A long silence earns no more than the one burst.
        let later = start + Duration::from_secs(86_400);
        assert_eq!((0..100).filter(|number| limit.admit(&service(*number), later).is_ok()).count(), 10);
        assert_eq!(limit.admit(&service(50), later), Err(Limited::Node));
        assert_eq!(limit.admit(&service(50), later + NodeLimit::INTERVAL), Ok(()));
    }
}
