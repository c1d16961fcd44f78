"""A reverse proxy on loopback, which serves an application under a prefix and can lose an answer."""

import threading
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/ops/flows"


class _Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        if not self.path.startswith(f"{PREFIX}/"):
            return self.send_error(404)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", self.server.target)) as upstream:
            upstream.request(self.command, self.path.removeprefix(PREFIX), body, dict(self.headers))
            answer = upstream.getresponse()
            content = answer.read()
            if self.server.is_down or (self.server.times_out and self.command == "POST"):
                self.server.times_out = False
                return self.send_error(504)
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = forward

    def log_message(self, *details):
        pass


class Gateway(ThreadingHTTPServer):
    """If it `times_out`, the next form is passed on, and answered with 504."""

    times_out = is_down = False

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target, self.url = target, f"http://127.0.0.1:{self.server_port}{PREFIX}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()
