"""What both stub servers share: a listener that can be killed, a log and scripted faults."""

import json
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from email.message import Message
from http.client import responses
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any, NamedTuple, Self

POLL_SECONDS = 0.02  # how soon a wait notices that its server has stopped or its client has left
SEEN_LIMIT = 10_000


class Request(NamedTuple):
    method: str
    path: str
    headers: Message
    body: Any  # parsed JSON, or the raw bytes if it did not parse
    connection: socket.socket
    arrival: float

    def raise_if_abandoned(self) -> None:
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        if poller.poll(0) and not self.connection.recv(1, socket.MSG_PEEK):
            raise ConnectionAbortedError

    def sleep(self, seconds: float) -> None:
        """Lets the time pass, unless the client leaves."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, POLL_SECONDS))
            self.raise_if_abandoned()


class Reply(NamedTuple):
    status: int
    # Text and bytes are sent as they are, a generator of text in chunks, anything else as JSON.
    body: Any
    content_type: str = "application/json"


class Fault(NamedTuple):
    status: int | None = None
    body: Any = None
    delay: float = 0.0
    hold: threading.Event | None = None
    drop: bool = False
    edit: Callable[[Any], Any] | None = None


class Server:
    """Has its port from construction, and refuses connections until `start`."""

    def __init__(
        self, host: str, port: int, *, record: bool, idle_seconds: float | None = None
    ) -> None:
        self.seen: deque[tuple[str, Any]] = deque(maxlen=SEEN_LIMIT if record else 0)
        self._faults: dict[str, deque[tuple[Fault, int | None]]] = {}
        self._faults_lock = threading.Lock()
        self._stopped = threading.Event()
        self._listener = _Listener(host, port, self._serve, idle_seconds)
        self._accepting = threading.Thread(
            target=self._listener.serve_forever, args=(POLL_SECONDS,), daemon=True
        )
        self.port: int = self._listener.server_address[1]
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def answer(self, request: Request) -> Reply:
        raise NotImplementedError

    def start(self) -> Self:
        if not self._accepting.is_alive():
            self._listener.server_activate()
            self._accepting.start()
        return self

    def stop(self) -> None:
        """Ends as a killed process would: open connections are cut, and no reply is finished."""
        self._stopped.set()
        if self._accepting.is_alive():
            self._listener.shutdown()
        self._listener.server_close()
        for connection in self._listener.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def script(
        self,
        path: str,
        *,
        times: int | None = 1,
        status: int | None = None,
        body: Any = None,
        delay: float = 0.0,
        hold: threading.Event | None = None,
        drop: bool = False,
        edit: Callable[[Any], Any] | None = None,
    ) -> None:
        """Disturbs the next `times` requests for `path` (None: until cleared).

        Faults apply in the order scripted. A disturbed request waits for `hold` and for `delay`
        seconds. Then it is dropped, or gets `status` and `body` with no work done, or gets its
        normal reply, passed through `edit`.
        """
        if times is not None and times <= 0:
            return
        fault = Fault(status, body, delay, hold, drop, edit)
        with self._faults_lock:
            self._faults.setdefault(path, deque()).append((fault, times))

    def clear_faults(self) -> None:
        with self._faults_lock:
            self._faults.clear()

    def _take_fault(self, path: str) -> Fault | None:
        with self._faults_lock:
            faults = self._faults.get(path)
            if not faults:
                return None
            fault, times = faults[0]
            if times == 1:
                faults.popleft()
            elif times is not None:
                faults[0] = (fault, times - 1)
            return fault

    def _serve(self, request: Request) -> Reply:
        # Taken first, so that a test which has seen its request arrive can script the next one.
        fault = self._take_fault(request.path)
        if request.method == "POST":
            self.seen.append((request.path, request.body))
        if fault is None:
            return self.answer(request)
        while fault.hold and not fault.hold.wait(POLL_SECONDS) and not self._stopped.is_set():
            pass
        if self._stopped.wait(fault.delay) or fault.drop:
            raise ConnectionAbortedError
        if fault.status is not None or fault.body is not None:
            return Reply(
                fault.status or 200,
                {"detail": "scripted fault"} if fault.body is None else fault.body,
            )
        reply = self.answer(request)
        return reply._replace(body=fault.edit(reply.body)) if fault.edit else reply


class _Listener(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(
        self, host: str, port: int, serve: Callable[[Request], Reply], idle_seconds: float | None
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.serve = serve
        self.idle_seconds = idle_seconds
        self.connections: set[socket.socket] = set()
        super().__init__((host, port), _Handler, bind_and_activate=False)
        try:
            # HTTPServer's own method looks up the host's name, which stalls without DNS.
            TCPServer.server_bind(self)
        except OSError:
            self.server_close()
            raise

    def process_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(self.idle_seconds)
        self.connections.add(request)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self.connections.discard(request)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A cut connection is routine; anything else is a bug worth seeing.
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Listener

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or "Transfer-Encoding" in self.headers:
            self.close_connection = True
            self._send(Reply(411, {"detail": "send a Content-Length"}))
            return
        body = self.rfile.read(int(length))
        arrival = time.monotonic()
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
        path = self.path.partition("?")[0]
        request = Request(self.command, path, self.headers, body, self.connection, arrival)
        self._send(self.server.serve(request))

    do_GET = do_POST

    def _send(self, reply: Reply) -> None:
        status, body, content_type = reply
        head = f"HTTP/1.1 {status} {responses.get(status, '')}\r\nContent-Type: {content_type}\r\n"
        if self.close_connection:
            head += "Connection: close\r\n"
        if isinstance(body, Generator):
            with closing(body):  # frees what the generator holds as soon as a write fails
                self.wfile.write(f"{head}Transfer-Encoding: chunked\r\n\r\n".encode())
                for chunk in map(str.encode, body):
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")
            return
        if not isinstance(body, str | bytes):
            body = json.dumps(body, separators=(",", ":"))
        if isinstance(body, str):
            body = body.encode()
        self.wfile.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
