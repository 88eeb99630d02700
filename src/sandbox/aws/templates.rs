//! Launch templates. As in EC2, most of a template's content is checked only at a launch.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::CloudState;
use super::listing::{Filters, ensure_all_exist, paginate};
use super::policy::AccessRequest;
use super::wire::{ApiError, ApiResult, Request, build_error, get_resource_tags, to_tag_set, validate_tags};
use crate::sandbox::rest::as_str;
use crate::sandbox::world::Tags;

const NAME_NOT_FOUND: &str = "InvalidLaunchTemplateName.NotFoundException";
const ID_NOT_FOUND: &str = "InvalidLaunchTemplateId.NotFound";

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LaunchTemplate {
    pub id: String,
    pub name: String,
    pub tags: Tags,
    /// `LaunchTemplateData` as it was sent.
    pub data: Value,
    pub user_data: String,
    pub created: Timestamp,
    #[serde(skip)]
    pub client_token: String,
}

impl LaunchTemplate {
    fn to_json(&self) -> Value {
        json!({"launchTemplateId": self.id, "launchTemplateName": self.name, "createTime": self.created,
            "defaultVersionNumber": 1, "latestVersionNumber": 1, "tagSet": to_tag_set(&self.tags)})
    }
}

impl CloudState {
    /// The template that `reference` names by `LaunchTemplateName` or `LaunchTemplateId`.
    pub(super) fn find_launch_template(&self, reference: &Value) -> Result<Arc<LaunchTemplate>, ApiError> {
        let (found, code, name) = match reference["LaunchTemplateId"].as_str() {
            Some(id) => (self.templates.values().find(|template| template.id == id), ID_NOT_FOUND, id),
            None => {
                let name = as_str(&reference["LaunchTemplateName"]);
                (self.templates.get(name), NAME_NOT_FOUND, name)
            }
        };
        found
            .cloned()
            .ok_or_else(|| ApiError::new(code, format!("The specified launch template, {name}, does not exist.")))
    }

    pub(super) fn create_launch_template(&mut self, request: &Request) -> ApiResult {
        let (name, data) = (as_str(&request.input["LaunchTemplateName"]), &request.input["LaunchTemplateData"]);
        let tags = get_resource_tags(&request.input, "launch-template");
        self.authorize_creation(request, "launch-template", &tags)?;
        request.stop_if_dry_run()?;
        validate_tags(&tags)?;
        if !(3..=128).contains(&name.len()) {
            return build_error("InvalidLaunchTemplateName.MalformedException", "A name has 3 to 128 characters.");
        }
        let client_token = as_str(&request.input["ClientToken"]).to_owned();
        if let Some(existing) = self.templates.get(name) {
            if !client_token.is_empty() && existing.client_token == client_token {
                return Ok(json!({"launchTemplate": existing.to_json()}));
            }
            return build_error(
                "InvalidLaunchTemplateName.AlreadyExistsException",
                "Launch template name already in use.",
            );
        }
        if self.templates.len() >= 5000 {
            return build_error("LaunchTemplateLimitExceeded", "The limit of 5000 launch templates is reached.");
        }
        let Ok(user_data) = BASE64_STANDARD.decode(as_str(&data["UserData"])) else {
            return build_error("InvalidUserData.Malformed", "Invalid BASE64 encoding of user data.");
        };
        if user_data.len() > 16_384 {
            return build_error("InvalidUserData.Malformed", "User data is limited to 16384 bytes");
        }
        let user_data = String::from_utf8_lossy(&user_data).into_owned();
        let (id, created) = (self.generate_id("lt"), Timestamp::now());
        let template =
            LaunchTemplate { id, name: name.into(), tags, data: data.clone(), user_data, created, client_token };
        let reply = json!({"launchTemplate": template.to_json()});
        self.templates.insert(name.into(), Arc::new(template));
        Ok(reply)
    }

    pub(super) fn delete_launch_template(&mut self, request: &Request) -> ApiResult {
        let template = self.find_launch_template(&request.input)?;
        self.authorize_template(request, &template)?;
        request.stop_if_dry_run()?;
        self.templates.remove(&template.name);
        Ok(json!({"launchTemplate": template.to_json()}))
    }

    pub(super) fn authorize_template(&self, request: &Request, template: &LaunchTemplate) -> Result<(), ApiError> {
        self.authorize(
            AccessRequest::from_request(request, self.format_ec2_arn("launch-template", &template.id))
                .with_resource_tags(&template.tags),
        )
    }

    pub(super) fn describe_launch_templates(&self, request: &Request) -> ApiResult {
        let (names, ids) = (&request.input["LaunchTemplateName"], &request.input["LaunchTemplateId"]);
        ensure_all_exist(names, NAME_NOT_FOUND, |name| self.templates.contains_key(name))?;
        ensure_all_exist(ids, ID_NOT_FOUND, |id| self.templates.values().any(|template| template.id == id))?;
        let filters = Filters::from_request(request, &["launch-template-name"])?
            .with_list("launch-template-name", names)
            .with_list("id", ids);
        paginate(request, "launchTemplates", 1..=200, self.templates.values(), |template| {
            let attributes = [("launch-template-name", template.name.as_str()), ("id", &template.id)];
            filters.matches(&attributes, &template.tags).then(|| template.to_json())
        })
    }
}
