//! Tests the AWS code against moto, a third-party simulator.

use dovetail::sandbox::process::{Port, Process};
use serde_json::{Value, json};

use super::{apply_unconsolidated_pool, restrict_pool, wait_for_event};
use crate::harness::python::build_python_command;
use crate::harness::{Sandbox, as_str, get_condition, get_name, run_command};

const SETUP_SCRIPT: &str = r#"
vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
tags = lambda kind: [{"ResourceType": kind, "Tags": [{"Key": "karpenter.sh/discovery", "Value": "sandbox"}]}]
ec2.create_subnet(VpcId=vpc, CidrBlock="10.0.0.0/20", AvailabilityZone="us-east-1a", TagSpecifications=tags("subnet"))
ec2.create_security_group(GroupName="nodes", Description="nodes", VpcId=vpc, TagSpecifications=tags("security-group"))
boto3.client("iam").create_role(RoleName="KarpenterNodeRole-sandbox", AssumeRolePolicyDocument="{}")
boto3.client("eks").create_cluster(name="sandbox", roleArn="arn:aws:iam::123456789012:role/eks", resourcesVpcConfig={},
    kubernetesNetworkConfig={"serviceIpv4Cidr": "172.20.0.0/16"})
sqs.create_queue(QueueName="sandbox")
answer = next(image["ImageId"] for image in ec2.describe_images(Owners=["amazon"])["Images"] if image["Architecture"] == "x86_64")
"#;

const GROUP_SCRIPT: &str = r#"
ec2.create_launch_template(LaunchTemplateName="web", LaunchTemplateData={"ImageId": "IMAGE", "InstanceType": "m5.large"})
answer = scaling.create_auto_scaling_group(AutoScalingGroupName="web", MinSize=0, MaxSize=3, DesiredCapacity=0,
    LaunchTemplate={"LaunchTemplateName": "web", "Version": "1"}, AvailabilityZones=["us-east-1a"],
    Tags=[{"Key": "team", "Value": "web", "PropagateAtLaunch": False}])
"#;

#[test]
fn pool_and_group_instances_are_launched_and_terminated() {
    let (s, port) = (Sandbox::start(), Port::reserve().unwrap());
    let endpoint = format!("http://127.0.0.1:{}", port.number);
    let mut server = build_python_command();
    server.args(["-m", "moto.server", "-H", "127.0.0.1", "-p", &port.number.to_string()]);
    let _server = Process::spawn(&mut server, &s.dir().join("moto.log")).unwrap();
    s.wait_until("moto to listen", || std::net::TcpStream::connect(("127.0.0.1", port.number)).is_ok());
    let run_boto = |script: &str| -> Value {
        let clients = "import boto3, json\nec2, sqs, scaling = map(boto3.client, ['ec2', 'sqs', 'autoscaling'])";
        let mut command = build_python_command();
        command.envs(&s.environment).env("AWS_ENDPOINT_URL", &endpoint).env("AWS_DEFAULT_REGION", "us-east-1");
        command.args(["-c", &format!("{clients}\n{script}\nprint(json.dumps(answer, default=str))")]);
        serde_json::from_str(&run_command(&mut command)).unwrap()
    };
    let image = run_boto(SETUP_SCRIPT);
    apply_unconsolidated_pool(&s);
    restrict_pool(&s, "default", &["m5.large"], "on-demand");
    s.patch_object(
        "ec2nodeclasses",
        "default",
        json!({"spec": {"amiFamily": "AL2023", "amiSelectorTerms": [{"id": image}]}}),
    );
    // moto has no Pricing API.
    let variables = [
        ("AWS_ENDPOINT_URL", &*endpoint),
        ("ISOLATED_VPC", "true"),
        ("DOVETAIL_TIMINGS", "drain_minimum=0s,termination_poll=300ms"),
    ];
    let controller = s.start_controller(&variables);
    s.create_deployment("web", 1, "1", "1Gi");
    let is_launched = |claim: &Value| get_condition(claim, "Launched")["status"] == "True";
    let claim = s.wait_for_value("a launch", || s.list_objects("nodeclaims").into_iter().find(is_launched));
    let id = as_str(&claim["status"]["providerID"]).rsplit('/').next().unwrap();
    let describe_instance = || {
        run_boto(&format!("answer = ec2.describe_instances(InstanceIds=['{id}'])['Reservations'][0]['Instances'][0]"))
    };
    assert_eq!(describe_instance()["InstanceType"], "m5.large");

    s.create_object(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "joined"},
        "spec": {"providerID": claim["status"]["providerID"]}}));
    let tag = json!({"Key": "karpenter.sh/nodeclaim", "Value": get_name(&claim)});
    s.wait_until("the instance to be tagged", || describe_instance()["Tags"].as_array().unwrap().contains(&tag));

    s.delete_object("deployments", "web");
    let warning = json!({"source": "aws.ec2", "detail-type": "EC2 Spot Instance Interruption Warning", "detail": {"instance-id": id}});
    run_boto(&format!(
        "answer = sqs.send_message(QueueUrl=sqs.get_queue_url(QueueName='sandbox')['QueueUrl'], MessageBody='{warning}')"
    ));
    wait_for_event(&s, "SpotInterrupted", get_name(&claim));
    s.wait_until("the claim to go", || s.get("nodeclaims", get_name(&claim)).is_none());
    assert_eq!(describe_instance()["State"]["Name"], "terminated");
    drop(controller);

    let describe_group = || run_boto("answer = scaling.describe_auto_scaling_groups()['AutoScalingGroups'][0]");
    run_boto(&GROUP_SCRIPT.replace("IMAGE", as_str(&image)));
    let arguments = "run --node-group-auto-discovery=asg:tag=team=web --scan-interval=1s --scale-down-unneeded-time=0s --scale-down-delay-after-add=0s";
    let _controller = s.start_controller_with(
        &Vec::from_iter(arguments.split(' ')),
        &[&variables[..], &[("CLUSTER_NAME", "")]].concat(),
    );
    s.create_deployment("grouped", 1, "1", "1Gi");
    let group_instance = s.wait_for_value("the group to grow", || describe_group()["Instances"].get(0).cloned());
    s.delete_object("deployments", "grouped");
    s.wait_until("its pod to go", || s.list_objects("pods").is_empty());
    s.create_object(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "member"},
        "spec": {"providerID": format!("aws:///us-east-1a/{}", as_str(&group_instance["InstanceId"]))}}));
    s.patch_status("nodes", "member", json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
    s.wait_until("the group to shrink", || describe_group()["DesiredCapacity"] == 0);
}
