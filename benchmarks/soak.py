"""Mixed requests from several keys to two stub replicas, while things break."""

import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from benchmarks.bench import Bench, Service, free_port, heading, local, show
from benchmarks.load import connect, raw_request
from benchmarks.workload import encode, prose

CALLERS, CAP, METERED_TPM = 24, 3000, 6000
MOST_THREADS = 4 * CALLERS + 2 * 64  # each shim keeps up to 64 connections to its relay
OUTAGE_REASONS = {
    "upstream_error",
    "upstream_unavailable",
}  # for calls under way at a kill; the other replica is up
KINDS = {
    "shared": 50,
    "systemone": 20,
    "twin": 6,
    "many": 1,
    "count": 5,
    "invalid": 5,
    "over": 3,
    "hang-up": 5,
    "garbage": 5,
}


class Soak:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.done = bench, threading.Event()
        self.seen: Counter[str] = Counter()
        self.lock = threading.Lock()
        self.tokens = {name: bench.add_key(name) for name in ("a", "b", "rotating")}
        self.tokens["metered"] = bench.add_key("metered", "--tpm", str(METERED_TPM), "--rpm", "600")
        self.ports = [{part: free_port() for part in ("shim", "vllm", "relay")} for _ in range(2)]
        self.halves = {
            (index, half): self.start(index, half) for index in (0, 1) for half in ("vllm", "shim")
        }
        tables = [
            f'[[replicas]]\nshim = "{local(each["shim"])}"\nvllm = "{local(each["vllm"])}"\n'
            f"relay_port = {each['relay']}\n"
            for each in self.ports
        ]
        (config := bench.folder / "soak.toml").write_text("".join(tables))
        self.front = bench.front(
            config=config, keys=bench.folder / "keys.json", cap=CAP, max_calls=4
        ).ready()

    def start(self, index: int, half: str) -> Service:
        ports = self.ports[index]
        if half == "shim":
            return self.bench.shim(local(ports["relay"]), ports["shim"])
        return self.bench.spawn(ports["vllm"], ["-m", "shim_stub", "--port", ports["vllm"]])

    def note(self, what: str) -> None:
        with self.lock:
            self.seen[what] += 1

    def break_things(self) -> None:
        while not self.done.wait(8):
            self.halves[victim := random.choice(list(self.halves))].kill()
            self.note("event: replica half killed")
            self.tokens["rotating"] = self.rotate()
            self.halves[victim] = self.start(*victim)

    def rotate(self) -> str:
        token = self.bench.command("keys", "rotate", "rotating", "--grace", "600").strip()
        self.note("event: key rotated")
        time.sleep(2)  # the time within which a change must take effect
        return token

    def call(self, number: int) -> None:
        rng = random.Random(number)
        (kind,), key = rng.choices(list(KINDS), list(KINDS.values())), rng.choice(list(self.tokens))
        # The record names its own right answer, so another request's answer would show.
        mark = f"mark{number // 200 if kind == 'twin' else number}"
        right, state = (
            f"right-{mark}",
            f"zebra {mark} " + ("" if kind == "twin" else prose(rng.randint(1, 60))),
        )
        options = [{"id": "wrong", "description": "quokka"}, {"id": right, "description": "zebra"}]
        count = {"many": 40, "twin": 2}.get(kind, rng.randint(1, 3))
        decisions = [
            {"id": mark, "question": f"Which, {index}?", "options": options}
            for index in range(count)
        ]
        body: dict[str, Any] = {
            "state": state + " word" * CAP * (kind == "over"),
            "decisions": decisions,
        }
        path = "/v1/count" if kind == "count" else "/decide/shared"
        if kind == "systemone":
            criteria = {option["id"]: option["description"] for option in options}
            path, body = (
                "/v1/systemone",
                {"state": {"text": state}, "questions": {mark: {"criteria": criteria}}},
            )
        data = encode(body)[: -1 if kind == "invalid" else None]
        if kind in ("hang-up", "garbage"):
            request = raw_request(path, data, self.tokens[key])
            with connect(self.front.url) as sock, suppress(ConnectionError):
                sock.sendall(
                    request[: rng.choice([None, 60, -9])]
                    if kind == "hang-up"
                    else rng.randbytes(200) + b"\n"
                )
                assert kind == "hang-up" or sock.recv(1 << 16).startswith(b"HTTP/1.1 400")
            return self.note(kind)
        response = self.front.call(
            path, data, self.tokens[key], **{"X-Request-Id": f"soak-{number}"}
        )
        reply = json.loads(response.body)
        assert response.headers["X-Request-Id"] == f"soak-{number}"
        if response.status != 200:
            why = (
                reply["detail"][0]["type"]
                if isinstance(reply["detail"], list)
                else reply["detail"]["error_type"]
            )
            expected = {"invalid": {"invalid_request"}, "over": {"max_tokens_exceeded"}}.get(
                kind, set()
            )
            assert why in expected | OUTAGE_REASONS or (
                key == "metered" and response.status == 429
            ), (kind, reply)
            return self.note(f"{response.status} {why}")
        if kind == "systemone":
            assert reply["answers"][mark]["choice"] == right, reply
        elif kind != "count":
            assert kind not in ("invalid", "over"), reply
            assert [(result["id"], result["top"]) for result in reply["results"]] == [
                (mark, right)
            ] * count, reply
        return self.note("200")


def run(bench: Bench) -> None:
    soak, total = Soak(bench), bench.args.requests
    front, started, footprints = soak.front, time.monotonic(), []
    heading("requests", "seconds", "memory, MB", "threads")
    with ThreadPoolExecutor(CALLERS + 1) as threads:
        chaos = threads.submit(soak.break_things)
        try:
            for tenth in range(10):
                list(threads.map(soak.call, range(tenth * total // 10, (tenth + 1) * total // 10)))
                footprints.append((front.status("VmRSS") * 1.024 / 1000, front.status("Threads")))
                show((tenth + 1) * total // 10, time.monotonic() - started, *footprints[-1])
        finally:
            soak.done.set()
        chaos.result()
    time.sleep(62)  # a quota's bucket refills in a minute
    stats = front.call("/stats").json()
    roles = [
        stats["gateway"],
        stats["tokenizer"],
        *stats["replicas"].values(),
        *stats["keys"].values(),
    ]
    assert all(role["in_flight"] == role["queue_depth"] == 0 for role in roles), (
        "a slot was not returned"
    )
    assert stats["gateway"]["buffered_bytes"] == stats["gateway"]["queued_tokens"] == 0
    assert stats["tokenizer"]["audit"]["trusted"] and all(
        each["relay_reused"] for each in stats["replicas"].values()
    )
    third = {"state": " word" * (METERED_TPM // 3 - 110), "questions": {"q": {"type": "noul"}}}
    statuses = [
        front.call("/v1/systemone", encode(third), soak.tokens["metered"]).status for _ in range(4)
    ]
    assert statuses == [200, 200, 200, 429], f"the quota is not at rest: {statuses}"
    log = (bench.folder / f"{front.url.rpartition(':')[2]}.log").read_text()
    logged = Counter(
        line["id"]
        for line in map(json.loads, log.splitlines())
        if line.get("id", "").startswith("soak-")
    )
    stayed = sum(count for what, count in soak.seen.items() if what[0].isdigit())
    assert (
        len(logged) == logged.total() == stayed
        and "zebra" not in log
        and "internal_error" not in log
    )
    (early_memory, _), (memory, _) = (
        footprints[4],
        footprints[-1],
    )  # the first half warms the allocator
    assert (
        memory < 1.1 * early_memory and max(threads for _, threads in footprints) < MOST_THREADS
    ), "it grows"
    print()
    heading("what happened", "times")
    for what, count in sorted(soak.seen.items()):
        show(what, count)
    show("calls that joined another", stats["gateway"]["joined_calls"])
    print("\nEvery check held.")
