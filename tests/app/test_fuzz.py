"""Schemathesis sends what the server's own OpenAPI document allows, and what it forbids.

For a longer run: FUZZ_EXAMPLES=500 FUZZ_SEED=1 FUZZ_PHASES=coverage,fuzzing.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

OPTIONS = {
    "--checks": "not_a_server_error",
    "--phases": os.getenv("FUZZ_PHASES", "fuzzing"),
    "--max-examples": os.getenv("FUZZ_EXAMPLES", "12"),  # for each route
    "--seed": os.getenv("FUZZ_SEED", "0"),
    "--generation-database": "none",
    "--exclude-path": "/v1/cache/events",  # it never ends
    "--request-timeout": "300",
    "--suppress-health-check": "all",  # some go by the clock
}
HOOKS = {"SCHEMATHESIS_HOOKS": str(Path(__file__).parents[1] / "support/fuzz_hooks.py")}
INFERENCE = "completions", "chat/completions", "responses", "embeddings", "hidden_states"


def test_nothing_gets_a_server_error(server, tmp_path):
    earlier = len(server.log)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += [word for option in OPTIONS.items() for word in option]
    assert subprocess.run(command, cwd=tmp_path, env=os.environ | HOOKS).returncode == 0
    log = server.log[earlier:]
    assert "Traceback" not in log  # a failure inside a stream has no status
    assert set(re.findall(r'POST /v1/(\S+) \S+" 200', log)) >= set(INFERENCE)
