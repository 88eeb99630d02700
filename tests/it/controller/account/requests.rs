//! Launch requests. The expected values are those that Karpenter 1.15.5 sends, except where a comment says otherwise.

use serde_json::{Value, json};

use super::{apply_case, wait_for_instance};
use crate::controller::apply_unconsolidated_pool;
use crate::harness::{Sandbox, as_array, as_str};
use crate::planning::objects::{JsonMerge, require_in};

fn require_types(types: &[&str], capacity_type: &str) -> Value {
    json!([
        require_in("node.kubernetes.io/instance-type", types),
        require_in("karpenter.sh/capacity-type", &[capacity_type])
    ])
}

fn get_template_data(s: &Sandbox, pool: &str) -> Value {
    wait_for_instance(s, pool)["template"]["data"].take()
}

fn build_interface(fields: Value) -> Value {
    json!({"DeviceIndex": "0", "SecurityGroupId": ["sg-00000000000000001"]}).with(fields)
}

fn list_explicit_interfaces() -> Value {
    let interface =
        |card, device, kind| json!({"networkCardIndex": card, "deviceIndex": device, "interfaceType": kind});
    json!([interface(0, 0, "interface"), interface(0, 1, "interface"), interface(1, 0, "efa-only")])
}

#[test]
fn ipv4_launches_equal_karpenters() {
    let s = Sandbox::start();
    s.patch_world(json!({"images": {"ami-0123456789abcdef0": {"name": "custom"}}}));
    apply_unconsolidated_pool(&s);
    let (none, on_demand) = (json!({}), |types| require_types(types, "on-demand"));
    let select = |term: Value| json!({"amiSelectorTerms": [term]});
    let custom =
        select(json!({"id": "ami-0123456789abcdef0"})).with(json!({"amiFamily": "Custom", "userData": "as it is"}));
    apply_case(&s, "mixed", none.clone(), on_demand(&["m5.large", "m5.xlarge", "m6g.large"]), none.clone());
    apply_case(&s, "spot", none.clone(), require_types(&["m5.large"], "spot"), none.clone());
    apply_case(
        &s,
        "efa",
        json!({"ipPrefixCount": 1}),
        on_demand(&["c6in.32xlarge"]),
        json!({"vpc.amazonaws.com/efa": "1"}),
    );
    let explicit = json!({"ipPrefixCount": 1, "networkInterfaces": list_explicit_interfaces()});
    apply_case(&s, "explicit", explicit, on_demand(&["c6in.32xlarge"]), none.clone());
    apply_case(&s, "windows", select(json!({"alias": "windows2022@latest"})), on_demand(&["m5.large"]), none.clone());
    apply_case(&s, "custom", custom, on_demand(&["m5.large"]), none.clone());
    apply_case(&s, "bottlerocket", select(json!({"alias": "bottlerocket@latest"})), on_demand(&["g5.xlarge"]), none);
    let mut controller = s.start_controller(&[]);

    let list_tagged = |pool| {
        Value::from_iter(
            as_array(&get_template_data(&s, pool)["TagSpecification"]).iter().map(|tags| tags["ResourceType"].clone()),
        )
    };
    assert_eq!(list_tagged("mixed"), json!(["network-interface"]));
    assert_eq!(list_tagged("spot"), json!(["network-interface", "spot-instances-request"]));

    let on_card = |card, device, kind| json!({"NetworkCardIndex": card, "DeviceIndex": device, "InterfaceType": kind});
    let with_prefix = |fields: Value| build_interface(fields.with(json!({"Ipv4PrefixCount": "1"})));
    let expected = json!([with_prefix(on_card("0", "0", "efa")), with_prefix(on_card("1", "1", "efa"))]);
    assert_eq!(get_template_data(&s, "efa")["NetworkInterface"], expected);
    let [primary, secondary] = ["0", "1"].map(|device| with_prefix(on_card("0", device, "interface")));
    let expected = json!([primary, secondary, build_interface(on_card("1", "0", "efa-only"))]);
    assert_eq!(get_template_data(&s, "explicit")["NetworkInterface"], expected);

    let build_disk = |device, size| {
        let volume = json!({"Encrypted": "true", "VolumeSize": size, "VolumeType": "gp3"});
        json!({"DeviceName": device, "Ebs": volume})
    };
    let get_disks = |pool| get_template_data(&s, pool)["BlockDeviceMapping"].take();
    assert_eq!(get_disks("windows"), json!([build_disk("/dev/sda1", "50")]));
    assert_eq!(get_disks("bottlerocket"), json!([build_disk("/dev/xvda", "6"), build_disk("/dev/xvdb", "20")]));
    assert_eq!(get_disks("custom"), Value::Null);
    assert_eq!(wait_for_instance(&s, "custom")["template"]["userData"], "as it is");

    // Each image and pod limit has a template of its own, which the fleet names by id and version.
    let mixed = wait_for_instance(&s, "mixed");
    let fleet = s
        .list_calls("CreateFleet")
        .into_iter()
        .find(|call| call["input"]["ClientToken"] == mixed["clientToken"])
        .unwrap();
    let configs = as_array(&fleet["input"]["LaunchTemplateConfigs"]);
    let mut types = Vec::from_iter(configs.iter().map(|config| as_str(&config["Overrides"][0]["InstanceType"])));
    types.sort();
    assert_eq!(types, ["m5.large", "m5.xlarge", "m6g.large"]);
    for template in configs.iter().map(|config| &config["LaunchTemplateSpecification"]) {
        assert!(as_str(&template["LaunchTemplateId"]).starts_with("lt-") && template["Version"] == "1", "{template}");
    }

    // A template that exists already is never adopted, whoever made it.
    let first_template = wait_for_instance(&s, "spot")["template"].take();
    s.wait_for_ready_pods("spot", 1);
    controller.restart();
    s.send_instance_event(as_str(&wait_for_instance(&s, "spot")["id"]), "terminate");
    let second_template = wait_for_instance(&s, "spot")["template"].take();
    assert_eq!(first_template["data"], second_template["data"]);
    assert_ne!(first_template["name"], second_template["name"]);
}

#[test]
fn ipv6_launches_request_an_address_or_prefixes() {
    let s = Sandbox::start();
    s.patch_world(json!({"ipv6": true}));
    // The control plane's own services have IPv4 addresses.
    s.delete_object("services", "kube-system/kube-dns");
    apply_unconsolidated_pool(&s);
    let on_demand = |instance_type| require_types(&[instance_type], "on-demand");
    apply_case(&s, "plain", json!({}), on_demand("m5.large"), json!({}));
    apply_case(&s, "prefixes", json!({"ipPrefixCount": 1}), on_demand("m5.large"), json!({}));
    apply_case(&s, "efa", json!({}), on_demand("c6in.32xlarge"), json!({"vpc.amazonaws.com/efa": "1"}));
    let _controller = s.start_controller(&[]);

    let with_address = json!({"PrimaryIpv6": "true", "Ipv6AddressCount": "1"});
    assert_eq!(get_template_data(&s, "plain")["NetworkInterface"], json!([build_interface(with_address.clone())]));
    let second_card = json!({"NetworkCardIndex": "1", "DeviceIndex": "1", "InterfaceType": "efa"});
    assert_eq!(get_template_data(&s, "efa")["NetworkInterface"][1], build_interface(with_address.with(second_card)));
    // Karpenter 1.15.5 also sends Ipv6AddressCount here, which EC2 refuses.
    let with_prefix = json!({"PrimaryIpv6": "true", "Ipv6PrefixCount": "1"});
    assert_eq!(get_template_data(&s, "prefixes")["NetworkInterface"], json!([build_interface(with_prefix)]));
}
