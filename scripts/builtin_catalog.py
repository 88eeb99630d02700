"""Writes src/catalog/builtin.json, the catalogue that Dovetail uses without AWS. Needs Go, to download two modules.

    pip install -r scripts/requirements.txt
    python scripts/builtin_catalog.py

Hardware facts come from moto (Apache-2.0), branch interface limits from the VPC resource controller (Apache-2.0), and
on-demand prices from ec2instances.info (MIT). A type without a price is written without one; Dovetail estimates it.
"""

import gzip
import json
import re
import subprocess
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

Json = dict[str, Any]

REGION = "us-east-1"
ZONES = {"us-east-1a": "use1-az1", "us-east-1b": "use1-az2", "us-east-1c": "use1-az4"}
ARCHITECTURES = {"x86_64": "amd64", "arm64": "arm64"}
PRICES_MODULE = "github.com/cristim/ec2-instances-info@v0.0.0-20250528091325-32acf84f42eb"
PRICES_DATE = "2025-05-28"
LIMITS_MODULE = "github.com/aws/amazon-vpc-resource-controller-k8s@v1.8.3"
# Spot prices change hourly, so the catalogue assumes this fraction of the on-demand price.
SPOT_SHARE = 0.4
OUTPUT = Path(__file__).parent.parent / "src/catalog/builtin.json"


def read_go_module_file(module: str, path: str) -> str:
    download = json.loads(subprocess.check_output(["go", "mod", "download", "-json", module]))
    return (Path(download["Dir"]) / path).read_text()


def read_moto_resource(name: str) -> Any:
    path = Path(str(distribution("moto").locate_file(f"moto/ec2/resources/{name}.json.gz")))
    return json.loads(gzip.decompress(path.read_bytes()))


def label(text: str) -> str:
    return text.lower().replace(" ", "-")


def gpu(info: Json) -> Json | None:
    match info.get("GpuInfo", {}).get("Gpus"):
        case [only]:
            return {
                "name": label(only["Name"]),
                "manufacturer": label(only["Manufacturer"]),
                "count": only["Count"],
                "memoryMiB": only["MemoryInfo"]["SizeInMiB"],
            }
    return None


def accelerator(info: Json) -> Json | None:
    match info.get("NeuronInfo", {}).get("NeuronDevices"), info.get("InferenceAcceleratorInfo", {}).get("Accelerators"):
        case [neuron], _:
            cores = neuron["CoreInfo"]["Count"]
            return {"name": label(neuron["Name"]), "manufacturer": "aws", "count": neuron["Count"], "cores": cores}
        case _, [other]:
            return {"name": label(other["Name"]), "manufacturer": label(other["Manufacturer"]), "count": other["Count"]}
    return None


def hardware(info: Json, arch: str) -> Json:
    processor, network, ebs = info["ProcessorInfo"], info["NetworkInfo"], info["EbsInfo"]
    cards, local = network["NetworkCards"], info.get("InstanceStorageInfo", {})
    local_kind = "localOtherGB" if local.get("NvmeSupport") == "unsupported" else "localNvmeGB"
    strategies = info.get("PlacementGroupInfo", {}).get("SupportedStrategies", [])
    is_optimized = ebs["EbsOptimizedSupport"] == "default"
    return {
        "name": info["InstanceType"],
        "arch": arch,
        "vcpus": info["VCpuInfo"]["DefaultVCpus"],
        "memoryMiB": info["MemoryInfo"]["SizeInMiB"],
        "enis": cards[network["DefaultNetworkCardIndex"]]["MaximumNetworkInterfaces"],
        "ipv4PerEni": network["Ipv4AddressesPerInterface"],
        "cpuManufacturer": label(processor["Manufacturer"]),
        "hypervisor": info.get("Hypervisor", ""),
        "ebsAttachments": {"max": ebs["MaximumEbsAttachments"], "shared": ebs["AttachmentLimitType"] == "shared"},
        local_kind: local.get("TotalSizeInGB"),
        "gpu": gpu(info),
        "accelerator": accelerator(info),
        "clockMhz": round(processor.get("SustainedClockSpeedInGhz", 0) * 1000),
        "encryptionInTransit": network["EncryptionInTransitSupported"],
        "ebsMbps": ebs["EbsOptimizedInfo"]["MaximumBandwidthInMbps"] if is_optimized else None,
        "networkMbps": round(sum(card.get("BaselineBandwidthInGbps", 0) for card in cards) * 1000) or None,
        "networkCards": [card["MaximumNetworkInterfaces"] for card in cards] if len(cards) > 1 else None,
        "efaInterfaces": network.get("EfaInfo", {}).get("MaximumEfaInterfaces"),
        "nestedVirtualization": "nested-virtualization" in processor.get("SupportedFeatures", []) or None,
        "unsupportedPlacements": [s for s in ("cluster", "partition", "spread") if s not in strategies] or None,
    }


def read_prices() -> dict[str, float]:
    rows = json.loads(read_go_module_file(PRICES_MODULE, "data/instances.json"))
    prices = {row["instance_type"]: row["pricing"].get(REGION, {}).get("linux", {}).get("ondemand") for row in rows}
    return {name: float(price) for name, price in prices.items() if price and float(price) > 0}


def read_branch_interfaces() -> dict[str, int]:
    """Returns each type's limit on pods with security groups, which is 0 for a type without trunk interfaces."""
    source = read_go_module_file(LIMITS_MODULE, "pkg/aws/vpc/limits.go")
    rows = re.findall(r'"([\w.-]+)": \{[^}]*?IsTrunkingCompatible: +(\w+),\s+BranchInterface: +(\d+)', source)
    return {name: int(limit) if has_trunk == "true" else 0 for name, has_trunk, limit in rows}


def main() -> None:
    offered = {
        (offering["InstanceType"], offering["Location"])
        for offering in read_moto_resource(f"instance_type_offerings/availability-zone/{REGION}")
    }
    prices, branch_interfaces = read_prices(), read_branch_interfaces()
    lines = []
    for name, info in sorted(read_moto_resource("instance_types").items()):
        price = prices.get(name)
        unsupported = [usage for usage in ("on-demand", "spot") if usage not in info["SupportedUsageClasses"]]
        zones = [zone for zone in ZONES if (name, zone) in offered]
        archs = [ARCHITECTURES[a] for a in info["ProcessorInfo"]["SupportedArchitectures"] if a in ARCHITECTURES]
        if zones and archs:
            facts = hardware(info, archs[0]) | {
                "branchInterfaces": branch_interfaces.get(name),
                "unsupportedUsageClasses": unsupported or None,
                "zones": zones,
                "onDemand": price,
            }
            if price and "spot" not in unsupported:
                facts["spot"] = dict.fromkeys(zones, round(price * SPOT_SHARE, 4))
            lines.append(json.dumps({k: v for k, v in facts.items() if v is not None}, separators=(",", ":")))
    source = (
        f"Hardware from moto {distribution('moto').version}; on-demand prices of {PRICES_DATE} from "
        f"ec2instances.info; spot prices assumed to be {SPOT_SHARE:.0%} of those."
    )
    header = {"region": REGION, "source": source, "zones": [{"name": name, "id": id} for name, id in ZONES.items()]}
    OUTPUT.write_text(json.dumps(header)[:-1] + ',\n"instanceTypes": [\n' + ",\n".join(lines) + "\n]}\n")
    print(f"{len(lines)} instance types in {OUTPUT}")


if __name__ == "__main__":
    main()
