"""Format user-supplied text and counts for messages and spreadsheets."""

import unicodedata


def escape_unprintable(text: str) -> str:
    """Escape control characters in `text`, so that names from users' files cannot send them to a terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def escape_formula(cell: str, prefix: str = "'") -> str:
    """Prepend `prefix` if a spreadsheet would evaluate `cell` as a formula."""
    first_character = unicodedata.normalize("NFKC", cell.lstrip()[:1])
    is_formula = first_character.startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r", "\n"))
    return prefix + cell if is_formula else cell


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('x', 's')) else 's'}"
