//! What the controller reads from AWS: prices, images, limits and node groups.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{apply_case, wait_for_instance};
use crate::controller::{apply_unconsolidated_pool, build_anti_affinity_workload, restrict_pool, wait_for_event};
use crate::harness::{DOVETAIL, Sandbox, as_array, as_str, get_condition, is_ready, run_command};
use crate::planning::objects::require_in;

const TYPE: &str = "node.kubernetes.io/instance-type";
const FAST_REFRESH: (&str, &str) = ("DOVETAIL_TIMINGS", "refresh=1s,replan=1s");

fn list_image_names(s: &Sandbox) -> BTreeSet<String> {
    let class = s.get("ec2nodeclasses", "default").unwrap();
    as_array(&class["status"]["amis"]).iter().map(|image| as_str(&image["name"]).into()).collect()
}

#[test]
fn throttling_at_startup_is_retried_and_every_type_is_usable_without_prices() {
    let s = Sandbox::start();
    s.inject_fault(json!({"action": "DescribeCluster", "error": "TooManyRequestsException", "times": 3}));
    s.inject_fault(json!({"action": "GetProducts", "error": "AccessDeniedException", "times": 1}));
    apply_unconsolidated_pool(&s);
    apply_case(&s, "new", json!({}), json!([require_in(TYPE, &["m8i.large"])]), json!({}));
    let pod_eni = json!({"vpc.amazonaws.com/pod-eni": "1"});
    apply_case(&s, "branch", json!({}), json!([require_in(TYPE, &["t3.medium", "m5.large"])]), pod_eni);
    let _controller = s.start_controller(&[FAST_REFRESH]);
    s.wait_for_ready_pods("new", 1);
    assert!(wait_for_event(&s, "PriceEstimated", "new").contains("m8i.large"));
    s.wait_for_ready_pods("branch", 1);
    assert_eq!(wait_for_instance(&s, "branch")["instanceType"], "m5.large");
    s.wait_until("the limit on branch interfaces to be learned", || {
        let sizes = s.get("configmaps", "kube-system/dovetail-node-sizes").unwrap_or_default();
        as_str(&sizes["data"]["branch"]).contains(r#""vpc.amazonaws.com/pod-eni":"9""#)
    });
    s.wait_until("the prices to be read again", || s.list_calls("DescribeSpotPriceHistory").len() > 1);
    let page_sizes =
        Vec::from_iter(s.list_calls("DescribeInstances").iter().map(|call| call["input"]["MaxResults"].clone()));
    assert!(!page_sizes.is_empty() && page_sizes.iter().all(|size| size == "250"), "{page_sizes:?}");
}

#[test]
fn a_refresh_that_hangs_delays_no_launch() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    restrict_pool(&s, "default", &["m5.large"], "on-demand");
    let _controller =
        s.start_controller(&[("DOVETAIL_TIMINGS", "refresh=200ms,request=1h"), ("EKS_CONTROL_PLANE", "true")]);
    s.wait_until("the pool to be Ready", || is_ready(&s.get("nodepools", "default").unwrap()));
    s.inject_fault(json!({"action": "DescribeCluster", "stall": "before"}));
    s.wait_until_stalled("DescribeCluster");
    let call_count = s.list_calls("DescribeCluster").len();
    s.create_object(build_anti_affinity_workload("web", 2));
    s.wait_for_ready_pods("web", 2);
    assert_eq!(s.list_calls("DescribeCluster").len(), call_count);
}

#[test]
fn an_alias_resolves_the_available_variants_and_keeps_its_images_after_migration() {
    let s = Sandbox::start();
    s.patch_world(json!({"hiddenImages": ["*neuron*"]}));
    apply_unconsolidated_pool(&s);
    let mut controller = s.start_controller(&[FAST_REFRESH]);
    s.wait_until("the pool to be Ready", || is_ready(&s.get("nodepools", "default").unwrap()));
    let before = list_image_names(&s);
    assert_eq!(before.len(), 4, "{before:?}");

    // Simulate a migration from Karpenter, which leaves a status but no `dovetail.sh/observed` annotation.
    controller.kill();
    s.patch_object("ec2nodeclasses", "default", json!({"metadata": {"annotations": {"dovetail.sh/observed": null}}}));
    s.patch_world(json!({"releases": ["v20261001", "v20261101"]}));
    let lookup_count = s.list_calls("DescribeSecurityGroups").len();
    controller.restart();
    s.wait_until("three lookups", || s.list_calls("DescribeSecurityGroups").len() >= lookup_count + 3);
    assert_eq!(list_image_names(&s), before);

    let count_new_images = || list_image_names(&s).iter().filter(|name| name.ends_with("v20261101")).count();
    s.patch_world(json!({"deprecatedImages": ["*arm64*v20261001"]}));
    s.wait_until("the deprecated images to be replaced", || count_new_images() == 2);
    controller.kill();
    let expired = json!({"imagesCachedUntil": "2020-01-01T00:00:00Z"}).to_string();
    s.patch_object(
        "ec2nodeclasses",
        "default",
        json!({"metadata": {"annotations": {"dovetail.sh/observed": expired}}}),
    );
    controller.restart();
    s.wait_until("the expired images to be replaced", || count_new_images() == 4);
    assert_eq!(get_condition(&s.get("ec2nodeclasses", "default").unwrap(), "AMIsReady")["status"], "True");
}

#[test]
fn a_managed_group_keeps_its_taints_while_eks_fails_and_is_polled_with_backoff() {
    let s = Sandbox::start();
    let group = json!({"instanceTypes": ["m5.large"], "zones": ["us-east-1a"], "max": 3, "managed": "ACTIVE",
        "taints": ["team=a:NoSchedule"]});
    s.patch_world(json!({"groups": {"team": group}, "groupSeconds": 3600}));
    let controller = s.start_controller_with(&["run", "--nodes=0:3:team"], &[FAST_REFRESH, ("CLUSTER_NAME", "")]);
    s.wait_until("the group to be read", || controller.read_log().contains("found node groups"));
    s.inject_fault(json!({"action": "DescribeNodegroup", "error": "AccessDeniedException"}));
    let get_desired_size = || s.get_cloud_state("/world")["groups"]["team"]["desired"].take();
    let mut tolerant = build_anti_affinity_workload("tolerant", 1);
    tolerant["spec"]["template"]["spec"]["tolerations"] = json!([{"key": "team", "operator": "Exists"}]);
    s.create_object(tolerant);
    s.wait_until("the group to grow", || get_desired_size() == 1);
    s.wait_until("a failed read", || s.list_calls("DescribeNodegroup").iter().any(|call| call["outcome"] != "ok"));

    s.create_deployment("intolerant", 1, "1500m", "1Gi");
    let poll_count = s.list_calls("DescribeAutoScalingGroups").len();
    s.assert_stable_for(10, "the group does not grow for a pod that it would refuse", || get_desired_size() == 1);
    assert!(s.list_calls("DescribeAutoScalingGroups").len() - poll_count <= 4);
}

#[test]
fn the_command_line_honours_a_ca_bundle_and_a_proxy() {
    let s = Sandbox::start();
    // The API server serves as an endpoint with a private CA. It responds, though not as EC2 would.
    let kubeconfig: Value = serde_json::from_slice(&std::fs::read(&s.environment["KUBECONFIG"]).unwrap()).unwrap();
    let cluster = &kubeconfig["clusters"][0]["cluster"];
    let bundle = s.dir().join("bundle.pem");
    std::fs::write(&bundle, BASE64_STANDARD.decode(as_str(&cluster["certificate-authority-data"])).unwrap()).unwrap();
    let mut command = s.build_command(DOVETAIL);
    command.arg("catalog").env("AWS_ENDPOINT_URL", as_str(&cluster["server"]));
    let read_error = |command: &mut std::process::Command| String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(read_error(&mut command).contains("UnknownIssuer"));
    let with_bundle = read_error(command.env("AWS_CA_BUNDLE", &bundle));
    assert!(with_bundle.contains("DescribeInstanceTypes: Refused"), "{with_bundle}");

    let (proxy, server) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), as_str(&cluster["server"]).replace("https://", ""));
    let proxy_url = format!("http://{}", proxy.local_addr().unwrap());
    let (sender, requests) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for mut client in proxy.incoming().flatten() {
            let head = Vec::from_iter(
                BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
            );
            sender.send(head[0].clone()).unwrap();
            let upstream = TcpStream::connect(&server).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            for (from, to) in [(&client, &upstream), (&upstream, &client)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
    run_command(s.build_command(DOVETAIL).arg("pause").env("HTTPS_PROXY", proxy_url));
    assert!(requests.try_recv().unwrap().starts_with("CONNECT 127.0.0.1:"));
}
