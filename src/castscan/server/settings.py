"""Server configuration."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServerSettings:
    token: str | None = None
    max_upload_bytes: int = 64 * 10**6
    stall_timeout_seconds: float = 10  # an upload that sends nothing for this long releases its queue slot
    upload_timeout_seconds: float = 120
