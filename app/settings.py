"""The HTTP server's own settings. The engine's are in `EngineConfig`."""

import errno
import ipaddress
from dataclasses import dataclass

from kvlens.app.tenants import Keys
from kvlens.errors import ConfigError


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    served_model_name: str | None
    chat_template: str | None
    no_auth: bool
    pin_quota: float
    stall_timeout: float | None
    keys: Keys

    def __post_init__(self) -> None:
        if not (is_loopback(self.host) or self.keys or self.no_auth):
            raise ConfigError(
                f"--host {self.host} lets other machines in, and they could read cached prompts. "
                "Give --api-key, --api-keys-file, or --no-auth."
            )

    def unusable(self, error: OSError | UnicodeError) -> ConfigError:
        """For an address that cannot be listened at."""
        cause = getattr(error, "strerror", None) or error
        in_use = getattr(error, "errno", None) == errno.EADDRINUSE
        advice = (
            "Stop what is using it, or give another --port" if in_use else "Check --host and --port"
        )
        return ConfigError(f"Cannot use {self.host}:{self.port}: {cause}. {advice}.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
