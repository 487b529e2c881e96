"""Servers on loopback that stand in front of an object store, or for a cloud's token service."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@contextlib.contextmanager
def answering(answer, tls=None):
    """`answer(method, path, headers, body)` gives a status, headers and a body. Gives the server's address."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def serve(self):
            headers = {name.lower(): value for name, value in self.headers.items()}
            body = self.rfile.read(int(headers.get("content-length", 0)))
            status, headers, body = answer(self.command, self.path, headers, body)
            self.send_response_only(status)
            headers = {name.title(): value for name, value in headers.items() if name.lower() != "transfer-encoding"}
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name if not name.startswith("X-Ms-") else name.lower(), value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def forward(endpoint, method, path, headers, body):
    own = {name: value for name, value in headers.items() if name not in ("host", "expect")}
    with contextlib.closing(http.client.HTTPConnection(urlsplit(endpoint).netloc)) as connection:
        connection.request(method, path, body, own)
        answer = connection.getresponse()
        return answer.status, dict(answer.headers), answer.read()


def refused(status, code):
    """As S3 and Azure word it. Google's library takes any text."""
    headers = {"Content-Type": "application/xml", "x-ms-error-code": code}
    return status, headers, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
