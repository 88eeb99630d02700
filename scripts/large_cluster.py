"""Measures the controller on more nodes and pods than a small machine's control plane can hold.

Run it with the `env` of `dovetail sandbox --no-controller` sourced. A proxy on loopback adds copies of one real claim,
Node and pod to each list that the controller asks for. All else reaches the real API server.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, ClassVar, override
from urllib.error import HTTPError
from urllib.parse import parse_qs, urlsplit
from urllib.request import Request, urlopen

PAGE = 500
PODS_PER_NODE = 20
PODS_PER_WORKLOAD = 50
COPY = "copy-"


def kubectl(*words: str, given: Any = None) -> str:
    return subprocess.check_output(["kubectl", *words], input=given and json.dumps(given), text=True)


def objects(kind: str) -> list[Any]:
    return list(json.loads(kubectl("get", kind, "-o", "json", "--show-managed-fields"))["items"])


def until(done: Callable[[], object]) -> float:
    started = time.monotonic()
    while not done():
        if time.monotonic() - started > 300:
            raise TimeoutError
        time.sleep(0.02)
    return round(time.monotonic() - started, 2)


def deployment(name: str, cpu: str) -> dict[str, Any]:
    volumes = [f"config-{n}" for n in range(4)]
    container = {
        "name": "app",
        "image": "example.com/team/app:1.2.3",
        "resources": {"requests": {"cpu": cpu, "memory": "512Mi"}},
        "env": [{"name": f"SETTING_{n}", "value": "x" * 40} for n in range(20)],
        "volumeMounts": [{"name": volume, "mountPath": f"/etc/{volume}"} for volume in volumes],
    }
    spec = {"containers": [container], "volumes": [{"name": v, "configMap": {"name": v}} for v in volumes]}
    labels = {"app": name}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    }


class Copies:
    """The JSON of the nth copy of each kind, and how many there are."""

    def __init__(self, nodes: int) -> None:
        claim, node, pod = objects("nodeclaims")[0], objects("nodes")[0], objects("pods")[0]
        node["status"]["images"] = [{"names": [f"example.com/{n}@sha256:{n:064}"], "sizeBytes": n} for n in range(50)]
        self.names = [claim["metadata"]["name"], node["metadata"]["name"], claim["status"]["providerID"].split("/")[-1]]
        del pod["spec"]["nodeSelector"]
        self.texts = {"nodeclaims": json.dumps(claim), "nodes": json.dumps(node), "pods": json.dumps(pod)}
        self.counts = {"nodeclaims": nodes, "nodes": nodes, "pods": nodes * PODS_PER_NODE}
        self.pod = pod["metadata"]["name"]

    def nth(self, kind: str, n: int) -> str:
        machine, text = n % self.counts["nodes"], self.texts[kind]
        for name, copy in zip(
            self.names, [f"{COPY}{machine}", f"{COPY}node-{machine}", f"i-f{machine:016x}"], strict=True
        ):
            text = text.replace(name, copy)
        workload = n // PODS_PER_WORKLOAD
        text = text.replace(self.pod, f"{COPY}{n}").replace("model", f"app{workload}")
        return text.replace('"201m"', f'"{100 + workload * 37 % 400}m"')


class Proxy(BaseHTTPRequestHandler):
    upstream: str
    copies: Copies
    watches: ClassVar[list[Proxy]] = []
    lists_served = 0

    def relay(self) -> None:
        url = urlsplit(self.path)
        kind, query = url.path.rsplit("/", 1)[-1], parse_qs(url.query)
        if COPY in url.path:
            return self.answer(503, b"")
        if self.command == "GET" and kind in self.copies.counts and "limit" in query:
            start, count = int(query.get("continue", ["0"])[0]), self.copies.counts[kind]
            if start < count:
                items = ",".join(self.copies.nth(kind, n) for n in range(start, min(start + PAGE, count)))
                metadata = json.dumps({"continue": str(start + PAGE), "resourceVersion": "1"})
                return self.answer(200, f'{{"metadata": {metadata}, "items": [{items}]}}'.encode())
            self.path = url.path
            Proxy.lists_served += kind == "pods"
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: self.headers[name] for name in ["Content-Type", "Accept"] if name in self.headers}
        try:
            reply = urlopen(Request(self.upstream + self.path, body or None, headers, method=self.command))
        except HTTPError as refusal:
            return self.answer(refusal.code, refusal.read())
        if "watch" in query and kind in self.copies.counts:
            self.watches.append(self)
        self.answer(reply.status, b"")
        for line in reply:
            self.wfile.write(line)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    @classmethod
    def expire_watches(cls) -> None:
        gone = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "status": "Failure"}}
        for watch in list(cls.watches):
            watch.wfile.write(json.dumps(gone).encode() + b"\n")

    @override
    def log_message(self, format: str, *args: Any) -> None:
        pass


def report(phase: str, pid: int, **figures: float) -> None:
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) // 1024
    print(json.dumps({"phase": phase, **figures, "peakMiB": peak}), flush=True)


def make_models(binary: str) -> None:
    kubectl("apply", "-f", "examples/default.yaml")
    types = {"key": "node.kubernetes.io/instance-type", "operator": "Exists"}
    pool = {"limits": None, "disruption": {"consolidateAfter": "0s"}, "template": {"spec": {"requirements": [types]}}}
    kubectl("patch", "nodepool", "default", "--type=merge", "-p", json.dumps({"spec": pool}))
    kubectl("annotate", "namespace", "kube-system", "dovetail.sh/paused=copies cannot be drained")
    model = deployment("model", "201m")
    model["spec"]["template"]["spec"]["nodeSelector"] = {types["key"]: "m5.2xlarge"}
    kubectl("apply", "-f", "-", given=model)
    with subprocess.Popen([binary, "run", "--disable-leader-election"], stdout=subprocess.DEVNULL) as controller:
        until(lambda: "Consolidatable" in str(claims := objects("nodeclaims")) and "aws/tagged" in str(claims))
        controller.terminate()


def serve(name: str, log: Path) -> float:
    before = log.read_text().count("created a claim")
    kubectl("apply", "-f", "-", given=deployment(name, "12"))
    return until(lambda: log.read_text().count("created a claim") > before)


def measure(controller: subprocess.Popen[bytes], log: Path, metrics: str) -> None:
    report("list", controller.pid, seconds=until(lambda: "read the cluster" in log.read_text()))
    time.sleep(30)
    report("settled", controller.pid)
    for n in range(3):
        report("new pod", controller.pid, secondsToClaim=serve(f"new-{n}", log))
        time.sleep(3)
    Proxy.expire_watches()
    report("relist", controller.pid, seconds=until(lambda: Proxy.lists_served > 1))
    started, text = time.monotonic(), urlopen(metrics).read().decode()
    scrape = round(time.monotonic() - started, 2)
    total, passes = (
        float(re.findall(rf'reconcile_time_seconds_{part}{{controller="forecast"}} (\S+)', text)[0])
        for part in ["sum", "count"]
    )
    saving = float(re.findall(r"\ndovetail_saving_available_dollars\S* (\S+)", text)[0])
    report("scrape", controller.pid, seconds=scrape, secondsToConsolidate=round(total / passes, 2), saving=saving)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--nodes", type=int, default=5000)
    args = parser.parse_args()
    make_models(args.binary)
    Proxy.copies = Copies(args.nodes)
    print(json.dumps({f"{kind}Bytes": len(text) for kind, text in Proxy.copies.texts.items()}))
    server = ThreadingHTTPServer(("127.0.0.1", 0), Proxy)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(["kubectl", "proxy", "--port=0"], stdout=subprocess.PIPE, text=True) as upstream,
    ):
        Proxy.upstream = "http://" + next(iter(upstream.stdout or [""])).split()[-1]
        config, log = Path(folder, "kubeconfig"), Path(folder, "log")
        clusters = [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}]
        contexts = [{"name": "a", "context": {"cluster": "a"}}]
        config.write_text(json.dumps({"current-context": "a", "clusters": clusters, "contexts": contexts}))
        variables = os.environ | {"KUBECONFIG": str(config), "METRICS_PORT": str(port)}
        controller = subprocess.Popen([args.binary, "run"], env=variables, stdout=log.open("w"))
        try:
            measure(controller, log, f"http://127.0.0.1:{port}/metrics")
        finally:
            controller.kill()
            upstream.terminate()


if __name__ == "__main__":
    main()
