"""A reverse proxy as operators put one before the server: it ends TLS and strips a path prefix."""

import http.client
import shutil
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.missing import missing

PREFIX = "/team/pissa"


class TlsProxy(ThreadingHTTPServer):
    """Requests in `to_lose`, as (method, path), reach the server, but the client gets a 504. Each counts once."""

    def __init__(self, port, folder):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream, self.certificate, self.to_lose = port, folder / "certificate.pem", set()
        self.url = f"https://127.0.0.1:{self.server_port}{PREFIX}"
        if not shutil.which("openssl"):
            missing("needs a certificate: `openssl` is not on PATH")
        request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
        outputs = ["-keyout", folder / "key.pem", "-out", self.certificate]
        subprocess.run(["openssl", *request.split(), *outputs], check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, folder / "key.pem")
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def handle_error(self, request, client_address):
        """A browser hangs up on connections that it opened in advance."""


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _forward(self):
        body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.path.removeprefix(PREFIX)
        if not self.path.startswith(f"{PREFIX}/"):
            return self.send_error(404)
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
            upstream.request(self.command, path, body, {**self.headers, "X-Forwarded-Proto": "https"})
            answer = upstream.getresponse()
            content = answer.read()
        if (self.command, path) in self.server.to_lose:
            self.server.to_lose.remove((self.command, path))
            return self.send_error(504)
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.wfile.write(content)

    do_GET = do_POST = do_DELETE = _forward

    def log_message(self, *_):
        pass


@contextmanager
def tls_proxy(port, folder):
    with TlsProxy(port, folder) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
