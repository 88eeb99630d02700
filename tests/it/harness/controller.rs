//! Runs the controller binary with only the permissions that the chart grants.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::OnceLock;

use dovetail::sandbox::process::Process;
use serde_json::{Value, json};

use super::{DOVETAIL, Sandbox, Signal, run_command, wait_for_value};

/// A controller process, killed on drop. The test then fails if its log shows an RBAC denial or a panic.
pub struct Controller {
    command: Command,
    process: Option<Process>,
    log: PathBuf,
    denials_expected: bool,
}

impl Sandbox {
    /// Starts `dovetail run` with the additional environment `variables`. Leader election is disabled unless they
    /// enable it.
    pub fn start_controller(&self, variables: &[(&str, &str)]) -> Controller {
        self.start_controller_with(&["run"], variables)
    }

    pub fn start_controller_with(&self, arguments: &[&str], variables: &[(&str, &str)]) -> Controller {
        let mut command = self.build_command(DOVETAIL);
        command
            .args(arguments)
            .env("KUBECONFIG", self.get_controller_kubeconfig())
            .env("DISABLE_LEADER_ELECTION", "true");
        command.envs(variables.iter().copied());
        self.spawn_controller(command)
    }

    /// Returns the kubeconfig of the chart's ServiceAccount, installing the chart's RBAC objects on first use.
    pub fn get_controller_kubeconfig(&self) -> &Path {
        self.controller_kubeconfig.get_or_init(|| {
            self.install_rbac();
            self.create_kubeconfig("kube-system", "dovetail")
        })
    }

    /// Spawns `command` as a controller with its own log file.
    pub fn spawn_controller(&self, command: Command) -> Controller {
        let mut logs = self.logs.lock().unwrap();
        let log = self.dir().join(format!("controller-{}.log", logs.len()));
        logs.push(log.clone());
        let mut controller = Controller { command, process: None, log, denials_expected: false };
        controller.restart();
        controller
    }

    /// Writes a kubeconfig with a real token for `service_account`, and returns its path.
    pub fn create_kubeconfig(&self, namespace: &str, service_account: &str) -> PathBuf {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token");
        let token_request =
            self.block_on(self.api.post(&path, &json!({"spec": {"expirationSeconds": 86_400}}))).unwrap();
        let mut config: Value =
            serde_json::from_slice(&std::fs::read(&self.environment["KUBECONFIG"]).unwrap()).unwrap();
        config["users"][0]["user"]["token"] = token_request["status"]["token"].clone();
        config["contexts"][0]["context"]["namespace"] = namespace.into();
        let file = self.dir().join(format!("kubeconfig-{namespace}-{service_account}"));
        std::fs::write(&file, config.to_string()).unwrap();
        file
    }

    fn install_rbac(&self) {
        static RENDERED: OnceLock<String> = OnceLock::new();
        let template = "template dovetail charts/dovetail --namespace kube-system --show-only templates/rbac.yaml \
            --set settings.clusterName=sandbox,controller.image.repository=dovetail,crds.install=never,surge=true \
            --set nodeGroups.args={--nodes}";
        self.apply_yaml(
            RENDERED.get_or_init(|| run_command(self.build_command("helm").args(template.split_whitespace()))),
        );
        // The authorizer receives role bindings through a watch, so they take effect asynchronously.
        for (verb, group, resource) in
            [("list", "", "nodes"), ("create", "coordination.k8s.io", "leases"), ("get", "", "services")]
        {
            let review = json!({"spec": {"user": "system:serviceaccount:kube-system:dovetail", "resourceAttributes":
                {"namespace": "kube-system", "verb": verb, "group": group, "resource": resource, "name": "kube-dns"}}});
            let review_access =
                || self.block_on(self.api.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review));
            self.wait_until("the chart's roles to apply", || review_access().unwrap()["status"]["allowed"] == true);
        }
    }
}

impl Controller {
    /// Kills the process with SIGKILL.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills the process if it is running, and starts it again with the same environment and log file.
    pub fn restart(&mut self) {
        self.kill();
        self.process = Some(Process::spawn(&mut self.command, &self.log).unwrap());
    }

    pub fn send_signal(&mut self, signal: Signal) {
        self.process.as_mut().unwrap().send_signal(signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(|process| process.poll_exit_status().unwrap().is_none())
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for_value("the controller to exit", || self.process.as_mut().unwrap().poll_exit_status().unwrap())
    }

    pub fn read_log(&self) -> String {
        read_log_file(&self.log)
    }

    /// Disables the check for RBAC denials, for a test that revokes a permission on purpose.
    pub fn expect_rbac_denials(&mut self) {
        self.denials_expected = true;
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        self.kill();
        let is_denial = |line: &str| !self.denials_expected && line.contains("is forbidden: User");
        if let Some(line) = self.read_log().lines().find(|line| is_denial(line) || line.contains("panicked at")) {
            assert!(std::thread::panicking(), "the controller was refused a right, or panicked: {line}");
        }
    }
}

fn read_log_file(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}
