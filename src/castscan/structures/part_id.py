"""Normalize part ids as scanners and PLCs send them."""

from castscan.errors import CastscanError

PART_ID_PADDING = " \t\r\n\0"


def normalize_part_id(part_id: str | None) -> str | None:
    """Strip terminators and padding. Return None for a blank id."""
    if part_id is None:
        return None
    part_id = decode_text(part_id.encode(errors="surrogateescape")).strip(PART_ID_PADDING)
    if any(character in part_id for character in "\r\n\0"):
        raise CastscanError(f"part_id {part_id!r} contains a line break or NUL, so it may be two ids")
    return part_id or None


def decode_text(content: bytes) -> str:
    """Decode as Starlette does a form field: UTF-8, or else Latin-1, which keeps distinct ids distinct."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("latin-1")
