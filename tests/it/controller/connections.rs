//! The probes, and connections to the API server that fail without an error.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::time::Duration;

use dovetail::sandbox::process::Port;
use serde_json::{Value, json};

use super::chaos::proxy::{ApiFault, FaultProxy};
use super::{apply_unconsolidated_pool, build_anti_affinity_workload};
use crate::harness::{Controller, DOVETAIL, Sandbox};

const TIMINGS: &str = "lease=4s,lease_deadline=3s,lease_renewal=500ms,request=3s,watch=2s,watch_margin=2s,replan=500ms";
const UNLIMITED: Duration = Duration::from_secs(3600);

/// Returns the HTTP status code of `GET path`, or `None` if there is no response.
fn get_status(address: IpAddr, port: &Port, path: &str) -> Option<u16> {
    let (mut stream, mut response) = (TcpStream::connect((address, port.number)).ok()?, String::new());
    stream.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").ok()?;
    stream.read_to_string(&mut response).ok()?;
    response.split(' ').nth(1)?.parse().ok()
}

fn get_lease(s: &Sandbox) -> Value {
    s.get("leases", "kube-system/karpenter-leader-election").unwrap_or_default()["spec"].take()
}

#[test]
fn the_probes_respond_on_both_address_families_before_aws_does() {
    let (s, port) = (Sandbox::with_flags(&["--bare"]), Port::reserve().unwrap());
    s.inject_fault(json!({"action": "DescribeInstanceTypes", "stall": "before"}));
    let mut command = s.build_command(DOVETAIL);
    command.arg("run").env("KUBECONFIG", s.get_controller_kubeconfig()).env_remove("BIND_ADDRESS");
    command.env("HEALTH_PROBE_PORT", port.number.to_string());
    let _controller = s.spawn_controller(command);
    s.wait_until_stalled("DescribeInstanceTypes");

    let mut addresses = vec![IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
    addresses.retain(|address| address.is_ipv4() || TcpListener::bind((*address, 0)).is_ok());
    for &address in &addresses {
        let statuses = ["/healthz", "/readyz"].map(|path| get_status(address, &port, path));
        assert_eq!(statuses, [Some(200), Some(503)], "on {address}");
    }
    s.clear_faults();
    for address in addresses {
        s.wait_until("readiness", || get_status(address, &port, "/readyz") == Some(200));
        assert_eq!(get_status(address, &port, "/healthz"), Some(200));
    }
}

#[test]
fn silent_failures_are_detected_and_a_leader_with_stale_watches_steps_down() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let (proxy, kubeconfig) = FaultProxy::start(&s, s.get_controller_kubeconfig());
    let start_replica = |kubeconfig: &std::path::Path| -> Controller {
        let kubeconfig = kubeconfig.to_str().unwrap();
        s.start_controller(&[
            ("KUBECONFIG", kubeconfig),
            ("DISABLE_LEADER_ELECTION", "false"),
            ("DOVETAIL_TIMINGS", TIMINGS),
        ])
    };
    let leader = start_replica(&kubeconfig);
    let wait_for_log = |text: &str| s.wait_until(text, || leader.read_log().contains(text));
    s.create_object(build_anti_affinity_workload("web", 1));
    s.wait_for_ready_pods("web", 1);

    proxy.inject_fault(ApiFault::HangingLeaseLists, UNLIMITED);
    for _ in 0..4 {
        let before = get_lease(&s);
        s.wait_until("a renewal without a list", || get_lease(&s)["renewTime"] != before["renewTime"]);
    }

    proxy.inject_fault(ApiFault::DroppedWatches, Duration::ZERO);
    s.scale_deployment("web", 2);
    s.wait_for_ready_pods("web", 2);
    wait_for_log("the connection went silent");

    proxy.inject_fault(ApiFault::TruncatedLists, Duration::from_secs(2));
    s.scale_deployment("web", 3);
    s.wait_for_ready_pods("web", 3);
    wait_for_log("a list timed out");

    let holder = get_lease(&s)["holderIdentity"].take();
    let _standby = start_replica(s.get_controller_kubeconfig());
    proxy.inject_fault(ApiFault::DroppedWatches, UNLIMITED);
    s.scale_deployment("web", 4);
    s.wait_for_ready_pods("web", 4);
    assert_ne!(get_lease(&s)["holderIdentity"], holder);
    assert_eq!(s.list_all_instances().len(), 4);
}
