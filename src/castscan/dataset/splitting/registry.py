"""The split registry: a CSV file, tracked in git, that pins each image to its first assigned split."""

import csv
from pathlib import Path

from castscan.dataset.manifest import SPLITS, Dataset, Split
from castscan.errors import CastscanError
from castscan.files import write_atomically
from castscan.params.split import SplitParams

_DIGEST_LENGTH = 16


class SplitRegistry:
    """Keyed by content digest, so that renaming an image does not change its split. Removed images keep their rows."""

    def __init__(self, path: Path, params: SplitParams) -> None:
        self._path = path
        # Compared literally with the line in users' committed files: any change in spelling resets their splits.
        self._params_header = (
            f"# val={params.val_fraction} test={params.test_fraction} seed={params.seed} "
            f"keep_given={params.use_predefined_splits}"
        )
        self._rows: dict[str, tuple[Split, str]] = {}
        self.is_reset = False
        if path.exists():
            self._read_rows()

    def _read_rows(self) -> None:
        lines = self._path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        for line_number, cells in enumerate(csv.reader(lines), 1):
            if not any(cells) or cells[0].startswith("#") or cells[0] == "photo":
                continue
            if len(cells) != 3 or cells[1] not in SPLITS:
                raise CastscanError(
                    f"{self._path}, line {line_number}: expected a digest, a split and a file. Restore the file from "
                    "git; after a merge conflict, keep the rows of both sides. Deleting the file reassigns every image."
                )
            self._rows.setdefault(cells[0], (SPLITS[SPLITS.index(cells[1])], cells[2].removeprefix("./")))
        params_headers = [line.rstrip(", ") for line in lines if line.startswith("#")]
        if self._rows and params_headers and self._params_header not in params_headers:
            self._rows, self.is_reset = {}, True

    def get_previous_splits(self, dataset: Dataset) -> dict[str, Split]:
        current_digests = {sample.digest[:_DIGEST_LENGTH] for sample in dataset.samples}
        # An edited or re-encoded image has a new digest, so it is matched by its file name.
        split_by_file = {file: split for digest, (split, file) in self._rows.items() if digest not in current_digests}
        split_by_digest = {digest: split for digest, (split, _) in self._rows.items()}
        previous_splits = {
            sample.file: split_by_digest.get(sample.digest[:_DIGEST_LENGTH]) or split_by_file.get(sample.file)
            for sample in dataset.samples
        }
        return {file: split for file, split in previous_splits.items() if split}

    def save(self, dataset: Dataset, splits: dict[str, Split]) -> None:
        # Exact duplicates have one row. The last write wins, so test takes precedence over val, and val over train.
        for sample in sorted(dataset.samples, key=lambda sample: SPLITS.index(splits[sample.file])):
            self._rows[sample.digest[:_DIGEST_LENGTH]] = splits[sample.file], sample.file
        rows = sorted((file, digest, split) for digest, (split, file) in self._rows.items())
        with (
            write_atomically(self._path) as temporary_path,
            temporary_path.open("w", encoding="utf-8", newline="") as stream,
        ):
            stream.write(f"{self._params_header}\nphoto,split,file\n")
            # The ./ prefix prevents a spreadsheet from evaluating a file name as a formula.
            csv.writer(stream, lineterminator="\n").writerows(
                (digest, split, f"./{file}") for file, digest, split in rows
            )
