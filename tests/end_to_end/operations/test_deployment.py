"""The image is not built, nor the manifest applied. Their command and variables are run here, on loopback."""

import http.client
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from lora_cache import Client
from lora_cache.units import parse_size
from server.cli import main
from server.commands.options import DEFAULT_PORT
from tests.support.paths import ROOT
from tests.support.serving import ENDLESS, wait_until

IMAGE = dict(re.findall(r"^([A-Z]+) (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE))
IMAGE_VARIABLES = dict(each.split("=") for each in shlex.split(IMAGE["ENV"]))
OBJECTS = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())}
TEMPLATE = OBJECTS["Deployment"]["spec"]["template"]
(CONTAINER,) = TEMPLATE["spec"]["containers"]
# A secret's value is its key's name.
VARIABLES = {each["name"]: each.get("value") or each["valueFrom"]["secretKeyRef"]["key"] for each in CONTAINER["env"]}
PROBES = [CONTAINER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]


def status_of(port, path, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


def test_the_container_starts_answers_its_probes_and_drains(long_model, adapter_folders, tmp_path):
    mounts = tuple(each["mountPath"] for each in CONTAINER["volumeMounts"])

    def relocated(text):
        """Each path lies in a volume, since the rest is read-only."""
        before, slash, path = text.partition("/")
        assert not slash or f"/{path}".startswith(mounts)
        return f"{before}{tmp_path}/{path}" if slash else text

    (program,), (command, _, *flags) = json.loads(IMAGE["ENTRYPOINT"]), CONTAINER["args"]
    arguments = [Path(sys.executable).with_name(program), command, long_model, *map(relocated, flags)]
    variables = {name: relocated(value) for name, value in (IMAGE_VARIABLES | VARIABLES).items()}
    here = ["--host=127.0.0.1", "--port=0", "--http-port=0", "--kernels=reference"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*arguments, *here], env=os.environ | variables, **pipes) as process:
        try:
            ready = process.stdout.readline()
            assert "ready" in ready, process.stderr.read()
            port = int(next(filter(None, (re.search(r"HTTP is on \S+:(\d+)", line) for line in process.stderr)))[1])
            assert [status_of(port, probe["path"]) for probe in PROBES] == [200] * 3
            metrics = TEMPLATE["metadata"]["annotations"]["prometheus.io/path"]
            assert (status_of(port, metrics), status_of(port, metrics, authorization="Bearer api-key")) == (401, 200)
            with Client(ready.split()[-1], api_key="admin-key") as client:
                client.upload_adapter(adapter_folders[0], lora_task_id=1)
                assert (tmp_path / "var/lib/lora-cache/records/1.record").exists()
                next(stream := client.stream([5], sampling=ENDLESS))
                process.terminate()
                wait_until(lambda: status_of(port, CONTAINER["readinessProbe"]["httpGet"]["path"]) == 503)
                stream.close()
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_the_ports_users_and_grace_periods_agree(capsys):
    ports = {each["name"]: each["containerPort"] for each in CONTAINER["ports"]}
    assert ports["grpc"] == DEFAULT_PORT and IMAGE["EXPOSE"] == f"{ports['grpc']} {ports['http']}"
    assert main(["serve", "--help"]) == 0
    assert re.search(rf"LORA_CACHE_HTTP_PORT;\s+default:\s+{ports['http']}", capsys.readouterr().out)
    assert {each["targetPort"] for each in OBJECTS["Service"]["spec"]["ports"]} == ports.keys()
    assert {ports[probe["port"]] for probe in PROBES} == {
        int(TEMPLATE["metadata"]["annotations"]["prometheus.io/port"])
    }
    assert IMAGE["USER"] == "{runAsUser}:{runAsGroup}".format(**TEMPLATE["spec"]["securityContext"])

    grace = int(re.search(r"--grace-seconds=(\d+)", " ".join(CONTAINER["args"]))[1])
    assert (
        CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"] + grace
        < TEMPLATE["spec"]["terminationGracePeriodSeconds"]
    )
    assert grace < CONTAINER["livenessProbe"]["periodSeconds"] * (CONTAINER["livenessProbe"]["failureThreshold"] - 1)


def test_the_memory_limit_holds_what_plan_says(capsys):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in VARIABLES.items():
            patch.setenv(name, value)
        assert main(["plan", CONTAINER["args"][1], "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    planned = sum(plan[f"{part}_bytes"] for part in ("weight", "workspace", "device_cache", "host_cache"))
    assert 2**30 < parse_size(CONTAINER["resources"]["limits"]["memory"], "memory") - planned < 2 * 2**30
