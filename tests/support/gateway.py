"""A loopback server in front of MinIO, for the faults that MinIO does not have."""

import http.client
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Request(BaseHTTPRequestHandler):
    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        if answer := self.server.answer(self):  # or else the connection just ends
            status, headers, body = answer
            self.send_response_only(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_PUT = handle_any

    @property
    def puts_data(self):
        return self.command == "PUT" and self.path.endswith(".arrow")

    def forward(self):
        """MinIO's status, headers and body."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.minio.port)) as link:
            link.request(self.command, self.path, self.body, dict(self.headers))
            response = link.getresponse()
            return response.status, dict(response.headers), response.read()

    def refuse(self, status, code):
        """As S3 does, it repeats the request's headers, with the key's id and any token."""
        return status, {}, f"<Error><Code>{code}</Code><Sent>{self.headers}</Sent></Error>".encode()


class Gateway(ThreadingHTTPServer):
    """Set `answer` to a function of a `Request`. `requests` has each one's method and path."""

    def __init__(self, minio):
        super().__init__(("127.0.0.1", 0), Request)
        self.minio, self.answer, self.requests = minio, Request.forward, []
        self.endpoint = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
