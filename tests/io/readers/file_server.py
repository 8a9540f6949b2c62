"""Serves local files on loopback, with ranges and with the faults that a JSON file lists.

It runs as a process of its own: rasterio can hold the GIL during a request, which a thread could then never answer.
"""

import json
import re
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

RULES, LOG = map(Path, sys.argv[1:])
seen, busy, lock = Counter(), set(), threading.Lock()


def choose_fault(rules, path, first_byte, authorization):
    """A status, "cut" for half a body, "drop" for no answer, or None."""
    if "token" in rules and rules["token"] not in f"{path} {authorization}":
        return 403
    if rules.get("anonymous") and authorization:
        return 403
    if rules.get("match", "") not in path or (rules.get("after_header") and not first_byte):
        return None
    seen[path] += 1
    return rules.get("fault") if rules.get("skip", 0) < seen[path] <= rules.get("times", 1e9) else None


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        rules, authorization = json.loads(RULES.read_text()), self.headers.get("Authorization", "")
        file = Path(unquote(self.path.partition("?")[0]).removeprefix(rules.get("bucket", "")))
        content = file.read_bytes() if file.is_file() else b""
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        first, last = (int(span[1]), min(int(span[2]), len(content) - 1)) if span else (0, len(content) - 1)
        with lock, LOG.open("a") as log:
            busy.add(self)
            fault = choose_fault(rules, self.path, first, authorization) if content else 404
            sent = [first, last + 1 if self.command == "GET" else first]
            entry = {"path": self.path, "fault": fault, "busy": len(busy), "auth": authorization, "sent": sent}
            print(json.dumps(entry), file=log)
        time.sleep(rules.get("delay", 0))
        busy.remove(self)
        if fault == "drop":
            return
        refusal = (
            f'<?xml version="1.0"?><Error><Code>Refused</Code><Message>Access Denied {authorization}</Message></Error>'
        )
        refusal = refusal if "bucket" in rules else f"refused {self.path} {authorization}"
        body = refusal.encode() if isinstance(fault, int) else content[first : last + 1]
        self.send_response(fault if isinstance(fault, int) else 206 if span else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
        self.end_headers()
        self.wfile.write(body[: len(body) // (1 + (fault == "cut"))] * (self.command == "GET"))

    do_GET = do_HEAD = answer

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
