"""A server on loopback that speaks the training routes, and whose requests end when the test says so."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgpack

STEP = {"grad_norm": 1.0, "passes": 1}


def receipt(request_id, status="queued", error=None):
    return {"id": request_id, "kind": "optim_step", "adapter": "a", "seq": 1, "status": status, "error": error}


def problem(code):
    return {"code": code, "message": f"It is {code}."}


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.calls.append((self.command, self.path))
        if refusal := server.refuse(self.path):
            self.reply(refusal[0], json.dumps({"error": problem(refusal[1])}).encode())
        elif len(body) > server.max_body:
            limit = {"Pissa-Max-Body-Bytes": server.max_body}
            self.reply(413, json.dumps({"error": problem("too_large")}).encode(), limit)
        elif self.path == "/v1/futures/wait":
            self.reply(200, msgpack.packb(server.wait(**json.loads(body))))
        elif self.path.endswith("/cancel"):
            self.reply(200, json.dumps(server.cancel(self.path.split("/")[3])).encode())
        elif self.path.startswith("/v1/batches/"):
            server.parts[self.path] = body and msgpack.unpackb(body)
            self.reply(204, b"")
        else:
            server.bodies.append(body)
            self.reply(202, json.dumps(receipt(f"request-{len(server.bodies)}")).encode())

    def reply(self, status, body, headers=None):
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in (self.server.headers | (headers or {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_PUT = do_DELETE = answer


class StandIn(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.headers, self.max_body = f"http://127.0.0.1:{self.server_port}", {"Pissa-Protocol": 2}, 2**30
        self.calls, self.waits, self.bodies, self.parts, self.ended, self.errors = [], [], [], {}, {}, {}
        self.refuse = lambda path: None
        self._changed = threading.Condition()

    def end(self, *futures):
        """Each one's `step` is the number in its id."""
        with self._changed:
            for future in futures:
                result = STEP | {"step": int(future.id.removeprefix("request-"))}
                self.ended[future.id] = receipt(future.id, "succeeded") | {"result": result}
            self._changed.notify_all()

    def cancel(self, request_id):
        with self._changed:
            self._changed.notify_all()
            return self.ended.setdefault(request_id, receipt(request_id, "failed", problem("cancelled")))

    def wait(self, ids, wait):
        with self._changed:
            self.waits.append(ids)
            self._changed.wait_for(lambda: set(ids) & {*self.ended, *self.errors}, wait)
            errors = {each: problem(self.errors[each]) for each in ids if each in self.errors}
            return {"futures": [self.ended[each] for each in ids if each in self.ended], "errors": errors}


@contextmanager
def running_stand_in():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
