"""`gs://`, against a stand-in for the four calls of Google's JSON API that TensorStore makes."""

import http.server
import itertools
import json
import re
import threading
import urllib.parse

import commands
import pytest

from tests_s3.server import LOOPBACK


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = query.get("name") or urllib.parse.unquote(url.path.partition("/o/")[2])
        with self.server.turn:
            status, headers, answer = self.answer(self.server.objects, name, query, body)
        self.send_response_only(status)
        for header in {"Content-Length": len(answer), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(answer)

    def answer(self, objects, name, query, body):
        def about(name):
            return {
                "name": name,
                "generation": str(objects[name][0]),
                "size": len(objects[name][1]),
            }

        if not name:
            start, end = query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
            items = [about(x) for x in sorted(objects) if start <= x < end]
            return 200, {}, json.dumps({"items": items}).encode()
        generation, value = objects.get(name, (0, b""))
        if self.command != "POST" and not generation:
            return 404, {}, b""
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, {}, b""
        if self.command == "DELETE":
            del objects[name]
            return 204, {}, b""
        if self.command == "POST":
            objects[name] = next(self.server.generations), body
        if query.get("alt") != "media":
            return 200, {}, json.dumps(about(name)).encode()
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, headers, value
        start, stop = int(span[1]), min(int(span[2] or len(value)) + 1, len(value))
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(value)}"
        return (206, headers, value[start:stop]) if start < stop else (416, {}, b"")

    do_GET = do_POST = do_DELETE = handle_any

    def log_message(self, *_):
        pass


@pytest.fixture
def gcs():
    with http.server.ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        server.objects, server.generations, server.turn = {}, itertools.count(1), threading.Lock()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_command_trains_resumes_and_exports(gcs, tmp_path):
    gcs.objects["text/notes.txt"] = next(gcs.generations), b"To be, or not to be.\n" * 50
    address = f"{LOOPBACK}:{gcs.server_port}"
    # TensorStore reads these once for a process. With the token it looks for no credentials.
    variables = {
        "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "made-up",
        "GCE_METADATA_ROOT": address,
        "MESHWRIGHT_CACHE": str(tmp_path),
    }
    line = "train gpt-tiny --cpu-devices 1 --batch 2 --sequence 8 --data gs://bucket/text --json"
    line += " --checkpoints gs://bucket/run --export gs://bucket/out --steps"
    for steps in (1, 2):
        done = commands.run(*line.split(), steps, **variables)
        assert done.returncode == 0, done.stderr
        assert [json.loads(x)["step"] for x in done.stdout.splitlines()] == [steps]
    assert {"/".join(name.split("/")[:2]) for name in gcs.objects} == {
        *("run/000001-step-1", "run/000002-step-2", "text/notes.txt"),
        *("out/config.json", "out/model.safetensors"),
    }
