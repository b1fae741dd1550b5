"""Compiles a caller's grammar in a process of its own, before the server or the engine does.

Some small grammars take llguidance minutes, and a thread cannot be stopped. Python takes a tenth of
a second to start, so one process is kept, and forks for each trial.
"""

import hashlib
import os
import resource
import subprocess
import sys
from collections import deque
from contextlib import suppress
from functools import cache
from typing import NoReturn

from llguidance import LLMatcher, LLTokenizer

from kvlens.app import limits

BYTES = "byte"  # llguidance's own tokenizer, which takes no time to build
REMEMBERED = 4096


class Trials:
    def __init__(self) -> None:
        self._results: dict[bytes, bool] = {}
        self._idle: deque[subprocess.Popen[bytes]] = deque()

    def compiles_quickly(self, grammar: str, tokenizer_json: str) -> bool:
        """True also for one that is quickly refused. Each is JSON, on one line."""
        key = hashlib.sha256(grammar.encode()).digest()
        if (result := self._results.get(key)) is None:
            status = self._try(f"{grammar}\n{tokenizer_json}\n".encode())
            if status > 0:  # not a signal, so not the grammar's doing
                raise RuntimeError(f"{__name__} exited with status {status}")
            if len(self._results) >= REMEMBERED:
                self._results.clear()
            result = self._results[key] = status == 0
        return result

    def _try(self, lines: bytes) -> int:
        """The trial's exit status. It never waits for another's."""
        process = self._process()
        assert process.stdin and process.stdout
        process.stdin.write(lines)
        process.stdin.flush()
        status = int(process.stdout.readline())
        if self._idle:
            process.communicate()  # which ends it
        else:
            self._idle.append(process)
        return status

    def _process(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            if (process := self._idle.pop()).poll() is None:
                return process
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)


def _compile(grammar: str, tokenizer: LLTokenizer) -> NoReturn:
    try:
        # Processor time, so that a busy machine gives the same verdict.
        resource.setrlimit(resource.RLIMIT_CPU, (limits.GRAMMAR_SECONDS, limits.GRAMMAR_SECONDS))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask()
        os._exit(0)
    finally:
        os._exit(1)


def main() -> None:
    """Until its input closes, as it does when the server ends."""
    lines, load = (
        (line.decode().removesuffix("\n") for line in sys.stdin.buffer),
        cache(LLTokenizer),
    )
    for grammar in lines:
        tokenizer = load(next(lines))
        if not (child := os.fork()):
            _compile(grammar, tokenizer)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
