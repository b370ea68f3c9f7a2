"""The traps of the standard library's server, each over a real socket."""

import gzip
import http.client
import json
import random
import select
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress

import pytest
from rig import ASK, PATIENCE, TOKEN, eventually, questions, reason

from seatgate.web import connection, framing
from seatgate.wire.decode import MAX_BODY_BYTES

BODY = json.dumps(questions()).encode()
AUTH = f"Authorization: Bearer {TOKEN}\r\n"
SMALL_BODIES = {"max_buffered_mib": 16}  # which limits a body to 4 MiB
HOST = "Host: gateway\r\n"
LIVE = f"GET /health/live HTTP/1.1\r\n{HOST}\r\n".encode()


def post(headers, body=b""):
    return f"POST {ASK} HTTP/1.1\r\n{HOST}{headers}\r\n".encode("latin-1") + body


def good(headers="", body=BODY):
    return post(f"{AUTH}Content-Length: {len(body)}\r\n{headers}", body)


def chunked(body):
    return post(AUTH + "Transfer-Encoding: chunked\r\n", body)


def read_reply(sock, method="POST"):
    reply = http.client.HTTPResponse(sock, method=method)
    reply.begin()
    reply.text = reply.read()
    return reply


def exchange(rig, data):
    with rig.connect() as sock:
        sock.sendall(data)
        return read_reply(sock)


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


def test_pipelined_requests_share_nothing(rig):
    with rig.connect() as sock:
        sock.sendall(good("X-Request-Id: first\r\n") + b"\r\n" + post("Connection: close\r\n"))
        first, second = read_to_end(sock).split(b"HTTP/1.1 ")[1:]
    assert first.startswith(b"200") and second.startswith(b"401") and b"first" not in second


@pytest.mark.parametrize("line", [f"POST {ASK}", "GET /health"])
def test_an_unread_body_is_never_taken_for_a_request(rig, line):
    with rig.connect() as sock:
        head = f"{line} HTTP/1.1\r\n{HOST}Content-Length: {len(LIVE)}\r\n\r\n"
        sock.sendall(head.encode() + LIVE)
        received = read_to_end(sock)
    assert received.count(b"HTTP/1.1 ") == 1 and b"Connection: close" in received


def test_the_refusal_of_a_large_upload_arrives(rigs):
    rig = rigs(**SMALL_BODIES)
    response = rig.post(ASK, data=bytes(MAX_BODY_BYTES + 1))
    assert (response.status_code, response.json()["error"]) == (413, "body over 4 MiB")
    assert rig.post(ASK, data=bytes(10 << 20), key=None).status_code == 401
    assert rig.post(ASK, data=BODY.ljust(4 << 20)).ok


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"GET /health\r\n\r\n", 400),
        (b"GET /health HTTP/2.0\r\n\r\n", 400),
        (b"GET /a b HTTP/1.1\r\n\r\n", 400),
        (b"<script>\x16\x03\x01\r\n", 400),
        (b"GET /" + b"a" * 40_000 + b" HTTP/1.1\r\n\r\n", 414),
        (b"GET /health HTTP/1.1\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\nHost: a <script>\r\n\r\n", 400),
        (good(HOST), 400),
        (good("X: " + "a" * 40_000 + "\r\n"), 431),
        (good("X: a\r\n" * 150), 431),
        (good("<script>\r\n"), 400),
        (good("X : a\r\n"), 400),
        (good("X: a\r\n folded\r\n"), 400),
        (good("X: a\rY: b\r\n"), 400),
        (good("X: a\0\r\n"), 400),
        (good(AUTH), 400),
        (good(f"Content-Length: {len(BODY)}\r\n"), 400),
        (good("Transfer-Encoding: chunked\r\n"), 400),
        (good("Expect: miracles\r\n"), 417),
        *[
            (post(f"{AUTH}Content-Length: {bad}\r\n"), 400)
            for bad in ("-1", "+5", "1_0", "", "1, 1", "\xb2", "9" * 30)
        ],
        (post(AUTH + "Transfer-Encoding: gzip, chunked\r\n"), 400),
        (chunked(b"0x2\r\n{}\r\n0\r\n\r\n"), 400),
        (chunked(b"2\r\n{}}\r\n0\r\n\r\n"), 400),
        (chunked(b"2\n{}\r\n0\r\n\r\n"), 400),
        (chunked(b"2\r\n{}\r\n0\r\n\n"), 400),
        (chunked(b"2\r\n{}\r\n0\r\nX: y\n\r\n"), 400),
        (chunked(b"F" * 20 + b"\r\n"), 413),
        (good("Content-Encoding: br\r\n"), 415),
    ],
    ids=lambda value: str(value)[-50:],
)
def test_doubtful_framing_gets_json_that_echoes_nothing_and_ends_the_connection(rig, data, status):
    reply = exchange(rig, data)
    assert (reply.status, reply.headers["Connection"]) == (status, "close")
    assert json.loads(reply.text)["error"] and b"script" not in reply.text
    assert reply.headers["X-Request-Id"] and "Server" not in reply.headers and rig.asked() == []


def test_a_short_body_is_refused(rig):
    with rig.connect() as sock:
        sock.sendall(good(body=BODY + b"  ")[:-2])
        sock.shutdown(socket.SHUT_WR)
        assert read_reply(sock).status == 400


def test_every_method_gets_a_proper_reply(rig):
    wrong = rig.request("PATCH", ASK)
    assert (wrong.status_code, wrong.headers["Allow"], reason(wrong)) == (
        405,
        "POST",
        "method_not_allowed",
    )
    assert rig.get("/nowhere").json()["error"] == "not found"
    with rig.connect() as sock:
        sock.sendall(b"HEAD /health HTTP/1.0\r\n\r\n")
        received = read_to_end(sock)
    assert received.startswith(b"HTTP/1.1 200") and received.endswith(b"\r\n\r\n")


def test_every_valid_framing_gives_the_same_answer(rig):
    answers = rig.post(ASK, data=BODY).json()["answers"]
    for data in (
        chunked(
            b"5;note=1\r\n"
            + BODY[:5]
            + b"\r\n%X\r\n" % len(BODY[5:])
            + BODY[5:]
            + b"\r\n0\r\nX: y\r\n\r\n"
        ),
        good("Content-Encoding: GZIP\r\n", gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])),
        chunked(b"%020x\r\n" % len(BODY) + BODY + b"\r\n000\r\n\r\n"),
        post(f"{AUTH}Content-Length: {len(BODY):030}\r\n", BODY),
        good().replace(b"POST /", b"POST HTTP://gateway:8034/"),
        good("Content-Encoding: UTF-8\r\n"),
        good(body=b"\xef\xbb\xbf" + BODY),
    ):
        assert json.loads(exchange(rig, data).text)["answers"] == answers


@pytest.mark.parametrize("encoding", framing.ENCODINGS)
def test_the_limit_applies_after_decoding(rigs, encoding):
    rig = rigs(**SMALL_BODIES)
    compress = (
        gzip.compress if encoding == "gzip" else pytest.importorskip("compression.zstd").compress
    )
    sent = [
        compress(BODY.ljust(4 << 20)),
        compress(BODY.ljust((4 << 20) + 1)),
        compress(BODY)[:-3],
        BODY,
    ]
    statuses = [
        rig.post(ASK, data=data, headers={"Content-Encoding": encoding}).status_code
        for data in sent
    ]
    assert statuses == [200, 413, 400, 400]


def test_a_body_is_inflated_no_further_than_it_is_reserved():
    def refuse(size):
        raise MemoryError(size)

    with pytest.raises(MemoryError) as refused:
        framing.decompress(gzip.compress(bytes(4 << 20)), "gzip", 4 << 20, refuse)
    assert refused.value.args[0] <= 1 << 16


def test_without_zstd_both_remedies_are_named(rig, monkeypatch):
    monkeypatch.setattr(framing, "ENCODINGS", ("gzip",))
    response = rig.post(ASK, data=BODY, headers={"Content-Encoding": "zstd"})
    assert response.status_code == 415
    assert "compression=False" in response.json()["error"] and "3.14" in response.json()["error"]


def test_continue_is_sent_only_after_auth(rig):
    with rig.connect() as sock:
        sock.sendall(post("Expect: 100-continue\r\nContent-Length: 5\r\n"))
        assert sock.recv(1 << 16).startswith(b"HTTP/1.1 401")
    with rig.connect() as sock:
        sock.sendall(good("Expect: 100-continue\r\n")[: -len(BODY)])
        assert sock.recv(1 << 16) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(BODY)
        assert read_reply(sock).status == 200


@pytest.mark.parametrize(
    "start", [b"GET /health HTTP/1.1\r\nX: ", post(AUTH + "Content-Length: 9999\r\n")]
)
def test_a_steady_trickle_does_not_extend_a_deadline(rig, monkeypatch, start):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.5)
    monkeypatch.setattr(connection, "BODY_SECONDS", 0.5)
    with rig.connect() as sock:
        sock.sendall(start)
        eventually(lambda: sock.send(b"a") and select.select([sock], [], [], 0)[0])
        assert read_reply(sock).status == 408
    assert rig.snapshot()["buffered_bytes"] == 0


def test_an_idle_connection_is_closed(rig, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.1)
    with rig.connect() as sock:
        sock.sendall(LIVE)
        assert read_to_end(sock).count(b"HTTP/1.1 200") == 1


def test_buffered_bytes_are_capped(rigs):
    rig = rigs(max_buffered_mib=16)
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(rig.connect()).sendall(post(f"{AUTH}Content-Length: {4 << 20}\r\n"))
        eventually(lambda: rig.snapshot()["buffered_bytes"] == 12 << 20)
        assert reason(rig.post(ASK, questions())) == "key_backlog"
    eventually(lambda: rig.post(ASK, questions()).ok)


def test_a_bug_is_a_json_500_whose_message_stays_out_of_the_log(rig, monkeypatch):
    def broken(stream, length):
        raise ZeroDivisionError(stream.read(length))

    monkeypatch.setattr(framing, "read_exactly", broken)
    assert reason(rig.post(ASK, questions(1, "confidential"))) == "internal_error"
    assert rig.logged(1, "internal_error")[0]["kind"] == "ZeroDivisionError"
    assert "confidential" not in rig.log_text()
    assert rig.snapshot()["buffered_bytes"] == 0


def test_starting_needs_no_name_lookup(rigs, monkeypatch):
    for name in "getfqdn", "gethostbyaddr", "gethostbyname":
        monkeypatch.delattr(socket, name)
    assert rigs().post(ASK, questions()).ok


def test_ipv6(rigs):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    rig = rigs(bind="::1")
    assert rig.url.startswith("http://[::1]:") and rig.post(ASK, questions()).ok


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_is_served_past_silent_clients_and_its_certificate_reloads(rigs, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"

    def new_certificate():
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=seat"
        )
        names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
        subprocess.run([*command.split(), *names], check=True, capture_output=True)

    new_certificate()
    rig = rigs(tls_cert=cert, tls_key=key, **SMALL_BODIES)
    with rig.connect(), rig.connect() as plain:
        plain.sendall(LIVE)
        assert rig.url.startswith("https://") and rig.post(ASK, questions(), verify=cert).ok
    assert rig.post(ASK, data=bytes(5 << 20), verify=cert).status_code == 413
    new_certificate()
    rig.gateway.reload()
    key.write_text("broken")
    rig.gateway.reload()
    assert rig.logged(1, "tls_not_reloaded") and rig.get("/health", verify=cert).ok


def test_a_drain_finishes_what_was_accepted(rigs):
    rig = rigs(max_calls=1, drain_seconds=PATIENCE, relay=True)
    release = rig.hold()
    futures = [rig.post_later(ASK, questions(2, str(index))) for index in range(3)]
    rig.wait_queued(2)
    with rig.connect() as idle:
        idle.sendall(LIVE)
        read_reply(idle)
        stopping = threading.Thread(target=rig.gateway.stop)
        stopping.start()
        rig.logged(1, "draining")
        with pytest.raises(ConnectionRefusedError):
            rig.connect()
        assert idle.recv(1) == b""
    release.set()
    assert {
        (future.result().status_code, future.result().headers["Connection"]) for future in futures
    } == {(200, "close")}
    stopping.join()
    assert rig.logged(1, "stopped")[0]["drained"] is True


def test_a_drain_that_runs_out_of_time_still_answers(rigs):
    rig = rigs(max_calls=1, drain_seconds=0.1)
    rig.hold()
    futures = [rig.post_later(ASK, questions(1, str(index))) for index in range(2)]
    rig.wait_queued(1)
    rig.hold(rig.vllm, "/tokenize")
    futures.append(rig.post_later(ASK, questions(1, "still being counted")))
    eventually(lambda: "still being counted" in str(rig.vllm.seen.copy()))
    rig.gateway.stop()
    assert [reason(future.result()) for future in futures] == [
        "shutting_down",
        "shutting_down",
        "no_replica",
    ]


def test_mangled_bytes_get_no_5xx_and_hang_nothing(rig):
    rng = random.Random(5)
    seeds = [
        good(),
        good("Content-Encoding: gzip\r\n", gzip.compress(BODY, mtime=0)),
        chunked(b"2\r\n{}\r\n0\r\n\r\n"),
        LIVE,
    ]
    inserts = [
        b"\r\n",
        b"\n",
        b"\r",
        b"\0",
        b" ",
        b":",
        b"\xff",
        b"-",
        b"9",
        b"Expect: 100-continue\r\n",
        b"%",
        b"",
    ]
    statuses = set()
    for _ in range(1000):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 0, 1, 5])] = rng.choice(inserts)
        with rig.connect() as sock, suppress(ConnectionResetError):
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)
            statuses |= {
                int(reply[:3])
                for reply in read_to_end(sock).split(b"HTTP/1.1 ")[1:]
                if reply[:3].isdigit()
            }
    assert {200, 400, 401, 422} <= statuses and max(statuses) < 500
    eventually(lambda: rig.gateway.server.connections == 0)
