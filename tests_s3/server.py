"""MinIO on loopback, behind a proxy that can fail."""

import contextlib
import http.client
import http.server
import os
import socket
import subprocess
import threading
import time

LOOPBACK = "127.0.0.1"
KEY, SECRET, BUCKET = "made-up", "made-up-secret", "bucket"


@contextlib.contextmanager
def minio(folder):
    """The port of a server that has one bucket."""
    (folder / "data" / BUCKET).mkdir(parents=True)
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    environment = {f"MINIO_{name}": value for name, value in settings.items()}
    environment |= {"PATH": os.environ["PATH"], "HOME": str(folder)}
    command = ["minio", "server", "--quiet", "--address", f"{LOOPBACK}:{port}", folder / "data"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(port):
                assert server.poll() is None
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


def _is_ready(port):
    with contextlib.suppress(OSError), _connection(port) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200


def _connection(port):
    return contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=60))


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(method, path)` gives a status to answer with, "drop", "lose the answer" or nothing."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__((LOOPBACK, 0), _Handler)
        self.upstream, self.faults = upstream, 0
        self.heal()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def heal(self):
        self.fault = lambda method, path: None

    def fail_for(self, seconds, how):
        end = time.monotonic() + seconds
        self.fault = lambda method, path: how if time.monotonic() < end else None

    def handle_error(self, *_):
        """Clients are killed on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        self.server.faults += bool(fault)
        status, headers, answer = fault, [("Content-Length", "0")], b""
        if fault in (None, "lose the answer"):
            with _connection(self.server.upstream) as connection:
                connection.request(self.command, self.path, body or None, dict(self.headers))
                response = connection.getresponse()
                status, headers, answer = response.status, response.getheaders(), response.read()
            if response.chunked:
                headers = [("Content-Length", len(answer)), ("Content-Type", "application/xml")]
        if isinstance(fault, str):
            self.close_connection = True
            return
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_HEAD = do_PUT = do_DELETE = forward

    def log_message(self, *_):
        pass
