"""Runs deploy/ray-serve.yaml for the length of a `with` block. Use it only under deploy/ray-local.sh."""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from lora_cache import Client
from lora_cache.errors import UnavailableError

ROOT = Path(__file__).parents[1]
LOCAL_CLUSTER = ROOT / "deploy/ray-local.sh"
_START_SECONDS = 600


def is_isolated() -> bool:
    return "RAY_ADDRESS" in os.environ and [name for _, name in socket.if_nameindex()] == ["lo"]


@dataclass(frozen=True)
class Replica:
    pid: int
    address: str  # This is the replica's own gRPC port, which bypasses the front.


@dataclass(frozen=True)
class Deployment:
    process: subprocess.Popen[bytes]
    log: Path
    address: str
    http_url: str

    def replicas(self) -> list[Replica]:
        """Returns the replicas that have started and are still alive, oldest first."""
        found = re.findall(r"pid=(\d+)\).*This replica is on (\S+),", self.log.read_text(errors="replace"))
        return [Replica(int(pid), address) for pid, address in found if psutil.pid_exists(int(pid))]

    def wait_for_replicas(self, count: int) -> None:
        """Waits until the front knows that many replicas, which shows in the total capacity that it reports."""
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline and not re.search("DEPLOY_FAILED|failed to start", self.log.read_text()):
            if len(replicas := self.replicas()) == count:
                with suppress(UnavailableError):
                    if _capacity(self.address) == count * _capacity(replicas[0].address):
                        return
            time.sleep(0.2)
        raise RuntimeError(f"the replicas did not start:\n{self.log.read_text()[-5000:]}")


@contextmanager
def deployment(folder: Path, **args: object) -> Iterator[Deployment]:
    """Runs the deployment with these `args` overridden, and with its adapter store in `folder`."""
    if not is_isolated():
        raise RuntimeError("Ray's replicas would listen on every address: run this under deploy/ray-local.sh")
    config = yaml.safe_load((ROOT / "deploy/ray-serve.yaml").read_text())
    (app,) = config["applications"]
    app["args"] |= {"adapter_store": str(folder / "store"), **args}
    (path := folder / "ray-serve.yaml").write_text(yaml.safe_dump(config))
    address, http_url = (f"{app['args']['host']}:{app['args'][port]}" for port in ("port", "http_port"))
    variables = os.environ | {"RAY_DEDUP_LOGS": "0", "PYTHONUNBUFFERED": "1"}
    with (log := folder / "serve.log").open("wb") as output:
        process = subprocess.Popen(["serve", "run", path], stdout=output, stderr=output, env=variables)
    try:
        running = Deployment(process, log, address, f"http://{http_url}")
        running.wait_for_replicas(app["deployments"][0]["num_replicas"])
        yield running
    finally:
        process.send_signal(signal.SIGKILL)  # Ray's other processes end with the namespace.
        process.wait()


def _capacity(address: str) -> int:
    with Client(address, api_key=os.environ.get("LORA_CACHE_API_KEY")) as client:
        return client.stats().device.capacity_bytes
