//! The CloudFormation template, against the limits and schemas that cfn-lint does not apply to text from `Fn::Sub`.

use serde_json::Value;

use crate::harness::as_str;

const MANAGED_POLICY_MAX_CHARACTERS: usize = 6144;

#[test]
fn string_policy_documents_are_managed_policies_within_their_size_limit() {
    let template: Value = serde_saphyr::from_str(include_str!("../../../charts/cloudformation.yaml")).unwrap();
    let mut policy_count = 0;
    for (name, resource) in template["Resources"].as_object().unwrap() {
        let Some(sub) = resource["Properties"]["PolicyDocument"].get("Fn::Sub") else { continue };
        assert_eq!(resource["Type"], "AWS::IAM::ManagedPolicy", "{name}");
        let longest_values = [
            ("ClusterName", "c".repeat(45)),
            ("AWS::Region", "ap-southeast-1".into()),
            ("AWS::Partition", "aws-us-gov".into()),
        ];
        let document = sub.as_str().unwrap_or(as_str(&sub[0])).to_owned();
        let document = longest_values
            .iter()
            .fold(document, |document, (key, value)| document.replace(&format!("${{{key}}}"), value));
        let size = serde_json::from_str::<Value>(&document).unwrap().to_string().len();
        assert!(size <= MANAGED_POLICY_MAX_CHARACTERS, "{name} has {size} characters");
        policy_count += 1;
    }
    assert_eq!(policy_count, 4);
}
