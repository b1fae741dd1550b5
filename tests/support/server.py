"""A real `kvlens serve` process on loopback, and a tiny model for it that has a tokenizer."""

import contextlib
import copy
import http.client
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache
from hashlib import sha256
from pathlib import Path

import cbor2
import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from support.checkpoints import byte_tokenizer, tiny

COMMAND = [sys.executable, "-P", "-m", "kvlens", "serve"]
PATIENCE = 300  # seconds; a first start compiles the kernels
START, END = 256, 257
CALLER_HEADERS = b"Authorization", b"X-Cache-Salt"
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ opening }}{% endif %}"
)


@cache
def byte_model(name="llama"):
    folder = shutil.copytree(tiny(name), tiny(name).with_name(f"{name}-bytes"))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    generation = {"eos_token_id": [END], "top_k": 1, "repetition_penalty": 1.5}
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    return folder


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def events(response):
    """The JSON events of a whole stream."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *frames, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


def answer(connection):
    """The status and body of a request that `begin` sent."""
    with contextlib.closing(connection):
        reply = connection.getresponse()
        return reply.status, json.load(reply)


def _parsed_events(lines):
    for line in lines:
        assert line, "the stream was cut off"
        assert line != b":\n", "no event came before the heartbeat"
        if line.strip():
            yield json.loads(line.removeprefix(b"data: "))


def refusal(response, status=400):
    """The error of a response that must be one, in OpenAI's envelope."""
    assert response.status_code == status, response.text[:500]
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def block_hashes(tokens, salt=None, tenant=None):
    """By the documented recipe, with none of the server's code."""

    def digest(value):
        return sha256(cbor2.dumps(value, canonical=True)).digest()

    extra = [pair for pair in (("cache_salt", salt), ("tenant", tenant)) if pair[1]] or None
    chain = [digest("vllm-none-hash")]
    for start in range(0, len(tokens), 16):
        chain.append(digest((chain[-1], [*tokens[start : start + 16]], None if start else extra)))
    return [link.hex() for link in chain[1:]]


class Server:
    def __init__(self, process, log_path, key):
        self.process, self._log_path = process, log_path
        self.name, self.url = wait_for(self._announcement).groups()
        (self.engine,) = psutil.Process(process.pid).children()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0)

    @property
    def log(self):
        return self._log_path.read_text()

    def _announcement(self):
        assert self.process.poll() is None, self.log
        return re.search(r"Serving (.+) at (http://\S+)\n", self.log)

    def get(self, path, **options):
        return self._json(self.http.get(path, **options))

    def post(self, path, **body):
        return self._json(self.http.post(path, json=body))

    def complete(self, prompt, **body):
        return self.post("/v1/completions", prompt=prompt, **body)

    def delete(self, path):
        return self._json(self.http.delete(path))

    def listed(self, name, **params):
        """The `data` of a cache route."""
        return self.get(f"/v1/cache/{name}", params=params)["data"]

    def hit(self, prompt, **body):
        """Computes the prompt and generates nothing. Returns its cached tokens."""
        usage = self.complete(prompt, max_tokens=0, **body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    @contextlib.contextmanager
    def caller(self, key=None, salt=None):
        """The same server, as one who sends this key and this salt with every request."""
        headers = {"Authorization": key and f"Bearer {key}", "X-Cache-Salt": salt}
        headers = {name: value.encode() for name, value in headers.items() if value}
        other = copy.copy(self)
        options = {"timeout": 60, "trust_env": False, "verify": False}  # it loads no certificates
        with httpx.Client(base_url=self.url, headers=headers, **options) as other.http:
            yield other

    def begin(self, path, body=None, method="POST"):
        """Sends a request, and does not wait for its answer. Closing the result hangs up."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        own = (pair for pair in self.http.headers.raw if pair[0] in CALLER_HEADERS)
        headers = {"Content-Type": "application/json", **dict(own)}
        connection.request(method, path, body and json.dumps(body), headers)
        return connection

    @contextlib.contextmanager
    def watching(self):
        """The cache's events from now on, read only on demand, until the stream ends."""
        with contextlib.closing(self.begin("/v1/cache/events", method="GET")) as connection:
            reply = connection.getresponse()
            assert (reply.status, reply.readline()) == (200, b":\n")
            lines = iter(reply.readline, b"data: [DONE]\n")
            yield _parsed_events(lines)

    def metrics(self):
        """Each sample's value, summed over its labels."""
        totals = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals

    def sequences(self):
        metrics = self.metrics()
        return metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"]

    @contextlib.contextmanager
    def paused(self):
        """Holds the engine still, so that requests stay in flight with no race."""
        self.engine.suspend()
        try:
            yield
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.engine.resume()

    @contextlib.contextmanager
    def queueing(self):
        """Gives `begin` for a paused engine, which gets the requests in order once this ends.

        A step runs after the first read of the cache, if there is work for one.
        """

        def begin(*request):
            connection = self.begin(*request)
            for _ in range(2):  # later requests, so that the first has been acted on by now
                self.get("/health")
            return connection

        with self.paused():
            yield begin

    @staticmethod
    def _json(response):
        assert response.status_code == 200, response.text
        return response.json()


@contextlib.contextmanager
def serving(model, *flags, key=None):
    flags = ["--port", "0", "--cache-tokens", "4096", *flags, *(["--api-key", key] if key else [])]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*COMMAND, str(model), *flags], stdout=log, stderr=log)
        try:
            server = Server(process, Path(log.name), key)
            with server.http, server.openai:
                yield server
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
