"""A moto S3 server behind a proxy that counts requests and injects faults. Both listen on loopback."""

import http.client
import logging
import threading
from collections import Counter
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from moto.server import ThreadedMotoServer


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` returns None, a status to answer with, or "cut" to drop the link in mid-answer."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self.moto.start()
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.fault, self.served, self.injected = lambda method, path: None, [], 0
        self.uploads = []  # the paths to which bytes were sent

    def fail_every(self, period, fault=503):
        """No request fails twice in a row, so that none can run out of attempts by chance."""
        count, failed = 0, set()

        def choose(*request):
            nonlocal count
            count += 1
            fails = count % period == 0 and request not in failed
            (failed.add if fails else failed.discard)(request)
            return fault if fails else None

        self.fault = choose

    def downloads(self, suffix=".arrow"):
        return Counter(path for method, path in self.served if method == "GET" and path.endswith(suffix))

    def close(self):
        self.shutdown()
        self.server_close()
        self.moto.stop()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body, request = self.rfile.read(int(self.headers["Content-Length"] or 0)), (self.command, unquote(self.path))
        with self.server.lock:
            fault = self.server.fault(*request)
            self.server.injected += fault is not None
            if fault is None:
                self.server.served.append(request)
                self.server.uploads += [request[1]] * (self.command == "PUT" and bool(body))
        if isinstance(fault, int):
            code = {403: "AccessDenied", 503: "ServiceUnavailable"}[fault]
            content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            status, headers = fault, [("Content-Length", len(content))]
        else:
            with closing(http.client.HTTPConnection(*self.server.moto.get_host_and_port())) as link:
                link.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
                answer = link.getresponse()
                status, headers, content = answer.status, answer.getheaders(), answer.read()
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "server"):
                self.send_header(name, value)
        self.end_headers()
        if fault == "cut":
            content, self.close_connection = content[: len(content) // 2], True
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def handle(self):
        with suppress(ConnectionError):  # a client was killed
            super().handle()

    def log_message(self, *arguments):
        pass


def finish_downloads():
    for thread in threading.enumerate():
        if thread.name == "jagline-download":
            thread.join()
