"""A server on loopback that gives the same files as a web server, as S3, as Cloud Storage and as the Hub would."""

import json
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

HUB = "/api/datasets/org/name"


class ObjectStore(ThreadingHTTPServer):
    """`files` are below /web/, in the bucket `bucket` and in the dataset `org/name`."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        self.files, self.redirects, self.requests = {}, {}, []
        self.has_ranges = self.has_lengths = True
        self.before_content = lambda start: None  # It may give a status to answer with, or "cut".
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up in the middle of answers."""

    def environment(self):
        """With these, no library looks for credentials or endpoints anywhere else."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "HF_ENDPOINT": self.url,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        store, parts = self.server, urlsplit(self.path)
        path, query = unquote(parts.path), {key: values[0] for key, values in parse_qs(parts.query).items()}
        store.requests.append(self.path)
        listed = sorted(name for name in store.files if name.startswith(query.get("prefix", "")))
        if path in store.redirects:
            self.answer(302, headers={"Location": store.redirects[path]})
        elif path == "/bucket":
            items = (f"<Contents><Key>{name}</Key><Size>{len(store.files[name])}</Size></Contents>" for name in listed)
            self.answer(200, f"<ListBucketResult>{''.join(items)}</ListBucketResult>".encode())
        elif path.rstrip("/") == "/storage/v1/b/bucket/o":
            self.document({"kind": "storage#objects", "items": list(map(self.about, listed))})
        elif (name := path.removeprefix("/storage/v1/b/bucket/o/")) in store.files:
            self.document(self.about(name))
        elif path.startswith(f"{HUB}/tree/main"):
            self.document(list(map(self.about_on_hub, listed)))
        elif path.startswith(f"{HUB}/paths-info"):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            self.document([self.about_on_hub(name) for name in listed if name in unquote(body)])
        elif path in (HUB, f"{HUB}/revision/main"):
            self.document({"id": "org/name", "sha": "0" * 40})
        else:
            self.content(
                re.sub(r"^/(web|bucket|download/storage/v1/b/bucket/o|datasets/org/name/resolve/main)/", "", path)
            )

    do_HEAD = do_POST = do_GET

    def version(self, name):
        return str(zlib.crc32(self.server.files[name]))

    def about(self, name):
        return {
            "name": name,
            "bucket": "bucket",
            "size": str(len(self.server.files[name])),
            "generation": self.version(name),
        }

    def about_on_hub(self, name):
        return {"type": "file", "path": name, "size": len(self.server.files[name]), "oid": self.version(name)}

    def content(self, name):
        store = self.server
        if name not in store.files:
            return self.answer(404)
        asked = store.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        fault = self.command == "GET" and store.before_content(int(asked[1]) if asked else 0)
        if isinstance(fault, int) and fault:
            return self.answer(fault)
        data, headers = store.files[name], {"ETag": f'"{self.version(name)}"'}
        if asked:
            headers["Content-Range"] = f"bytes {asked[1]}-{asked[2]}/{len(data)}"
            data = data[int(asked[1]) : int(asked[2]) + 1]
        return self.answer(206 if asked else 200, data, headers, len(data) // 2 if fault == "cut" else None)

    def document(self, value):
        self.answer(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def answer(self, status, body=b"", headers=None, cut=None):
        self.send_response(status)
        for key, value in (
            (headers or {}) | ({"Content-Length": len(body)} if self.server.has_lengths else {})
        ).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut])
