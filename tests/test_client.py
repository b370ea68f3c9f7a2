"""The upstream client, against a server that follows a script."""

import socket
import threading
from contextlib import suppress

import pytest
from rig import ASK, PATIENCE, eventually, free_port, questions

from seatgate.web import client
from seatgate.web.client import Client, TimedOut, TransportError, Unreachable

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
CLOSE, SILENCE = "close", "silence"


class Scripted:
    """Each request gets the next step: bytes to send, CLOSE or SILENCE, or bytes and then CLOSE."""

    def __init__(self, *steps):
        self.steps, self.requests, self.connections, self.closed = list(steps), 0, 0, 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.client = Client(f"http://127.0.0.1:{self.listener.getsockname()[1]}")
        threading.Thread(target=self._accept, daemon=True).start()

    def get(self, seconds=PATIENCE):
        return self.client.request("GET", "/", None, seconds)

    def _accept(self):
        while self.steps:
            sock, _ = self.listener.accept()
            self.connections += 1
            threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        with sock, suppress(OSError):
            while sock.recv(1 << 16):
                self.requests += 1
                step = self.steps.pop(0)
                actions = step if isinstance(step, tuple) else (step,)
                if isinstance(actions[0], bytes):
                    sock.sendall(actions[0])
                if CLOSE in actions:
                    break
        self.closed += 1


def test_a_connection_is_reused_until_it_is_closed_or_old(monkeypatch):
    monkeypatch.setattr(client, "IDLE_SECONDS", 3600)
    monkeypatch.setattr(client, "JUST_USED_SECONDS", 0)
    server = Scripted(OK, (OK, CLOSE), OK, OK)
    assert [server.get().body, server.get().body, server.connections] == [b"{}", b"{}", 1]
    eventually(lambda: server.closed)
    assert (server.get().status, server.connections) == (200, 2)
    monkeypatch.setattr(client, "IDLE_SECONDS", 0)
    assert (server.get().status, server.connections, server.requests) == (200, 3, 4)


def test_only_a_reused_connection_is_retried_and_only_once():
    server = Scripted(OK, CLOSE, OK, CLOSE, CLOSE, CLOSE, OK)
    assert [server.get().status, server.get().status] == [200, 200]
    for requests in 5, 6:
        with pytest.raises(TransportError):
            server.get()
        assert server.requests == requests


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (SILENCE, TimedOut),
        (OK[:-1], TimedOut),
        ((OK[:-1], CLOSE), TransportError),
        (b"nonsense\r\n", TransportError),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n" + bytes(9999), TransportError),
    ],
    ids=["silence", "a stalled body", "a cut body", "not HTTP", "too large"],
)
def test_a_timeout_or_a_reply_that_began_is_never_retried(monkeypatch, step, error):
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 1000)
    server = Scripted(OK, step, OK)
    server.get()
    with pytest.raises(TransportError) as raised:
        server.get(0.5 if error is TimedOut else PATIENCE)
    assert (raised.type, server.requests) == (error, 2)


def test_chunked_and_unframed_replies_are_read_and_redirects_are_not_followed():
    server = Scripted(
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n1\r\n}\r\n0\r\n\r\n",
        b"HTTP/1.1 302 Found\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n",
        (b"HTTP/1.0 200 OK\r\n\r\n{}", CLOSE),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\n{}", CLOSE),
    )
    assert [(each.status, each.body) for each in (server.get() for _ in range(4))] == [
        *[(200, b"{}"), (302, b""), (200, b"{}"), (200, b"{}")]
    ]


def test_a_refused_connection_is_known_not_to_have_delivered():
    with pytest.raises(Unreachable):
        Client(f"http://127.0.0.1:{free_port()}").request("GET", "/", None, 1)


@pytest.mark.skipif(not hasattr(socket, "TCP_QUICKACK"), reason="Linux only")
def test_each_reply_is_acknowledged_at_once(monkeypatch):
    server, options, setsockopt = Scripted(OK, OK), [], socket.socket.setsockopt

    def spy(sock, level, option, value):
        if sock.getpeername() == server.listener.getsockname():
            options.append(option)
        setsockopt(sock, level, option, value)

    monkeypatch.setattr(socket.socket, "setsockopt", spy, raising=False)
    server.get(), server.get()
    assert options.count(socket.TCP_QUICKACK) == 2


def test_proxy_variables_are_ignored(rigs, monkeypatch):
    for name in "http_proxy", "HTTP_PROXY", "all_proxy":
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    assert rigs().post(ASK, questions()).ok
