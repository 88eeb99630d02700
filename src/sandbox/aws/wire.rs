//! AWS's wire protocols. Handlers receive every request, and return every response, as JSON.

use std::collections::BTreeMap;

use axum::response::{IntoResponse, Response};
use http::{StatusCode, header, request::Parts};
use quick_xml::escape::escape;
use serde_json::{Map, Value, json};

use crate::sandbox::rest::{as_array, as_str};
use crate::sandbox::world::Tags;

pub type ApiResult = Result<Value, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub code: String,
    pub message: String,
}

impl ApiError {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into() }
    }

    fn to_status_code(&self) -> StatusCode {
        match self.code.as_str() {
            "RequestLimitExceeded" | "ServiceUnavailable" | "Unavailable" => StatusCode::SERVICE_UNAVAILABLE,
            "InternalError" | "InternalFailure" => StatusCode::INTERNAL_SERVER_ERROR,
            "UnauthorizedOperation" | "AccessDenied" | "AccessDeniedException" => StatusCode::FORBIDDEN,
            "AuthFailure" | "MissingAuthenticationToken" => StatusCode::UNAUTHORIZED,
            "NoSuchEntity" | "ResourceNotFoundException" => StatusCode::NOT_FOUND,
            "EntityAlreadyExists" | "DeleteConflict" | "LimitExceeded" => StatusCode::CONFLICT,
            "TooManyRequestsException" => StatusCode::TOO_MANY_REQUESTS,
            "DryRunOperation" => StatusCode::PRECONDITION_FAILED,
            _ => StatusCode::BAD_REQUEST,
        }
    }
}

pub fn build_error<T>(code: &str, message: impl Into<String>) -> Result<T, ApiError> {
    Err(ApiError::new(code, message))
}

pub struct Request {
    /// As IAM names it, such as `ec2`. Empty if the request is not signed.
    pub service: String,
    pub region: String,
    pub action: String,
    /// In the query protocols every leaf is a string.
    pub input: Value,
    pub size: usize,
}

impl Request {
    pub fn parse(head: &Parts, body: &[u8]) -> Self {
        let header = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
        // Credential=KEY/DATE/REGION/SERVICE/aws4_request
        let mut scope = header("authorization").unwrap_or_default().split('/').skip(2).map(str::to_owned);
        let (region, mut service) = (scope.next().unwrap_or_default(), scope.next().unwrap_or_default());
        let path = head.uri.path();
        let decode = |text: &str| form_urlencoded::parse(text.as_bytes()).next().unwrap_or_default().0.into_owned();
        let (action, input) = if let Some((_, action)) = header("x-amz-target").and_then(|name| name.split_once('.')) {
            (action.to_owned(), serde_json::from_slice(body).unwrap_or_default())
        } else if let Some((_, name)) = path.split_once("/node-groups/") {
            ("DescribeNodegroup".into(), json!({"name": name}))
        } else if let Some((_, arn)) = path.split_once("/access-entries/") {
            ("DescribeAccessEntry".into(), json!({"arn": decode(arn)}))
        } else if let Some(name) = path.strip_prefix("/clusters/") {
            ("DescribeCluster".into(), json!({"name": name}))
        } else if let Some(arn) = path.strip_prefix("/managedresources/") {
            ("GetManagedResource".into(), json!({"arn": decode(arn)}))
        } else {
            let input = parse_form(body);
            (as_str(&input["Action"]).to_owned(), input)
        };
        if action == "AssumeRoleWithWebIdentity" {
            service = "sts".into();
        }
        Self { service, region, action, input, size: body.len() }
    }

    pub fn is_dry_run(&self) -> bool {
        self.input["DryRun"] == "true"
    }

    /// Ends a dry run that has passed its checks.
    pub fn stop_if_dry_run(&self) -> Result<(), ApiError> {
        match self.is_dry_run() {
            true => build_error("DryRunOperation", "Request would have succeeded, but DryRun flag is set."),
            false => Ok(()),
        }
    }

    pub fn build_response(&self, reply: ApiResult) -> Response {
        let status = reply.as_ref().map_or_else(ApiError::to_status_code, |_| StatusCode::OK);
        let (action, id) = (&self.action, format!("{:032x}", fastrand::u128(..)));
        let error = |failure: &ApiError| json!({"Code": failure.code, "Message": failure.message});
        let (root, document, member) = match (self.service.as_str(), reply) {
            ("ec2", Ok(output)) => (format!("{action}Response"), output, "item"),
            ("ec2", Err(e)) => ("Response".into(), json!({"Errors": {"Error": error(&e)}, "RequestID": id}), ""),
            ("autoscaling" | "iam" | "sts", Ok(output)) => {
                (format!("{action}Response"), json!({format!("{action}Result"): output}), "member")
            }
            ("autoscaling" | "iam" | "sts", Err(e)) => {
                ("ErrorResponse".into(), json!({"Error": error(&e), "RequestId": id}), "")
            }
            (_, Ok(output)) => return axum::Json(output).into_response(),
            (_, Err(ApiError { code, message })) => {
                let body = axum::Json(json!({"__type": code, "message": message}));
                return (status, [("x-amzn-errortype", code)], body).into_response();
            }
        };
        let mut xml = String::from(r#"<?xml version="1.0" encoding="UTF-8"?>"#);
        write_xml(&mut xml, &root, &document, member);
        (status, [(header::CONTENT_TYPE, "text/xml")], xml).into_response()
    }
}

/// Turns `A.1.B=x` into `{"A": [{"B": "x"}]}`.
fn parse_form(form: &[u8]) -> Value {
    #[derive(Default)]
    struct FormNode {
        leaf: String,
        children: BTreeMap<String, FormNode>,
    }

    fn to_json(node: FormNode) -> Value {
        if node.children.is_empty() {
            return node.leaf.into();
        }
        let mut fields: Vec<_> = node.children.into_iter().map(|(key, child)| (key, to_json(child))).collect();
        if fields.iter().any(|(key, _)| key.parse::<u32>().is_err()) {
            return Map::from_iter(fields).into();
        }
        fields.sort_by_key(|(index, _)| index.len());
        fields.into_iter().map(|(_, item)| item).collect()
    }

    const MAX_DEPTH: usize = 16;
    let mut root = FormNode::default();
    for (key, value) in form_urlencoded::parse(form) {
        let segments = key.splitn(MAX_DEPTH, '.').filter(|segment| *segment != "member");
        segments.fold(&mut root, |node, segment| node.children.entry(segment.into()).or_default()).leaf = value.into();
    }
    to_json(root)
}

fn write_xml(xml: &mut String, name: &str, value: &Value, member: &str) {
    if value.is_null() {
        return;
    }
    xml.extend(["<", name, ">"]);
    match value {
        Value::Object(fields) => fields.iter().for_each(|(name, field)| write_xml(xml, name, field, member)),
        Value::Array(list) => list.iter().for_each(|item| write_xml(xml, member, item, member)),
        Value::String(string) => xml.push_str(&escape(string.as_str())),
        other => xml.push_str(&other.to_string()),
    }
    xml.extend(["</", name, ">"]);
}

pub fn to_strings(list: &Value) -> Vec<&str> {
    as_array(list).iter().map(as_str).collect()
}

/// Parses a number, which the query protocols send as a string.
pub fn parse_number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| as_str(value).parse().ok())
}

pub fn parse_tags(list: &Value) -> Tags {
    as_array(list).iter().map(|tag| (as_str(&tag["Key"]).into(), as_str(&tag["Value"]).into())).collect()
}

/// Returns the tags that `input`, a request or a launch template, specifies for `resource_type`.
pub fn get_resource_tags(input: &Value, resource_type: &str) -> Tags {
    let specifications = as_array(&input["TagSpecification"]).iter();
    specifications
        .filter(|spec| spec["ResourceType"] == resource_type)
        .flat_map(|spec| parse_tags(&spec["Tag"]))
        .collect()
}

pub fn to_tag_set(tags: &Tags) -> Value {
    tags.iter().map(|(key, value)| json!({"key": key, "value": value})).collect()
}

pub fn validate_tags(tags: &Tags) -> Result<(), ApiError> {
    if tags.len() > 50 {
        return build_error("TagLimitExceeded", "The maximum number of tags per resource is 50.");
    }
    let invalid = |(key, value): &(&String, &String)| {
        key.is_empty() || key.starts_with("aws:") || key.chars().count() > 128 || value.chars().count() > 256
    };
    match tags.iter().find(invalid) {
        Some((key, _)) => build_error("InvalidParameterValue", format!("Tag '{key}' is reserved, empty or too long")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_form_becomes_nested_json_in_numeric_order() {
        let nested = parse_form(b"Id.10=j&Id.2=b&Tags.member.1.Key=a%2Fb&Tags.member.1.Value=");
        assert_eq!(nested, json!({"Id": ["b", "j"], "Tags": [{"Key": "a/b", "Value": ""}]}));
    }

    #[test]
    fn text_in_a_response_is_escaped() {
        let mut xml = String::new();
        write_xml(&mut xml, "a", &json!({"absent": null, "b": ["</b>&", 1]}), "item");
        assert_eq!(xml, "<a><b><item>&lt;/b&gt;&amp;</item><item>1</item></b></a>");
    }
}
