//! No field of a node class is silently ignored: it is either sent to AWS or reported in a condition.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{apply_dedicated_pool, apply_unconsolidated_pool, build_pool_workload};
use crate::harness::{Sandbox, as_array, as_str, get_condition, get_name};
use crate::planning::objects::JsonMerge;

/// The text to expect in AWS requests for each field whose value is transformed, or is too generic to search for.
const EXPECTED_FORMS: [(&str, &str); 26] = [
    ("alias", "v20260901"),
    ("amiFamily", "/etc/eks/bootstrap.sh"),
    ("cpuCFSQuota", "cpuCFSQuota: false"),
    ("rootVolume", "/dev/xvda"),
    ("deleteOnTermination", r#""DeleteOnTermination":"false""#),
    ("encrypted", r#""Encrypted":"true""#),
    ("volumeSize", r#""VolumeSize":"43""#),
    ("networkCardIndex", r#""NetworkCardIndex":"0""#),
    ("deviceIndex", r#""DeviceIndex":"0""#),
    ("interfaceType", r#""InterfaceType":"interface""#),
    ("httpEndpoint", r#""HttpEndpoint":"disabled""#),
    ("httpProtocolIPv6", r#""HttpProtocolIpv6":"enabled""#),
    ("httpPutResponseHopLimit", r#""HttpPutResponseHopLimit":"7""#),
    ("nestedVirtualization", r#""NestedVirtualization":"disabled""#),
    ("associatePublicIPAddress", r#""AssociatePublicIpAddress":"{}""#),
    ("detailedMonitoring", r#""Monitoring":{"Enabled":"true"}"#),
    ("ipPrefixCount", r#""Ipv4PrefixCount":"3""#),
    ("secondaryIPv4PrefixCount", r#""Ipv4PrefixCount":"2""#),
    ("ephemeralStorage.size", r#""VolumeSize":"93""#),
    ("fips", "-fips"),
    ("singleProcessOOMKill", "single-process-oom-kill = true"),
    ("containerLogMaxFiles", "container-log-max-files = 9"),
    ("pages.size", "vm.nr_hugepages"),
    ("pages.count", r#""vm.nr_hugepages" = "22""#),
    ("advancedCompute.kubelet.maxPods", "max-pods = 23"),
    ("podsPerCore", "podsPerCore: 61"),
];

fn collect_schema_fields(schema: &Value, path: &str, fields: &mut BTreeSet<String>) {
    match (schema["properties"].as_object(), schema.get("items")) {
        (Some(properties), _) => {
            properties.iter().for_each(|(key, inner)| collect_schema_fields(inner, &format!("{path}.{key}"), fields))
        }
        (None, Some(item)) => collect_schema_fields(item, path, fields),
        (None, None) => drop(fields.insert(path.into())),
    }
}

fn flatten_values(value: &Value, path: &str) -> Vec<(String, String)> {
    match value {
        Value::Object(members) => {
            members.iter().flat_map(|(key, inner)| flatten_values(inner, &format!("{path}.{key}"))).collect()
        }
        Value::Array(elements) => elements.iter().flat_map(|element| flatten_values(element, path)).collect(),
        other => vec![(path.into(), other.as_str().map_or(other.to_string(), String::from))],
    }
}

#[test]
fn every_field_of_both_classes_reaches_aws_or_is_reported() {
    let s = Sandbox::start();
    let reservation = json!({"instanceType": "m5.large", "zone": "us-east-1c", "count": 1});
    s.patch_world(json!({"images": {"ami-0123456789abcdef0": {"name": "custom"}}, "grantedActions": ["ssm:GetParameter"], "parameters": {"/a/parameter": "ami-0123456789abcdef0"},
        "reservations": {"cr-0123456789abcdef0": reservation, "cr-0123456789abcdef1": reservation},
        "placementGroups": {"pg-0123456789abcdef0": {"name": "near", "strategy": "spread"}}}));
    apply_unconsolidated_pool(&s);
    let classes: Vec<Value> = serde_saphyr::from_multiple(include_str!("fields.yaml")).unwrap();
    let _controller = s.start_controller(&[]);
    let plural = |class: &Value| if class["kind"] == "NodeClass" { "nodeclasses" } else { "ec2nodeclasses" };
    let group = |class: &Value| as_str(&class["apiVersion"]).replace("/v1", "");
    for class in &classes {
        s.create_object(class.clone());
        apply_dedicated_pool(
            &s,
            get_name(class),
            json!({"nodeClassRef": {"group": group(class), "kind": class["kind"], "name": get_name(class)}}),
        );
        let with_local_disks = json!({"nodeSelector": {"node.kubernetes.io/instance-type": "m5d.large"}});
        s.create_object(
            build_pool_workload(get_name(class), 1).with(json!({"spec": {"template": {"spec": with_local_disks}}})),
        );
    }
    s.wait_until("three launches", || s.list_instances().len() == 3);
    let get_stored = |class: &Value| s.get(plural(class), get_name(class)).unwrap();
    assert_eq!(get_condition(&get_stored(&classes[3]), "Ready")["status"], "False");

    let user_data = s.list_instances().into_iter().map(|instance| as_str(&instance["template"]["userData"]).to_owned());
    let sent: String = s.list_calls("*").iter().map(|call| call["input"].to_string()).chain(user_data).collect();
    let mut ignored = Vec::new();
    for class in &classes {
        let reported = as_str(&get_condition(&get_stored(class), "FieldsHonoured")["message"]).to_owned();
        for (path, value) in flatten_values(&class["spec"], "") {
            let is_named = |(end, _): (usize, char)| reported.contains(&format!("{}:", &path[1..end]));
            let is_reported = format!("{path}.").char_indices().skip(1).filter(|(_, c)| *c == '.').any(is_named);
            let expected = EXPECTED_FORMS.iter().find(|(field, _)| path.ends_with(&format!(".{field}")));
            if !is_reported && !sent.contains(&expected.map_or(value.clone(), |(_, form)| form.replace("{}", &value))) {
                ignored.push(format!("{}{path}", get_name(class)));
            }
        }
        let crd = s.get("customresourcedefinitions", &format!("{}.{}", plural(class), group(class))).unwrap();
        let mut fields = BTreeSet::new();
        collect_schema_fields(
            &as_array(&crd["spec"]["versions"])[0]["schema"]["openAPIV3Schema"]["properties"]["spec"],
            "",
            &mut fields,
        );
        let set_fields = classes
            .iter()
            .filter(|other| other["kind"] == class["kind"])
            .flat_map(|other| flatten_values(&other["spec"], ""));
        for (path, _) in set_fields {
            fields.retain(|field| *field != path && !path.starts_with(&format!("{field}.")));
        }
        assert_eq!(fields, BTreeSet::new(), "fields.yaml lacks these for {}", class["kind"]);
    }
    assert_eq!(ignored, [""; 0]);
}
