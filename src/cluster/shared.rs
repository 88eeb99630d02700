//! Interned values, which are stored once and shared by pods.

use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use foldhash::HashSet;

/// Compares and hashes by address, so a plan must never depend on the iteration order of a map keyed by it.
#[derive(Debug, Default)]
pub struct Shared<T>(pub Arc<T>);

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> Eq for Shared<T> {}

impl<T> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

#[derive(Clone)]
pub struct Interner<T> {
    values: HashSet<Arc<T>>,
    sweep_threshold: usize,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { values: HashSet::default(), sweep_threshold: 0 }
    }
}

impl<T: Eq + Hash> Interner<T> {
    pub fn intern(&mut self, value: T) -> Shared<T> {
        if let Some(existing) = self.values.get(&value) {
            return Shared(existing.clone());
        }
        // Sweeping each time the set has doubled frees unused values at an amortized constant cost.
        if self.values.len() >= self.sweep_threshold {
            self.values.retain(|value| Arc::strong_count(value) > 1);
            self.sweep_threshold = (self.values.len() * 2).max(64);
        }
        let value = Arc::new(value);
        self.values.insert(value.clone());
        Shared(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_in_use_stay_shared_and_the_rest_are_freed() {
        let mut interner = Interner::default();
        let kept = interner.intern(0);
        (1..10_000).for_each(|value| drop(interner.intern(value)));
        assert_eq!(interner.intern(0), kept);
        assert!(interner.values.len() <= 64);
    }
}
