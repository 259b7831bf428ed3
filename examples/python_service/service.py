"""Classifies digits over HTTP, with the wheel built from digits.onnx: service.py [PORT]"""

import json
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import digits
import numpy as np

MOST_BYTES = 1 << 16

model = digits.load(threads=1)  # the request threads share it


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            length = int(self.headers.get("Content-Length", 0))
            pixels = json.loads(self.rfile.read(min(max(length, 0), MOST_BYTES)))
            image = np.array(pixels, np.float32).reshape(1, 1, 8, 8)
        except (TypeError, ValueError):
            self.answer(HTTPStatus.BAD_REQUEST, {"error": "send a JSON list of 64 pixels"})
            return
        scores = model.run({"image": image})["scores"]
        self.answer(HTTPStatus.OK, {"digit": int(scores.argmax())})

    def answer(self, status: HTTPStatus, body: dict[str, object]) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() + b"\n")


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8000
    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
