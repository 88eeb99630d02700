//! Whether a pool's recent claims have registered.

use std::collections::VecDeque;

/// The results of a pool's last four claims: `None` for one that registered, and otherwise the reason of its timeout.
#[derive(Clone, Default)]
pub struct RegistrationHistory(VecDeque<Option<String>>);

impl RegistrationHistory {
    pub fn record_result(&mut self, failure: Option<&str>) {
        self.0.push_front(failure.map(Into::into));
        self.0.truncate(4);
    }

    /// `None` while the health is unknown.
    pub fn compute_health(&self) -> Option<Result<(), &str>> {
        match self.0.iter().flatten().collect::<Vec<_>>()[..] {
            [latest, _, ..] => Some(Err(latest)),
            _ => self.0.front()?.is_none().then_some(Ok(())),
        }
    }
}
