import json

from rig import STUB_FILES, free_port, front

from shim_stub import default_config


def doctor(rig, *flags, **variables):
    tables = [
        f'[[replicas]]\nname = "{replica.name}"\nshim = "{replica.shim}"\nvllm = "{replica.vllm}"\n'
        + (f"relay_port = {replica.relay_port}\n" if replica.relay_port else "")
        for replica in rig.services.settings.replicas
    ]
    files = "".join(f'{name} = "{path}"\n' for name, path in STUB_FILES.items())
    config = rig.folder / "seatgate.toml"
    config.write_text(f'token = "a-secret"\nkeys = "keys.json"\n{files}{"".join(tables)}')
    result = front("doctor", "--config", config, *flags, **variables)
    assert result.stderr == "" and "a-secret" not in result.stdout
    return result


def problems(rig, **variables):
    result = doctor(rig, "--json", **variables)
    report = json.loads(result.stdout)
    found = {each["check"]: each["status"] for each in report["findings"] if each["status"] != "ok"}
    assert all(each["remedy"] for each in report["findings"] if each["status"] != "ok")
    assert result.returncode == ("failure" in found.values()) == (not report["ok"])
    return {check: status for check, status in found.items() if check != "zstd"}


def test_a_sound_setup_passes_with_the_gateway_running_or_stopped(rigs):
    rig = rigs(relay=True, replicas=2)
    running = doctor(rig)
    assert running.returncode == 0 and "r1: relay: the shim goes through it" in running.stdout
    for check in (
        "settings",
        "key file",
        "renderer",
        "r0: vLLM",
        "r0: shim",
        "cap",
        "r1: seam",
        "r1: decision",
    ):
        assert f"ok       {check}: " in running.stdout
    rig.gateway.stop()
    assert doctor(rig).stdout == running.stdout


def test_warnings_do_not_fail(rigs):
    rig = rigs(vllm={"max_model_len": 8192})
    found = problems(rig, FRONT_BIND="0.0.0.0", FRONT_RELAY_PORT=str(free_port()))
    assert found == {"exposure": "warning", "cap": "warning", "r0: relay": "warning"}


def test_each_fault_of_a_replica_is_found(rigs):
    other_prompt = default_config()
    other_prompt["prompt"]["system"] = "Another system text."
    rig = rigs(
        replicas=4, configs=[None, None, other_prompt, default_config() | {"noul_floor": 0.6}]
    )
    rig.vllms[0].stop()
    rig.shims[1].stop()
    assert problems(rig) == dict.fromkeys(
        ["r0: vLLM", "r1: shim", "r2: decision", "r3: agreement"], "failure"
    )


def test_each_fault_of_the_files_is_found(rig):
    assert problems(rig, FRONT_CAP="lots") == {"settings": "failure"}
    (rig.folder / "keys.json").write_text("{")
    (rig.folder / "keys.json").chmod(0o644)
    found = problems(rig, FRONT_SHIM_FILE=__file__ + ".missing", FRONT_TLS_CERT=__file__)
    assert found == dict.fromkeys(["keys", "key file", "exposure", "renderer"], "failure")
