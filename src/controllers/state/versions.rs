//! The resource version of each cached object of one kind. This lets our own writes apply immediately, without a
//! lagging watch reverting them.

use std::collections::HashMap;

/// Where an update of an object came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UpdateSource {
    /// The watch, which reports every change in order.
    Watch,
    /// The response to one of our own requests, which may be ahead of the watch or behind it.
    Response,
}

#[derive(Default)]
pub struct ResourceVersions {
    entries: HashMap<Box<str>, VersionEntry>,
    /// The newest version that the watch has reported.
    watch_version: u64,
    /// How many lists have begun.
    list_generation: u32,
}

struct VersionEntry {
    version: u64,
    /// The list during or after which the object was last observed.
    list_generation: u32,
}

impl ResourceVersions {
    /// Records `version`, and returns whether it supersedes the cached one.
    pub fn record_version(&mut self, key: &str, version: u64, source: UpdateSource) -> bool {
        let is_behind_watch = source == UpdateSource::Response && version <= self.watch_version;
        if source == UpdateSource::Watch {
            self.watch_version = self.watch_version.max(version);
        }
        match self.entries.get_mut(key) {
            Some(entry) => {
                // A list supersedes everything observed before it began, even if etcd was restored to older versions.
                let is_relisted = source == UpdateSource::Watch && entry.list_generation != self.list_generation;
                let is_newer = version > entry.version || (is_relisted && version != entry.version);
                *entry = VersionEntry {
                    version: if is_newer { version } else { entry.version },
                    list_generation: self.list_generation,
                };
                is_newer
            }
            // The watch has passed this version and there is no entry, so the object has been deleted since.
            None if is_behind_watch => false,
            None => self
                .entries
                .insert(key.into(), VersionEntry { version, list_generation: self.list_generation })
                .is_none(),
        }
    }

    /// Records a deletion from the watch. Returns whether it is of the cached object, and not of an earlier one with
    /// the same key.
    pub fn record_deletion(&mut self, key: &str, version: u64) -> bool {
        self.watch_version = self.watch_version.max(version);
        self.is_latest(key, version)
    }

    pub fn is_latest(&self, key: &str, version: u64) -> bool {
        self.entries.get(key).is_some_and(|entry| entry.version <= version)
    }

    pub fn remove(&mut self, key: &str) -> bool {
        self.entries.remove(key).is_some()
    }

    pub fn start_list(&mut self) {
        self.list_generation += 1;
        self.watch_version = 0;
    }

    /// The keys of the objects that the last list did not return.
    pub fn find_unlisted_keys(&self) -> Vec<Box<str>> {
        self.entries
            .iter()
            .filter(|(_, entry)| entry.list_generation != self.list_generation)
            .map(|(key, _)| key.clone())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::UpdateSource::{Response, Watch};
    use super::*;

    #[test]
    fn a_lagging_watch_does_not_undo_our_write() {
        let mut versions = ResourceVersions::default();
        assert!(versions.record_version("a", 7, Response));
        assert!(!versions.record_version("a", 5, Watch));
        assert!(!versions.record_deletion("a", 6));
        assert!(!versions.record_version("a", 7, Watch));
        assert!(versions.record_version("a", 8, Watch));
    }

    #[test]
    fn a_late_response_does_not_restore_a_deleted_object() {
        let mut versions = ResourceVersions::default();
        versions.record_version("a", 5, Watch);
        assert!(versions.record_deletion("a", 6) && versions.remove("a"));
        assert!(!versions.record_version("a", 5, Response));
    }

    #[test]
    fn a_relist_prunes_missing_objects_but_not_those_written_during_it() {
        let mut versions = ResourceVersions::default();
        versions.record_version("kept", 1, Watch);
        versions.record_version("gone", 2, Watch);
        versions.start_list();
        assert!(!versions.record_version("kept", 1, Watch));
        versions.record_version("written", 9, Response);
        assert_eq!(versions.find_unlisted_keys(), [Box::from("gone")]);
    }
}
