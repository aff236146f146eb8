"""A model hub on the loopback address, and a process whose hub client knows no other."""

import hashlib
import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a1" * 20


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        """An error's status and code, or the body."""
        hub, parts = self.server, unquote(urlsplit(self.path).path).strip("/").split("/")
        is_api = parts[:2] == ["api", "models"]
        owner, model, action, revision, *rest = [*parts[2 * is_api :], "", ""]
        name, path = f"{owner}/{model}", "/".join(filter(None, rest))
        if name not in hub.models:
            return 404, "RepoNotFound"
        if revision not in ("", "main", COMMIT):
            return 404, "RevisionNotFound"
        files = hub.models[name]
        if not is_api:
            if name in hub.gated:
                return 401, "GatedRepo"
            if path in files and self.command == "GET":
                hub.downloads.append(path)
            return files.get(path, (404, "EntryNotFound"))
        if action == "tree":
            value = [
                {"type": "file", "path": each, "size": len(data), "oid": _digest(data)}
                for each, data in files.items()
                if each.startswith(path)
            ]
        else:
            value = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
        return json.dumps(value).encode()

    def do_HEAD(self):
        answer = self._answer()
        status, code, body = (*answer, b"") if isinstance(answer, tuple) else (200, "", answer)
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": f'"{_digest(body)}"'}
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.models, self.gated, self.downloads = {}, set(), []

    def publish(self, folder):
        """Returns the model's name."""
        name = f"tests/model-{len(self.models)}"
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.models[name] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.downloads.clear()
        return name


def connect(port, home):
    """The client reads these when it is imported."""
    for key in [key for key in os.environ if key.startswith("HF_")]:
        del os.environ[key]
    os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{port}", HF_HOME=str(home))
    os.environ.update(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(DISABLE_SAFETENSORS_CONVERSION="1")


def final_norm(library, name, **options):
    """Loads a model with "turnout" or "transformers", and gives a tensor that tells it apart."""
    import transformers

    import turnout

    loader = turnout if library == "turnout" else transformers.AutoModelForCausalLM
    return loader.from_pretrained(name, **options).model.norm.weight.tolist()
