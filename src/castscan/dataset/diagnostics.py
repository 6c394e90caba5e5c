"""Collect a dataset's errors and warnings, so that one run reports all of them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from castscan.errors import CastscanError
from castscan.text import escape_unprintable, format_count


@dataclass(frozen=True, order=True)
class Diagnostic:
    file: str  # relative to the dataset root; empty for a dataset-level diagnostic
    message: str
    hint: str

    def to_dict(self) -> dict[str, str]:
        """Serialize with the released keys of the audit JSON."""
        return {"file": self.file, "problem": self.message, "remedy": self.hint}


@dataclass
class Diagnostics:
    errors: list[Diagnostic] = field(default_factory=list)  # any error aborts the run
    warnings: list[Diagnostic] = field(default_factory=list)

    def add_error(self, file: str, message: str, hint: str) -> None:
        self.errors.append(Diagnostic(file, message, hint))

    def add_warning(self, file: str, message: str, hint: str) -> None:
        self.warnings.append(Diagnostic(file, message, hint))

    def raise_on_errors(self, dataset: object) -> None:
        if self.errors:
            raise CastscanError(
                f"{dataset} has {format_count(len(set(self.errors)), 'error')}.\n{format_diagnostics(self.errors)}"
            )


def format_diagnostics(diagnostics: Iterable[Diagnostic], max_lines_per_hint: int | None = None) -> str:
    """Format `diagnostics` grouped by hint, with up to `max_lines_per_hint` messages in each group."""
    messages_by_hint = defaultdict(list)
    for diagnostic in sorted(set(diagnostics)):
        messages_by_hint[diagnostic.hint].append(
            f"  {diagnostic.file}: {diagnostic.message}" if diagnostic.file else f"  {diagnostic.message}"
        )
    lines = []
    for hint, messages in messages_by_hint.items():
        lines += messages[:max_lines_per_hint]
        if max_lines_per_hint and len(messages) > max_lines_per_hint:
            lines.append(f"  and {len(messages) - max_lines_per_hint} more")
        lines.append(f"    -> {hint}")
    return "\n".join(map(escape_unprintable, lines))
