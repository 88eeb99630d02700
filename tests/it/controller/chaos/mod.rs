//! Two replicas serve changing workloads while faults are injected into them, the control plane, AWS and the nodes.
//!
//! `DOVETAIL_TEST_SEED` selects the faults, and `DOVETAIL_TEST_STEPS` sets their number.

pub mod invariants;
pub mod proxy;
mod timeline;
mod workloads;

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use dovetail::sandbox::CONTROLLER_MANAGER_FLAGS;
use dovetail::sandbox::process::Process;
use serde_json::{Value, json};

use self::invariants::InvariantChecker;
use self::proxy::{ApiFault, FaultProxy};
use self::timeline::{FaultLog, get_now_ms};
use self::workloads::{BLOCKING_APPS, BUDGETED_APPS, BUDGETED_REPLICAS, INITIAL_REPLICAS, SCALED_APPS};
use super::{has_disrupted_taint, is_deleting, is_held, read_env_number};
use crate::harness::{Controller, Sandbox, Signal, as_str, get_name, is_ready};
use crate::planning::objects::JsonMerge;

const CPU_LIMIT: i64 = 56;
const BUDGET: usize = 2;
const TIMINGS: &str = "lease=3s,lease_deadline=2s,lease_renewal=400ms,request=5s,watch=3s,watch_margin=2s,launch=15s,\
    registration=8s,initialization=8s,scheduler=4s,stable_pod=2s,back_off=1s,replan=1s,quiet=2s,move_retry=5s,\
    hold_stall_timeout=3s,drain_minimum=0s,unavailable=5s,eviction_retry=500ms,termination_poll=300ms,aws_lag=4s,\
    collect=1s,orphan_age=2s";
/// The time to detect a dropped connection: the timing `request`, or `watch` plus `watch_margin`.
const DETECTION_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    Pause,
    Api(ApiFault),
    ControllerManagerLag,
    AwsError,
    Capacity,
    Instance(&'static str),
    DeleteClaim { removes_finalizer: bool },
}

/// A run injects these in random order, and reshuffles them after each pass.
const FAULTS: [Fault; 20] = [
    Fault::Kill,
    Fault::Pause,
    Fault::Api(ApiFault::Outage),
    Fault::Api(ApiFault::Throttling),
    Fault::Api(ApiFault::LostReplies),
    Fault::Api(ApiFault::ExpiredWatches),
    Fault::Api(ApiFault::DroppedConnections),
    Fault::ControllerManagerLag,
    Fault::ControllerManagerLag,
    Fault::AwsError,
    Fault::AwsError,
    Fault::AwsError,
    Fault::Capacity,
    Fault::Capacity,
    Fault::Instance("freeze"),
    Fault::Instance("terminate"),
    Fault::Instance("spot-warning"),
    Fault::DeleteClaim { removes_finalizer: false },
    Fault::DeleteClaim { removes_finalizer: false },
    Fault::DeleteClaim { removes_finalizer: true },
];

struct ChaosRun<'a> {
    s: &'a Sandbox,
    proxy: Arc<FaultProxy>,
    controller_manager_proxy: Arc<FaultProxy>,
    replicas: [Controller; 2],
    /// Another cluster's instance.
    foreign_instance: String,
    log: FaultLog,
}

#[test]
fn nothing_is_leaked_or_wrongly_deleted_under_faults() {
    let (s, seed, started) =
        (Sandbox::with_flags(&["--audit", "--bare"]), read_env_number("DOVETAIL_TEST_SEED", 1), Instant::now());
    let (controller_manager_proxy, _controller_manager) = start_controller_manager(&s);
    let checker = InvariantChecker::start(&s);
    workloads::create_capacity(&s);
    workloads::create_workloads(&s);
    if seed % 2 == 1 {
        workloads::add_policies(&s);
    }
    let mut run = ChaosRun::start(&s, controller_manager_proxy);
    let check = |run: &ChaosRun, phase: &str| {
        println!("seed {seed}: {phase} after {:.0?}", started.elapsed());
        assert_eq!(checker.find_violations(&s, &run.log, &run.foreign_instance), [""; 0], "seed {seed}");
    };
    thread::scope(|scope| {
        // The operator stops when the sender is dropped, by a panic too.
        let ((_sender, stopped), s) = (mpsc::channel::<()>(), &s);
        scope.spawn(move || {
            let mut next_index = 0;
            while stopped.recv_timeout(Duration::from_millis(500)) == Err(RecvTimeoutError::Timeout) {
                workloads::reconcile_operated_pods(s, &mut next_index);
            }
        });
        BUDGETED_APPS.iter().for_each(|app| drop(s.wait_for_ready_pods(app, BUDGETED_REPLICAS)));
        s.wait_for_ready_pods("grouped", INITIAL_REPLICAS);
        check(&run, "started");
        run.inject_faults(seed, read_env_number("DOVETAIL_TEST_STEPS", FAULTS.len() as u64));
        check(&run, "injected the faults");
        run.wait_for_recovery();
        check(&run, "recovered");
    });
    run.tear_down();
    check(&run, "removed everything");
}

/// Starts kube-controller-manager behind a proxy that can delay its watch of Nodes.
pub(super) fn start_controller_manager(s: &Sandbox) -> (Arc<FaultProxy>, Process) {
    let (proxy, kubeconfig) = FaultProxy::start(s, Path::new(&s.environment["KUBECONFIG"]));
    let mut command = s.build_command("kube-controller-manager");
    command.args(CONTROLLER_MANAGER_FLAGS.split_whitespace()).arg("--kubeconfig").arg(kubeconfig).env("GOGC", "300");
    (proxy, Process::spawn(&mut command, &s.dir().join("kube-controller-manager.log")).unwrap())
}

impl<'a> ChaosRun<'a> {
    fn start(s: &'a Sandbox, controller_manager_proxy: Arc<FaultProxy>) -> Self {
        let tags = json!({"karpenter.sh/nodepool": "default", "karpenter.k8s.aws/ec2nodeclass": "default",
            "eks:eks-cluster-name": "other", "kubernetes.io/cluster/other": "owned"});
        let foreign_instance =
            s.launch_instance(json!({"instanceType": "m5.large", "tags": tags, "ageSeconds": 600, "neverJoin": true}));
        let (proxy, kubeconfig) = FaultProxy::start(s, s.get_controller_kubeconfig());
        let variables = [
            ("KUBECONFIG", kubeconfig.to_str().unwrap()),
            ("DISABLE_LEADER_ELECTION", "false"),
            ("DOVETAIL_TIMINGS", TIMINGS),
            ("FEATURE_GATES", "CapacityBuffer=true"),
            ("SURGE", "true"),
        ];
        let arguments = Vec::from_iter(["run"].into_iter().chain(workloads::GROUP_FLAGS.split_whitespace()));
        let replicas = [(); 2].map(|()| s.start_controller_with(&arguments, &variables));
        let demand = SCALED_APPS.len() * INITIAL_REPLICAS + BUDGETED_APPS.len() * BUDGETED_REPLICAS;
        Self {
            s,
            proxy,
            controller_manager_proxy,
            replicas,
            foreign_instance,
            log: FaultLog { demand, ..FaultLog::default() },
        }
    }

    fn inject_faults(&mut self, seed: u64, step_count: u64) {
        let (mut rng, mut faults) = (fastrand::Rng::with_seed(seed), FAULTS);
        let mut sizes = [INITIAL_REPLICAS; SCALED_APPS.len()];
        for step in 0..step_count as usize {
            if step % faults.len() == 0 {
                rng.shuffle(&mut faults);
            }
            let index = rng.usize(..SCALED_APPS.len());
            let size = rng.usize(..=SCALED_APPS[index].1);
            self.s.scale_deployment(SCALED_APPS[index].0, size);
            self.log.demand += size.saturating_sub(std::mem::replace(&mut sizes[index], size));
            if step % 5 == 0 {
                workloads::create_job(self.s, &format!("job-{step}"));
                self.log.demand += 1;
            }
            // Every step consumes the same amount of `rng`, so that a seed gives the same faults regardless of the
            // cluster's state.
            let (fault, time) = (faults[step % faults.len()], jiff::Timestamp::now());
            println!("{time:.3} seed {seed}, step {step}: {fault:?} {}", self.inject_fault(fault, rng.fork()));
            sleep(Duration::from_millis(rng.u64(800..2400)));
            self.restart_exited_replicas();
        }
    }

    /// Returns the fault's details.
    fn inject_fault(&mut self, fault: Fault, mut rng: fastrand::Rng) -> String {
        let (s, now, duration) = (self.s, get_now_ms(), Duration::from_millis(rng.u64(500..3500)));
        match fault {
            Fault::Kill => self.replicas[rng.usize(..2)].restart(),
            Fault::Pause => {
                let replica = &mut self.replicas[rng.usize(..2)];
                replica.send_signal(Signal::STOP);
                sleep(duration);
                replica.send_signal(Signal::CONT);
            }
            Fault::Api(api_fault) => {
                self.proxy.inject_fault(api_fault, duration);
                let detection_time =
                    if api_fault == ApiFault::DroppedConnections { DETECTION_TIME } else { Duration::ZERO };
                self.log.api_faults.push(now..now + (duration + detection_time).as_millis() as i64);
            }
            Fault::ControllerManagerLag => {
                self.controller_manager_proxy.inject_fault(ApiFault::LaggingNodeWatch, duration)
            }
            Fault::AwsError => {
                let action = rng.choice(["CreateFleet", "DescribeInstances", "TerminateInstances", "*"]).unwrap();
                let error = rng.choice([
                    json!({"action": action, "error": "RequestLimitExceeded"}),
                    json!({"action": action, "error": "InternalError"}),
                    json!({"action": action, "error": "InternalError", "takesEffect": true}),
                    json!({"action": "DescribeInstances", "empty": true}),
                ]);
                let error = error.unwrap().with(json!({"times": rng.u64(1..6)}));
                s.inject_fault(error.clone());
                return error.to_string();
            }
            Fault::Capacity => {
                let change = rng.choice([
                    json!({"noCapacity": [{"zone": "us-east-1a"}]}),
                    json!({"noCapacity": [{"instanceType": "c5.large"}]}),
                    json!({"noCapacity": [{"capacityType": "spot"}]}),
                    json!({"visibilitySeconds": 2}),
                    json!({"neverJoin": true}),
                ]);
                let change = build_healthy_world().with(change.unwrap());
                s.patch_world(change.clone());
                self.log.capacity_faults.push(now..i64::MAX);
                return change.to_string();
            }
            Fault::Instance(event) => return self.send_instance_event(event, rng),
            Fault::DeleteClaim { removes_finalizer } => {
                let Some(claim) = rng.choice(s.list_objects("nodeclaims")) else { return "of no claim".into() };
                if removes_finalizer {
                    s.try_patch_object("nodeclaims", get_name(&claim), json!({"metadata": {"finalizers": null}}));
                    self.log.spot_warnings.remove(as_str(&claim["status"]["nodeName"]));
                }
                s.delete_object("nodeclaims", get_name(&claim));
                self.log.demand += 1;
                return get_name(&claim).into();
            }
        }
        format!("for {duration:?}")
    }

    fn send_instance_event(&mut self, event: &str, mut rng: fastrand::Rng) -> String {
        let (is_warning, claims, mut instances) =
            (event == "spot-warning", self.s.list_objects("nodeclaims"), self.s.list_instances());
        instances.retain(|instance| {
            instance["id"] != *self.foreign_instance && (!is_warning || instance["capacityType"] == "spot")
        });
        rng.shuffle(&mut instances);
        instances.truncate(if is_warning { 4 } else { 1 });
        for instance in &instances {
            let node = as_str(&instance["nodeName"]);
            self.log.faulted_nodes.insert(node.into());
            self.log.demand += 1;
            if is_warning && claims.iter().any(|claim| claim["status"]["nodeName"] == node) {
                self.log.spot_warnings.entry(node.into()).or_insert(get_now_ms());
            }
            self.s.try_send_instance_event(as_str(&instance["id"]), event);
        }
        format!("of {:?}", Vec::from_iter(instances.iter().map(|instance| as_str(&instance["nodeName"]))))
    }

    /// A replica that starts during an outage exits. This restarts it, as its kubelet would.
    fn restart_exited_replicas(&mut self) {
        let exited = self.replicas.iter_mut().filter_map(|replica| (!replica.is_running()).then_some(replica));
        exited.for_each(Controller::restart);
    }

    /// Removes the finalizers of terminating `clinging` pods. Returns every pod except the DaemonSet's.
    fn remove_stuck_finalizers(&self) -> Vec<Value> {
        let pods = self.s.list_by_selector("pods", "app!=agent");
        for pod in pods.iter().filter(|pod| is_deleting(pod) && pod["metadata"]["labels"]["app"] == "clinging") {
            self.s.try_patch_object("pods", get_name(pod), json!({"metadata": {"finalizers": null}}));
        }
        pods
    }

    /// Clears the faults and waits until every pod is Ready.
    fn wait_for_recovery(&mut self) {
        let (s, now) = (self.s, get_now_ms());
        s.clear_faults();
        s.patch_world(build_healthy_world());
        self.log.capacity_faults.iter_mut().for_each(|fault| fault.end = now);
        self.log.faults_ended = Some(now);
        let replica_count: u64 =
            s.list_objects("deployments").iter().map(|app| app["spec"]["replicas"].as_u64().unwrap()).sum();
        let expected_count = replica_count as usize + 2 * BUDGETED_REPLICAS;
        s.wait_until("every pod to run, and every node that stays to be open", || {
            self.restart_exited_replicas();
            let mut pods = self.remove_stuck_finalizers();
            pods.retain(|pod| !["Succeeded", "Failed"].contains(&as_str(&pod["status"]["phase"])));
            let has_pod = |node: &str, is_blocking: bool| {
                let on_node = pods.iter().filter(|pod| pod["spec"]["nodeName"] == node && !is_deleting(pod));
                on_node
                    .map(|pod| as_str(&pod["metadata"]["labels"]["app"]))
                    .any(|app| BLOCKING_APPS.contains(&app) == is_blocking)
            };
            // An instance with a spot warning is terminated only once drained, so that the checker can measure the
            // drain.
            let mut faulted = s.list_instances();
            faulted.retain(|instance| self.log.faulted_nodes.contains(as_str(&instance["nodeName"])));
            for instance in &faulted {
                let node = as_str(&instance["nodeName"]);
                if !(self.log.spot_warnings.contains_key(node) && has_pod(node, false)) {
                    s.try_send_instance_event(as_str(&instance["id"]), "terminate");
                }
            }
            let is_schedulable = |node: &Value| is_ready(node) && !is_held(node) && !has_disrupted_taint(node);
            faulted.is_empty()
                && pods.len() == expected_count
                && pods.iter().all(|pod| is_ready(pod) && pod["metadata"]["labels"]["app"] != "job")
                && s.list_objects("nodes").iter().all(|node| is_schedulable(node) || has_pod(get_name(node), true))
        });
    }

    /// Deletes the workloads, the pool and the class, and asserts that none of their resources leak.
    fn tear_down(&mut self) {
        let s = self.s;
        self.log.teardown_started = Some(get_now_ms());
        workloads::delete_workloads(s);
        s.delete_object("nodepools", "default");
        s.delete_object("ec2nodeclasses", "default");
        s.wait_until("only the other cluster's instance to be left", || {
            self.restart_exited_replicas();
            self.remove_stuck_finalizers();
            s.list_instances().len() == 1
                && ["nodes", "nodeclaims", "ec2nodeclasses"].iter().all(|kind| s.list_objects(kind).is_empty())
        });
        assert_eq!(s.get_cloud_state("/templates"), json!({}));
        assert!(
            s.get_cloud_state("/profiles").as_object().unwrap().keys().eq(["KarpenterNodeInstanceProfile-sandbox"])
        );
    }
}

fn build_healthy_world() -> Value {
    json!({"noCapacity": [], "visibilitySeconds": 0.3, "neverJoin": false})
}
