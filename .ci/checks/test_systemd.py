"""The units, judged by systemd's own programs (version 250 or later, for the offline score)."""

import re
import shutil
import subprocess

from rig import ASK, ROOT, free_port, questions
from test_process import FRONT, Process, call, stub_seat

from seatgate.config import ReplicaConfig, Settings, load_settings

UNITS = ROOT / "systemd"


def value(file, name):
    (found,) = re.findall(rf"^{name}=(.*)", (UNITS / file).read_text(), re.MULTILINE)
    return found


def analyze(*words):
    return subprocess.run(["systemd-analyze", *words], capture_output=True, text=True, timeout=60)


def test_verify_has_nothing_to_say(tmp_path):
    units = shutil.copytree(UNITS, tmp_path / "units")
    service = units / "seatgate.service"  # verify wants the program to be there
    service.write_text(service.read_text().replace("/usr/local/bin/seatgate", shutil.which("true")))
    instances = [units / f"seatgate-{half}@0.service" for half in ("shim", "vllm")]
    result = analyze("verify", service, units / "seatgate.socket", *instances)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_gateway_scores_1_5_or_lower():
    report = analyze("security", "--offline=true", UNITS / "seatgate.service").stdout
    assert (
        float(re.search(r"Overall exposure level for seatgate.service: ([0-9.]+)", report)[1])
        <= 1.5
    )


def test_sysusers_makes_the_users_that_the_units_run_as(tmp_path):
    (tmp_path / "etc").mkdir()
    command = ["systemd-sysusers", "--dry-run", "--root", tmp_path, UNITS / "sysusers.conf"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"Creating user '?([\w-]+)", said)) == {
        value(unit, "User") for unit in UNITS.glob("*.service")
    }


def test_the_units_agree_with_the_gateways_defaults():
    assert int(value("seatgate.service", "TimeoutStopSec")) > Settings.drain_seconds + 10
    assert value("seatgate.socket", "ListenStream") == f"{Settings.bind}:{Settings.port}"
    assert ReplicaConfig.shim.endswith(":" + value("gpu0.env", "SHIM_PORT"))
    assert ReplicaConfig.vllm.endswith(":" + value("gpu0.env", "ENGINE_PORT"))


def test_the_shim_goes_through_the_relay_of_the_deploy_page(tmp_path):
    (text,) = re.findall(
        r"seatgate.toml <<'END'\n(.*?)\nEND", (ROOT / "docs/deploy.md").read_text(), re.DOTALL
    )
    (tmp_path / "seatgate.toml").write_text(text)
    (pair,) = load_settings({}, tmp_path / "seatgate.toml").replicas
    assert value("gpu0.env", "SHIM_VLLM") == f"http://127.0.0.1:{pair.relay_port}"


def test_the_request_that_activates_the_socket_is_answered(tmp_path):
    port = free_port()
    with stub_seat() as (_, settings):
        passed = [f"--setenv={name}={setting}" for name, setting in settings.items()]
        command = ["systemd-socket-activate", f"--listen=127.0.0.1:{port}", *passed, *FRONT]
        with Process(command, tmp_path / "run") as process:
            process.output("log", "Listening on")
            assert call(f"http://127.0.0.1:{port}{ASK}", questions()).status_code == 200
            assert process.url == f"http://127.0.0.1:{port}"
            assert process.stop() == 0
