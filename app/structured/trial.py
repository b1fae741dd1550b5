"""Compiles a caller's grammar in a process of its own, before the server or the engine does.

Some small grammars take llguidance minutes, and a thread cannot be stopped.
"""

import hashlib
import resource
import subprocess
import sys

from llguidance import LLMatcher, LLTokenizer

from kvlens.app import limits

BYTES = "byte"  # llguidance's own tokenizer, which takes no time to build
REMEMBERED = 4096


class Trials:
    def __init__(self) -> None:
        self._results: dict[bytes, bool] = {}

    def compiles_quickly(self, grammar: str, tokenizer_json: str) -> bool:
        """True also for one that is quickly refused. The grammar is JSON, on one line."""
        key = hashlib.sha256(grammar.encode()).digest()
        if (result := self._results.get(key)) is None:
            command = [sys.executable, "-P", "-m", __name__]
            given = f"{grammar}\n{tokenizer_json}".encode()
            status = subprocess.run(command, input=given, capture_output=True).returncode
            if status > 0:  # not a signal, so not the grammar's doing
                raise RuntimeError(f"{__name__} exited with status {status}")
            if len(self._results) >= REMEMBERED:
                self._results.clear()
            result = self._results[key] = status == 0
        return result


def main() -> None:
    grammar, _, tokenizer = sys.stdin.buffer.read().decode().partition("\n")
    # Processor time, so that a busy machine gives the same verdict.
    resource.setrlimit(resource.RLIMIT_CPU, (limits.GRAMMAR_SECONDS, limits.GRAMMAR_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    LLMatcher(LLTokenizer(tokenizer), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    main()
