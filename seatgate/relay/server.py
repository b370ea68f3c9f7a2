"""The relay's listener, which a shim takes for its vLLM."""

import socket

from seatgate.errors import Refusal
from seatgate.relay.proxy import Relay
from seatgate.web.messages import Reply, Request, refusal_reply
from seatgate.web.server import Server

MAX_BODY_BYTES = 64 << 20
MAX_CONNECTIONS = 2048  # a shim keeps one for each of its threads


def relay_server(relay: Relay, listener: socket.socket) -> Server:
    """A server of its own: callers' connections cannot starve it, and it outlives their drain."""

    def respond(request: Request) -> Reply:
        try:
            body = request.read_body(MAX_BODY_BYTES, lambda _: None)
        except Refusal as refusal:
            return refusal_reply(refusal)
        target = f"{request.path}?{request.query}" if request.query else request.path
        status, content_type, reply = relay.answer(request.method, target, request.headers, body)
        return Reply(status, reply, content_type)

    return Server(listener, respond, max_connections=MAX_CONNECTIONS)
