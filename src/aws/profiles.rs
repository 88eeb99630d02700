//! The instance profiles that are created for node classes that specify a role.

use aws_sdk_iam::types::{InstanceProfile, Tag};
use jiff::Timestamp;

use super::calls::ignore_not_found;
use super::{Aws, Error, to_timestamp};
use crate::api::hash::hash_fnv;
use crate::api::labels;
use crate::catalog::NodeClass;

impl Aws {
    /// Returns the name of a profile that contains `role`. Keeps the current profile of `class` if it does, regardless
    /// of who created it.
    pub async fn ensure_profile(&self, class: &NodeClass, role: &str) -> Result<String, Error> {
        let role = role.rsplit('/').next().unwrap_or(role);
        let has_role = |profile: &InstanceProfile| profile.roles().iter().any(|attached| attached.role_name == role);
        if let Some(name) = &class.status.instance_profile
            && self.get_profile(name).await?.is_some_and(|profile| has_role(&profile))
        {
            return Ok(name.clone());
        }
        // The name is derived from the class and the role, so that a retry after a crash creates no second profile.
        let path = self.build_profile_path(Some(class));
        let name = format!("{}_{}", self.cluster.name, hash_fnv(format!("{path}{role}")));
        let existing = self.get_profile(&name).await?;
        if existing.is_none() {
            let tags = self.build_tags(class, (labels::REGION, &self.account.region));
            let tags = tags.iter().flat_map(|(key, value)| Tag::builder().key(key).value(value).build()).collect();
            let request =
                self.account.iam.create_instance_profile().instance_profile_name(&name).path(path).set_tags(Some(tags));
            self.call_api("CreateInstanceProfile", || request.clone().send()).await?;
        }
        if !existing.is_some_and(|profile| has_role(&profile)) {
            let request = self.account.iam.add_role_to_instance_profile().instance_profile_name(&name).role_name(role);
            self.call_api("AddRoleToInstanceProfile", || request.clone().send()).await?;
        }
        Ok(name)
    }

    /// Returns the names and creation times of the profiles created for `class`, or for all of the cluster's classes if
    /// it is `None`.
    pub async fn list_profiles(&self, class: Option<&NodeClass>) -> Result<Vec<(String, Timestamp)>, Error> {
        let path = self.build_profile_path(class);
        let request = self.account.iam.list_instance_profiles().path_prefix(&path);
        let listed = self
            .call_api("ListInstanceProfiles", || request.clone().into_paginator().items().send().try_collect())
            .await?;
        let owned = listed.into_iter().filter(|profile| profile.path.starts_with(&path));
        Ok(owned.map(|profile| (profile.instance_profile_name, to_timestamp(&profile.create_date))).collect())
    }

    /// Deletes every profile that was made for the class.
    pub async fn delete_profiles(&self, class: &NodeClass) -> Result<(), Error> {
        let mut names: Vec<_> = match self.list_profiles(Some(class)).await {
            // Older roles may not list profiles.
            Err(error) if error.is_access_denied() => {
                let current = self.get_profile(class.status.instance_profile.as_deref().unwrap_or("none")).await?;
                let owned = current.filter(|profile| profile.path == self.build_profile_path(Some(class)));
                owned.into_iter().map(|profile| profile.instance_profile_name).collect()
            }
            listed => listed?.into_iter().map(|(name, _)| name).collect(),
        };
        if class.auto_mode.is_none() {
            // The name that Karpenter gave profiles before they had a path.
            names.push(format!("{}_{}", self.cluster.name, hash_fnv(format!("{}{}", self.account.region, class.name))));
        }
        for name in names {
            self.delete_profile(&name).await?;
        }
        Ok(())
    }

    pub async fn delete_profile(&self, name: &str) -> Result<(), Error> {
        let Some(profile) = self.get_profile(name).await? else { return Ok(()) };
        for role in profile.roles() {
            let request = self
                .account
                .iam
                .remove_role_from_instance_profile()
                .instance_profile_name(name)
                .role_name(&role.role_name);
            ignore_not_found(self.call_api("RemoveRoleFromInstanceProfile", || request.clone().send()).await)?;
        }
        let request = self.account.iam.delete_instance_profile().instance_profile_name(name);
        ignore_not_found(self.call_api("DeleteInstanceProfile", || request.clone().send()).await).map(drop)
    }

    pub(super) async fn get_profile(&self, name: &str) -> Result<Option<InstanceProfile>, Error> {
        let request = self.account.iam.get_instance_profile().instance_profile_name(name);
        let response = ignore_not_found(self.call_api("GetInstanceProfile", || request.clone().send()).await)?;
        response.map(|response| response.instance_profile.ok_or(Error::incomplete("GetInstanceProfile"))).transpose()
    }

    fn build_profile_path(&self, class: Option<&NodeClass>) -> String {
        let class = class.map(|class| format!("{}/", class.metadata.uid.as_deref().unwrap_or(&class.name)));
        format!("/karpenter/{}/{}/{}", self.account.region, self.cluster.name, class.unwrap_or_default())
    }
}
