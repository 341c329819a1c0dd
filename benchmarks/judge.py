"""Time 64 judgements of 0.5 s each at the judge's defaults, with one in ten refused once. The goal is under 3 s.

The server is this script's own, on loopback. A refusal is a 429 that asks for a second's pause.
"""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from alignrl import Processes
from alignrl_text import Episode, Judge, Turn, with_rewards

COUNT, SECONDS, GOAL_SECONDS, REPEATS = 64, 0.5, 3.0, 5


class Server(ThreadingHTTPServer):
    request_queue_size = COUNT


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        number = int(json.loads(request["messages"][-1]["content"])["completion"])
        is_refused = number % 10 == 0 and number not in self.server.asked
        self.server.asked.append(number)
        time.sleep(0 if is_refused else SECONDS)
        body = json.dumps({"choices": [{"message": {"content": f"Score: {number % 11}"}}]}).encode()
        self.send_response(429 if is_refused else 200)
        if is_refused:
            self.send_header("Retry-After", "1")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def main():
    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    judge = Judge(base_url=f"http://127.0.0.1:{server.server_port}/v1", model="judge", rubric="Any.", api_key_env=None)
    judge.verify({})  # as a run does before it starts, which imports the client
    episodes = [Episode({"prompt": "Count."}, at, (Turn([0], [0]),), text=str(at)) for at in range(COUNT)]
    times = []
    for _ in range(REPEATS):
        server.asked, began = [], time.perf_counter()
        scored = with_rewards(episodes, [judge], Processes())
        times.append(time.perf_counter() - began)
        assert [episode.reward for episode in scored] == [at % 11 / 10 for at in range(COUNT)]
        print(f"{COUNT} judgements in {len(server.asked)} requests: {times[-1]:.2f} s")
    if max(times) >= GOAL_SECONDS:
        sys.exit(f"The slowest batch missed the goal of {GOAL_SECONDS:g} s.")


if __name__ == "__main__":
    main()
