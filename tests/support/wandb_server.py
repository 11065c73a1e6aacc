"""A server on loopback that speaks as much of wandb's protocol as the real client needs to upload a run."""

import base64
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    def __init__(self, key):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.key, self.requests, self.runs, self._lines = key, 0, {}, {}
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def history(self):
        return [json.loads(self._lines[offset]) for offset in sorted(self._lines)]

    def stream(self, body):
        """As on the real server, a line replaces the one at its offset."""
        chunk = body.get("files", {}).get("wandb-history.jsonl", {"offset": 0, "content": []})
        self._lines |= enumerate(chunk["content"], chunk["offset"])
        return {}

    def answer(self, query, variables):
        if "RunResumeStatus" in query:
            return {"model": {"id": "p", "name": "p", "bucket": self._resumed(variables["name"])}}
        if "upsertBucket" in query:
            run = self.runs.setdefault(variables["name"], {})
            run |= {key: value for key, value in variables.items() if value is not None}
            project = {"id": "p", "name": run["project"], "entity": {"id": "e", "name": "lab"}}
            bucket = {"id": "b", "name": run["name"], "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "createArtifact(" in query:
            sequence = {"latestArtifact": None}
            return {"createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": sequence}}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}}
        if "viewer" in query:
            return {"viewer": {"id": "u", "entity": "lab", "username": "ada", "flags": "{}", "teams": {"edges": []}}}
        return {"serverInfo": {"features": []}, "project": None}

    def _resumed(self, name):
        if name not in self.runs:
            return None
        tail = [json.dumps(line) for line in self.history[-1:]]
        return {
            "id": "b",
            "name": name,
            "config": self.runs[name]["config"],
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": "{}",
            "historyLineCount": len(self._lines),
            "historyTail": json.dumps(tail),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._reply(404, None)

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        if base64.b64encode(f"api:{self.server.key}".encode()).decode() not in self.headers.get("Authorization", ""):
            return self._reply(401, {"errors": [{"message": "user is not logged in"}]})
        body = json.loads(gzip.decompress(raw) if self.headers.get("Content-Encoding") == "gzip" else raw)
        if self.path.endswith("/file_stream"):
            return self._reply(200, self.server.stream(body))
        return self._reply(200, {"data": self.server.answer(body["query"], body.get("variables") or {})})

    def _reply(self, code, body):
        self.server.requests += 1
        self.send_response(code)
        self.end_headers()
        if body is not None:
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass
