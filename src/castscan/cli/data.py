"""`castscan check` and `castscan convert`."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from castscan.errors import CastscanError

if TYPE_CHECKING:
    from castscan.params import Params

# The choices and limits restate `castscan.params`, whose import would triple the start-up time of `--help`.
DatasetArgument = Annotated[Path, typer.Argument(metavar="PATH", help="The directory of images and labels.")]
UnlabeledPolicyOption = Annotated[
    Literal["stop", "healthy", "skip"] | None,
    typer.Option(
        "--unlabelled",
        help="What to do with an image that has no label and no indication that it is defect-free. [default: stop]",
    ),
]
ParamsOption = Annotated[
    Path | None,
    typer.Option("--params", help="A parameters file, e.g. with classes to rename. [default: ./params.yaml, if any]"),
]


def run_check(
    dataset_directory: DatasetArgument,
    use_json: Annotated[bool, typer.Option("--json", help="Print the audit as JSON.")] = False,
    unlabeled_policy: UnlabeledPolicyOption = None,
    sheet_path: Annotated[
        Path | None,
        typer.Option("--sheet", help="Where to save the contact sheet of near-duplicates. [default: a temporary file]"),
    ] = None,
    params_path: ParamsOption = None,
) -> None:
    """Report a dataset's errors and warnings. Exits with 1 if there are errors."""
    from castscan.dataset.audit import audit_directory
    from castscan.dataset.audit.contact_sheet import draw_contact_sheet

    if sheet_path and (
        sheet_path.suffix.lower() not in (".jpg", ".jpeg", ".png")
        or sheet_path.resolve().is_relative_to(dataset_directory.resolve())
    ):
        raise CastscanError(f"--sheet should be a .jpg or .png file outside the dataset, and is {sheet_path}.")
    audit = audit_directory(dataset_directory, _resolve_params(params_path, unlabeled_policy).data)
    if audit.contact_sheet_groups:
        sheet_path = sheet_path or Path(tempfile.mkdtemp(prefix="castscan-")) / "copies.jpg"
        draw_contact_sheet(dataset_directory, audit.contact_sheet_groups, sheet_path, audit.dataset.pixel_range)
    if use_json:
        print(
            json.dumps(
                audit.to_dict() | {"contact_sheet": str(sheet_path) if audit.contact_sheet_groups else None}, indent=2
            )
        )
    else:
        print(
            audit.to_text() + (f"\nThe contact sheet is {sheet_path}" if audit.contact_sheet_groups else ""), flush=True
        )
    audit.diagnostics.raise_on_errors(dataset_directory)
    if not use_json:
        print("No errors.")


def run_convert(
    dataset_directory: DatasetArgument,
    output_directory: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty directory.")],
    label_format: Annotated[Literal["coco", "voc", "yolo"], typer.Option("--to", help="The format to write.")],
    unlabeled_policy: UnlabeledPolicyOption = None,
    filter_name: Annotated[
        Literal["none", "median", "gaussian", "mean", "bilateral", "dct"],
        typer.Option("--filter", help="Apply this denoising filter to every image."),
    ] = "none",
    augmentation_count: Annotated[
        int, typer.Option("--variants", min=0, max=1000, help="Write this many augmented versions of each train image.")
    ] = 0,
    params_path: ParamsOption = None,
) -> None:
    """Write a dataset as COCO, Pascal VOC or YOLO."""
    from castscan.dataset.conversion.converter import convert_dataset
    from castscan.text import format_count

    params = _resolve_params(params_path, unlabeled_policy)
    dataset = convert_dataset(
        dataset_directory, output_directory, label_format, params, filter_name, augmentation_count
    )
    box_count = sum(len(sample.defects) for sample in dataset.samples)
    print(
        f"Wrote {format_count(len(dataset.samples), 'image')} and {format_count(box_count, 'box')} "
        f"to {output_directory}"
    )


def _resolve_params(params_path: Path | None, unlabeled_policy: str | None) -> Params:
    from castscan.params import Params, load_params

    default_path = Path("params.yaml")
    params = load_params(params_path or default_path) if params_path or default_path.is_file() else Params()
    if not unlabeled_policy:
        return params
    return params.model_copy(update={"data": params.data.model_copy(update={"unlabeled_policy": unlabeled_policy})})
