use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{apply_unconsolidated_pool, list_api_writes};
use crate::harness::{Controller, Sandbox, Signal, as_str, is_ready};

const LEASE: &str = "kube-system/karpenter-leader-election";

fn start_replica(s: &Sandbox, timings: &str) -> Controller {
    s.start_controller(&[("DISABLE_LEADER_ELECTION", "false"), ("DOVETAIL_TIMINGS", timings)])
}

fn wait_for_log(s: &Sandbox, controller: &Controller, substring: &str) {
    s.wait_until(substring, || controller.read_log().contains(substring));
}

/// A request that a new leader has begun when it is suspended or killed would reach AWS later, as if from a standby.
fn wait_until_aws_writes_stop(s: &Sandbox) {
    s.wait_until("the leader's first AWS writes to arrive", || {
        let write_count = s.list_aws_writes().len();
        std::thread::sleep(std::time::Duration::from_secs(1));
        s.list_aws_writes().len() == write_count
    });
}

#[test]
fn only_the_leader_writes_and_shadow_mode_never_does() {
    let s = Sandbox::with_flags(&["--audit"]);
    apply_unconsolidated_pool(&s);

    // Simulate a Karpenter that holds the lease in another namespace.
    let renewed = format!("{:.6}", Timestamp::now() - SignedDuration::from_secs(1));
    s.create_object(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "metadata": {"name": "karpenter-leader-election", "namespace": "default"},
        "spec": {"holderIdentity": "karpenter-1", "leaseDurationSeconds": 3600, "renewTime": renewed}}));
    // This replica's lease cannot expire during the test; it can only be released.
    let mut first = start_replica(&s, "lease=1h,lease_deadline=30m,lease_renewal=1s");
    wait_for_log(&s, &first, "another autoscaler holds the lease default/karpenter-leader-election");
    assert_eq!(list_api_writes(&s), [""; 0]);
    s.delete_object("leases", "karpenter-leader-election");
    s.wait_until("the pool to be Ready", || is_ready(&s.get("nodepools", "default").unwrap()));

    let mut second = start_replica(&s, "lease=4s,lease_deadline=3s,lease_renewal=500ms");
    wait_for_log(&s, &second, "standing by");
    first.send_signal(Signal::TERM);
    assert!(first.wait_for_exit().success());
    wait_for_log(&s, &second, "leading");
    wait_until_aws_writes_stop(&s);

    // The suspended leader resumes with pending pods that no other replica can serve, because the new leader has been
    // killed.
    second.send_signal(Signal::STOP);
    let mut third = start_replica(&s, "lease=1h,lease_deadline=30m,lease_renewal=1s");
    wait_for_log(&s, &third, "leading");
    wait_until_aws_writes_stop(&s);
    third.kill();
    let holder = s.get("leases", LEASE).unwrap()["spec"]["holderIdentity"].clone();
    s.create_deployment("web", 2, "1", "1Gi");
    s.wait_until("the pods to be unschedulable", || s.list_events("FailedScheduling").len() >= 2);
    let count_non_lease_writes = || list_api_writes(&s).into_iter().filter(|write| !write.contains("/leases/")).count();
    let shadow = s.start_controller_with(&["run", "--shadow"], &[("DISABLE_LEADER_ELECTION", "false")]);
    let before = (count_non_lease_writes(), s.list_aws_writes());
    second.send_signal(Signal::CONT);
    wait_for_log(&s, &second, &format!("standing by: {}", as_str(&holder)));
    wait_for_log(&s, &shadow, "would launch");
    s.assert_stable_for(2, "nothing is written", || count_non_lease_writes() == before.0);
    assert_eq!(s.list_aws_writes(), before.1);
    assert_eq!(s.get("leases", LEASE).unwrap()["spec"]["holderIdentity"], holder);

    s.delete_object("leases", LEASE);
    s.wait_for_ready_pods("web", 2);
}
