"""Replicas change while the gateway runs."""

import socket
from dataclasses import replace

import pytest
from rig import ASK, bodies, eventually, questions


def reload(rig, *replicas, **changes):
    settings = replace(rig.settings, replicas=replicas, **changes)
    rig.gateway.reload(lambda: settings)
    return settings


def names(rig):
    return {replica["name"]: replica["healthy"] for replica in rig.health()["replicas"]}


def test_an_added_replica_serves_through_its_own_relay(rigs):
    rig = rigs(relay=True, max_calls=1)
    settings = reload(rig, *rig.replicas, rig.start_replica(relay=True))
    eventually(lambda: names(rig) == {"r0": True, "r1": True})
    rig.hold(times=1)
    rig.post_later(ASK, questions(1, "first"))
    eventually(rig.asked)
    assert rig.post(ASK, questions(2)).ok
    assert rig.stats()["replicas"]["r1"]["relay_reused"]
    assert rig.health()["settings_digest"] == settings.digest() != rig.settings.digest()


def test_a_removed_replica_finishes_its_calls_and_then_frees_its_relay_port(rigs):
    rig = rigs(replicas=2, relay=True)
    release = rig.hold(times=1)
    running = rig.post_later(ASK, questions(2, "running"))
    eventually(rig.asked)
    reload(rig, rig.replicas[1])
    assert names(rig) == {"r0": False, "r1": True}
    assert rig.post(ASK, questions(1, "next")).ok
    rig.services.reloader.close_removed_replicas()
    release.set()
    assert running.result().ok
    assert [body["state"] for body in bodies(rig.shim, ASK)] == ["running"]
    assert [body["state"] for body in bodies(rig.shims[1], ASK)] == ["next"]
    assert rig.logged(1, "replica_removed")[0]["replica"] == "r0"
    assert names(rig) == {"r1": True}
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", rig.relay_ports[0]))


def test_a_removal_can_be_taken_back_and_a_new_name_interrupts_nothing(rigs):
    rig = rigs(replicas=2, relay=True)
    rig.hold(times=1)
    rig.post_later(ASK, questions())
    eventually(rig.asked)
    first, second = rig.replicas
    reload(rig, second)
    reload(rig, first, replace(second, name="renamed"))
    assert names(rig) == {"r0": True, "renamed": True}


def test_a_reload_that_cannot_open_a_relay_changes_nothing(rig):
    good, bad = rig.start_replica(relay=True), rig.start_replica(relay=True)
    with socket.create_server(("127.0.0.1", bad.relay_port)):
        reload(rig, good, bad)
    assert "cannot listen" in rig.logged(1, "config_not_reloaded")[0]["message"]
    assert names(rig) == {"r0": True}
    assert "could not be reloaded" in str(rig.health()["warnings"])
    reload(rig, good, bad)
    eventually(lambda: names(rig) == {"r1": True, "r2": True})
    assert rig.health()["warnings"] == []


def test_other_changed_settings_are_named_as_needing_a_restart(rig):
    reload(rig, *rig.replicas, cap=100)
    assert rig.logged(1, "config_reloaded")[0]["needs_restart"] == ["cap"]
    assert rig.health()["cap_tokens"] == 32000
    assert "restart" in str(rig.health()["warnings"])
