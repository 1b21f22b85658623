"""A fake W&B server on the loopback interface, which supports login, resume and upload."""

import gzip
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.history, self.exit_codes = defaultdict(dict), defaultdict(list), {}
        self.views, self.files, self.received_bytes = [], [], b""
        self.rejects_runs = False

    def resolve_operation(self, operation, variables):
        if operation == "RunResumeStatus":
            rows = [json.dumps(row) for row in self.history[variables["name"]]]
            bucket = {"id": "0", "name": variables["name"], "config": "{}", "wandbConfig": '{"t": {}}'}
            bucket |= {"historyTail": json.dumps(rows[-1:]), "historyLineCount": len(rows)}
            bucket |= {"eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]", "summaryMetrics": "{}"}
            return {"model": {"id": "0", "bucket": bucket if variables["name"] in self.runs else None}}
        if operation == "UpsertBucket" and not self.rejects_runs:
            name = variables.get("name") or variables["id"]
            self.runs[name] |= {key: value for key, value in variables.items() if value is not None}
            project = {"id": "0", "name": self.runs[name]["project"], "entity": {"id": "0", "name": "team"}}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if operation == "UpsertView2":
            self.views.append(variables)
            return {"upsertView": {"view": {"id": "0", "name": variables["name"]}}}
        if "Viewer" in operation or "Entity" in operation:
            return {"viewer": {"id": "0", "entity": "team", "username": "user", "flags": "{}"}}
        return None


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self._read_body())
        if self.path == "/graphql":
            operation = re.search(r"(?:query|mutation) (\w+)", body["query"])[1]
            data = self.server.resolve_operation(operation, body.get("variables"))
            status, content = (200, {"data": data}) if data else (400, {"errors": [{"message": "rejected"}]})
            return self._send_json(status, content)
        run_id = self.path.split("/")[-2]
        lines = body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        self.server.history[run_id] += map(json.loads, lines)
        if body.get("complete"):
            self.server.exit_codes[run_id] = body["exitcode"]
        return self._send_json(200, {})

    def do_PUT(self):
        self._read_body()
        self.server.files.append(self.path)
        self._send_json(200, {})

    def log_message(self, *_):
        pass

    def _read_body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.received_bytes += body
        return body

    def _send_json(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def serve_wandb(patch):
    with FakeServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        patch.setenv("WANDB_BASE_URL", server.url)
        patch.setenv("WANDB_MODE", "online")
        patch.setenv("WANDB_API_KEY", "0" * 40)
        yield server
        server.shutdown()
