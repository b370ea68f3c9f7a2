"""What the tests of the client commands share."""

import base64
import io
import json
import os
import sys
from http.client import HTTPMessage
from types import SimpleNamespace

from rig import TOKEN, clean_environ

from seatgate.cli.main import main
from seatgate.web.client import Client, Response

PNG = base64.b64decode(  # one pixel
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)


def in_process(command, monkeypatch, capsys, folder):
    """A function that runs the command in this process, in `folder`, with only FRONT_TOKEN set."""
    monkeypatch.setattr(os, "environ", clean_environ(FRONT_TOKEN=TOKEN))
    monkeypatch.chdir(folder)

    def run(rig, *args, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main([command, *(["--url", rig.url] if rig else []), *map(str, args)])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


def watch_requests(monkeypatch):
    """Notes each request's path and body.

    Any `replies` are used first: a Response is given in the gateway's place, None lets the
    gateway answer, and a function is called with the gateway's response and returns another.
    """
    seen = SimpleNamespace(requests=[], replies=[])
    real = Client.request

    def request(self, method, path, body, seconds, *headers, **options):
        scripted = None
        if headers and "Authorization" in headers[0]:
            seen.requests.append((path, body))
            scripted = seen.replies.pop(0) if seen.replies else None
        if isinstance(scripted, Response):
            return scripted
        response = real(self, method, path, body, seconds, *headers, **options)
        return scripted(response) if scripted else response

    monkeypatch.setattr(Client, "request", request)
    return seen


def reply(status, body=b'{"error": "scripted"}', **headers):
    message = HTTPMessage()
    for name, value in headers.items():
        message[name.replace("_", "-")] = value
    return Response(status, message, body)


def budget_spent():
    detail = {"error_type": "budget_exhausted", "message": "the budget is spent until Monday"}
    return reply(429, json.dumps({"detail": detail}).encode(), Retry_After="3600")


def from_revision(revision):
    """A scripted reply: the gateway's own, as another revision's replica would have given it."""

    def edit(response):
        body = response.json()
        body["_admission"]["model_revision"] = revision
        return Response(response.status, response.headers, json.dumps(body).encode())

    return edit
