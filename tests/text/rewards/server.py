"""An OpenAI-compatible server on loopback, whose replies a test chooses, and scoring texts without a model."""

import json
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from alignrl import Processes, Reward
from alignrl_text import Episode, PythonReward, Turn, with_rewards

PATIENCE = 20
"""Seconds after which a wait in a test has failed."""


@dataclass
class Raw:
    status: int = 200
    body: str = "{}"
    headers: dict = field(default_factory=dict)
    trickles: bool = False


def said(content, finish_reason="stop"):
    return Raw(body=json.dumps({"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        material = json.loads(request["messages"][-1]["content"])
        server.requests.append(request | {"path": self.path, "key": self.headers["Authorization"]} | material)
        reply = server.answer(material["completion"], server.asked().count(material["completion"]))
        if reply is None:
            self.close_connection = True
            return
        reply = said(reply) if isinstance(reply, str) else reply
        body = reply.body.encode()
        with suppress(OSError):  # the client has given up
            self.send_response(reply.status)
            for name, value in {"Content-Length": len(body) + 10**6 * reply.trickles, **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            while reply.trickles and not server.closing.wait(0.02):
                self.wfile.write(b" ")
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """`answer(completion, attempt)` gives the judge's words, a `Raw` response, or None to hang up."""

    request_queue_size = 128

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.requests, self.closing = answer, [], threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def handle_error(self, *_):
        if not isinstance(sys.exception(), ConnectionError):
            raise

    def asked(self):
        return [request["completion"] for request in self.requests]


@contextmanager
def serving(answer):
    with Server(answer) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def as_reward(function, **options):
    reward = function if isinstance(function, Reward) else PythonReward(function=function, **options)
    reward.verify({})
    return reward


def scored(texts, *rewards, **row):
    """One group of completions, after the rewards have scored it."""
    episodes = [Episode({"prompt": "?"} | row, 0, (Turn([1], [2]),), text=text) for text in texts]
    return with_rewards(episodes, [*map(as_reward, rewards)], Processes())


def totals(texts, *rewards, **row):
    return [episode.reward for episode in scored(texts, *rewards, **row)]
