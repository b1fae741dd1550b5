"""Keeps docker/ and its manual true to the server. Nothing here builds or runs an image."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from kvlens.app.cli import serve
from kvlens.app.insight.totals import Totals
from kvlens.app.metrics import Metrics
from kvlens.app.middleware import OPEN_PATHS
from kvlens.app.server import DRAIN_SECONDS
from kvlens.engine.config import EngineConfig
from kvlens.engine.request import Counters
from kvlens.engine.tiers.status import TierStatus

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
MANUAL = ROOT / "docs/deploy.md"
SECRETS = {"KVLENS_API_KEY": "key", "GRAFANA_PASSWORD": "password"}


def load(name):
    return yaml.safe_load((DOCKER / name).read_text())


def run(*command, **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def promtool(*arguments):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed")
    result = run("promtool", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr


def compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            version = run(*command, "version", "--short")
            if version.returncode == 0 and not version.stdout.startswith("1."):
                return command
    pytest.skip("Docker Compose 2 or later is not installed")


@pytest.fixture
def dashboard_queries():
    panels = json.loads((DOCKER / "grafana/dashboards/kvlens.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


@pytest.fixture
def alerts():
    return [rule for group in load("prometheus/alerts.yml")["groups"] for rule in group["rules"]]


@pytest.fixture
def pod():
    deployment, *_ = yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())
    return deployment["spec"]["template"]["spec"]


def test_queries_use_only_metrics_that_the_server_exports(dashboard_queries, alerts):
    counters = Counters(tiers=(TierStatus("disk", used_bytes=0, total_bytes=1),))
    engine = SimpleNamespace(counters=counters, info=SimpleNamespace(total_blocks=1))
    registry = Metrics(engine, Totals(), "model", EngineConfig("")).registry
    exported = {sample.name for family in registry.collect() for sample in family.samples}
    for query in dashboard_queries + [alert["expr"] for alert in alerts]:
        used = set(re.findall(r"\b(?:vllm:\w+|kvlens_\w+|up\b)", query))
        assert used, query
        assert used - {"up"} <= exported, query


def test_every_variable_is_a_flag():
    files = [MANUAL, *DOCKER.glob("*.yaml"), DOCKER / "Dockerfile", DOCKER / "entrypoint.sh"]
    used = {name for file in files for name in re.findall(r"KVLENS_[A-Z_]+", file.read_text())}
    assert "KVLENS_API_KEY" in used
    assert used <= {parameter.envvar for parameter in serve.params}


def test_the_manual_lists_every_alert(alerts):
    listed = set(re.findall(r"`(Kvlens\w+)`", MANUAL.read_text()))
    assert listed == {alert["alert"] for alert in alerts}


def test_the_server_is_given_time_to_drain(pod):
    grace = load("compose.yaml")["services"]["kvlens"]["stop_grace_period"]
    assert int(grace.removesuffix("s")) > DRAIN_SECONDS
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + DRAIN_SECONDS
    timeouts = re.findall(r"--stop-timeout (\d+)", MANUAL.read_text())
    assert min(map(int, timeouts)) > DRAIN_SECONDS


def test_probes_need_no_key(pod):
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert OPEN_PATHS.fullmatch(pod["containers"][0][probe]["httpGet"]["path"])


def test_the_service_does_not_set_the_servers_port_variable(pod):
    assert pod["enableServiceLinks"] is False


def test_monitoring_is_published_on_loopback_only():
    services = load("compose.yaml")["services"]
    for port in services["prometheus"]["ports"] + services["grafana"]["ports"]:
        assert port.startswith("127.0.0.1:")


class TestEntrypoint:
    @pytest.fixture
    def enter(self, tmp_path):
        """Runs the script, with a `kvlens` that only prints its arguments."""
        (tmp_path / "kvlens").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (tmp_path / "kvlens").chmod(0o755)
        path = f"{tmp_path}:{os.environ['PATH']}"
        return lambda arguments, variables: run(
            "sh", DOCKER / "entrypoint.sh", *arguments, PATH=path, **variables
        )

    @pytest.mark.parametrize("variables", [{}, {"KVLENS_API_KEY": ""}])
    def test_says_how_to_give_a_key(self, enter, variables):
        result = enter(["model"], variables)
        assert (result.returncode, result.stdout) == (1, "")
        assert "-e KVLENS_API_KEY" in result.stderr

    @pytest.mark.parametrize(
        ("arguments", "variables"),
        [
            ([], {"KVLENS_API_KEY": "key"}),
            (["a folder"], {"KVLENS_NO_AUTH": "1"}),
            (["model", "--api-key", "key"], {}),
            (["--api-key=key"], {}),
            (["--no-auth"], {}),
            (["--help"], {}),
        ],
    )
    def test_passes_its_arguments_on(self, enter, arguments, variables):
        assert enter(arguments, variables).stdout.splitlines() == ["serve", *arguments]

    def test_knows_every_variable_that_gives_a_key(self, enter):
        for parameter in serve.params:
            if parameter.name.startswith("api_key"):
                assert enter([], {parameter.envvar: "given"}).returncode == 0, parameter.envvar


class TestPrometheus:
    def test_config(self):
        promtool("check", "config", DOCKER / "prometheus/prometheus.yml")

    def test_alerts_fire_only_when_they_should(self):
        promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))

    def test_dashboard_queries_parse(self, dashboard_queries, tmp_path):
        rules = [
            {"record": f"query_{number}", "expr": re.sub(r"\$__\w+", "1m", query)}
            for number, query in enumerate(dashboard_queries)
        ]
        file = tmp_path / "rules.yml"
        file.write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
        promtool("check", "rules", file)


class TestCompose:
    @staticmethod
    def config(*files, **variables):
        options = [part for file in files for part in ("-f", DOCKER / file)]
        return run(*compose(), "--env-file", os.devnull, *options, "config", **variables)

    @pytest.mark.parametrize(
        ("device", "overrides"), [("cpu", []), ("cuda", ["compose.cuda.yaml"])]
    )
    def test_resolves(self, device, overrides):
        result = self.config("compose.yaml", *overrides, **SECRETS)
        assert result.returncode == 0, result.stderr
        server = yaml.safe_load(result.stdout)["services"]["kvlens"]
        assert server["build"]["args"] == {"DEVICE": device}
        assert Path(server["build"]["context"], server["build"]["dockerfile"]).is_file()

    @pytest.mark.parametrize("missing", SECRETS)
    def test_has_no_default_secret(self, missing):
        result = self.config("compose.yaml", **SECRETS | {missing: ""})
        assert result.returncode != 0
        assert missing in result.stderr

    def test_the_fleet_keeps_its_secrets_and_ports_close(self):
        secrets = {"KVLENS_API_KEY": "the-key", "VALKEY_PASSWORD": "the-password"}
        for missing in secrets:
            result = self.config("compose.fleet.yaml", **secrets | {missing: ""})
            assert result.returncode != 0 and missing in result.stderr
        services = yaml.safe_load(self.config("compose.fleet.yaml", **secrets).stdout)["services"]
        router, valkey = services.pop("router"), services.pop("valkey")
        assert not any(secret in str(router) for secret in secrets.values())
        assert "ports" not in valkey and not valkey["networks"].keys() & router["networks"].keys()
        assert {"the-password", "--maxmemory", "--maxmemory-policy"} <= {*valkey["command"]}
        for service in (router, *services.values()):
            assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
            assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
        workers = router["command"][router["command"].index("--worker-urls") + 1 :]
        assert workers == [f"http://{name}:8000" for name in services]

    def test_mounted_folders_exist(self):
        for service in load("compose.yaml")["services"].values():
            for volume in service["volumes"]:
                source = volume.partition(":")[0]
                assert not source.startswith(".") or (DOCKER / source).is_dir()
