"""SeaweedFS on loopback, as a real server of S3's protocol."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.paths import ROOT
from tests.support.serving import wait_until

KEY, SECRET = "test-key", "test-secret"
BUCKET, PUBLIC_BUCKET = "adapters", "public"  # The second may be read without a key.


def find_weed():
    """`.ci/run` installs it in .seaweedfs."""
    return shutil.which("weed") or shutil.which("weed", path=ROOT / ".seaweedfs" / "bin")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def seaweed(folder):
    """Gives the `process`, its S3 `endpoint`, and a client for each bucket in `stores`."""
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    admin = {"name": "admin", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    anyone = {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}", f"List:{PUBLIC_BUCKET}"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [admin, anyone]}))
    flags = ports | {
        # By default it listens on the machine's own address, and has an Iceberg catalog on a fixed port.
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.peers": "none",  # It does not wait for an election.
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
        "volume.minFreeSpace": "1MiB",
        "dir": folder,
        "s3": "true",
        "s3.config": folder / "s3.json",
    }
    command = [find_weed(), "server", *(f"-{name}={value}" for name, value in flags.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    options = {
        "config": {"endpoint": endpoint, "access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"},
        "client_options": {"allow_http": True},
        "retry_config": {"max_retries": 0, "retry_timeout": timedelta(0)},
    }
    stores = {bucket: S3Store(bucket, **options) for bucket in (BUCKET, PUBLIC_BUCKET)}

    def is_ready():
        assert process.poll() is None, (folder / "log").read_text()
        try:
            return all(store.put("ready", b"ready") for store in stores.values())  # This makes the bucket.
        except BaseError:
            return False

    environment = {"HOME": str(folder), "PATH": os.defpath}  # It gets none of the user's settings, keys or proxies.
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(is_ready)
            yield SimpleNamespace(process=process, endpoint=endpoint, stores=stores)
        finally:
            process.kill()
            for port in ports.values():  # It makes these whatever its flags say.
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()
