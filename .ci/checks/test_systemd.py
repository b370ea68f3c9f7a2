"""The units, judged by systemd's own programs (version 250 or later, for the offline score)."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise

from rig import ASK, ROOT, free_port, questions
from test_process import FRONT, Process, call, stub_replica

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


def test_the_units_agree_with_the_settings_of_the_deploy_page(tmp_path):
    (text,) = re.findall(
        r"seatgate.toml <<'END'\n(.*?)\nEND", (ROOT / "docs/deploy.md").read_text(), re.DOTALL
    )
    (tmp_path / "seatgate.toml").write_text(text)
    settings = load_settings({}, tmp_path / "seatgate.toml")
    assert value("gpu0.env", "SHIM_VLLM") == f"http://127.0.0.1:{settings.replicas[0].relay_port}"
    assert value("seatgate.service", "Environment=FRONT_USAGE") == str(settings.usage)
    writable = {f"/var/lib/{name}" for name in value("seatgate.service", "StateDirectory").split()}
    writable.remove(value("seatgate.service", "ReadOnlyPaths"))
    assert writable == {str(settings.usage.parent)}


def start_vllm(folder, engine_flags):
    """Run the unit's command, with a `vllm` that prints its compile cache and its arguments."""
    vllm = folder / "vllm"
    vllm.write_text(
        f"#!{sys.executable}\nimport json, os, sys\n"
        "print(json.dumps([os.environ['VLLM_CACHE_ROOT'], sys.argv[1:]]))"
    )
    vllm.chmod(0o755)
    unit = (UNITS / "seatgate-vllm@.service").read_text().replace("\\\n", " ")
    (line,) = re.findall(r"^ExecStart=(.*)", unit, re.MULTILINE)
    # These are the substitutions that systemd makes.
    line = line.replace("${ENGINE_PORT}", "18199").replace("$ENGINE_FLAGS", engine_flags)
    line = line.replace("$$", "$").replace(" /model", f" {folder}/model")
    environ = {"PATH": f"{folder}:{os.defpath}", "HOME": "/cache"}
    return json.loads(subprocess.check_output(shlex.split(line), env=environ))


def test_vllm_runs_as_the_vendor_says_and_fetches_no_url(tmp_path):
    (tmp_path / "v1").mkdir()
    (tmp_path / "model").symlink_to("v1")
    _, (command, model, *flags) = start_vllm(tmp_path, value("gpu0.env", "ENGINE_FLAGS"))
    assert (command, model) == ("serve", f"{tmp_path}/v1")
    following = dict(pairwise(flags))
    assert following["--tokenizer"] == f"{model}/tokenizer"
    assert following["--allowed-media-domains"] == "media.invalid"
    assert following["--scheduling-policy"] == "priority"
    assert json.loads(following["--limit-mm-per-prompt"])["image"] == 4
    assert json.loads(following["--mm-processor-kwargs"])["max_pixels"]
    assert value("seatgate-shim@.service", "Environment=LIGHTNING_IMAGE_URLS") == "off"


def test_each_release_and_set_of_flags_has_its_own_compile_cache(tmp_path):
    def cache(release, flags):
        (tmp_path / release).mkdir(exist_ok=True)
        (tmp_path / "model").unlink(missing_ok=True)
        (tmp_path / "model").symlink_to(release)
        return start_vllm(tmp_path, flags)[0]

    first = cache("v1", "")
    assert first.startswith("/cache/")
    assert len({first, cache("v2", ""), cache("v1", "--quantization fp8")}) == 3
    assert cache("v1", "") == first


def test_the_request_that_activates_the_socket_is_answered(tmp_path):
    port = free_port()
    with stub_replica() as (_, settings):
        passed = [f"--setenv={name}={setting}" for name, setting in settings.items()]
        command = ["systemd-socket-activate", f"--listen=127.0.0.1:{port}", *passed, *FRONT]
        with Process(command, tmp_path / "run") as process:
            process.output("log", "Listening on")
            assert call(f"http://127.0.0.1:{port}{ASK}", questions()).status_code == 200
            assert process.url == f"http://127.0.0.1:{port}"
            assert process.stop() == 0
