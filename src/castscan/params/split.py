"""Assignment of image groups to the train, val and test splits."""

from typing import Self

from pydantic import Field, model_validator

from castscan.params.section import Section


class SplitParams(Section):
    val_fraction: float = Field(0.2, gt=0, lt=1, alias="val")
    """The fraction of groups in the val split, on which models and thresholds are selected."""
    test_fraction: float = Field(0.2, gt=0, lt=1, alias="test")
    """The fraction of groups in the test split, which is used only to report results."""
    target_val_fraction: float | None = Field(None, gt=0, lt=1, alias="target_val")
    """Overrides `val` for the target dataset."""
    target_test_fraction: float | None = Field(None, gt=0, lt=1, alias="target_test")
    """Overrides `test` for the target dataset."""
    seed: int = Field(0, ge=0)
    """The random seed for assigning groups to splits."""
    use_predefined_splits: bool = Field(True, alias="keep_given")
    """Whether to keep the dataset's own train, val and test splits. With `false`, castscan assigns every group."""

    def resolve_fractions(self, dataset_name: str) -> Self:
        """Return these parameters with the fractions that apply to `dataset_name`."""
        if dataset_name != "target":
            return self
        return self.model_copy(
            update={
                "val_fraction": self.target_val_fraction or self.val_fraction,
                "test_fraction": self.target_test_fraction or self.test_fraction,
            }
        )

    @model_validator(mode="after")
    def _check_fraction_sum(self) -> Self:
        if any(split.val_fraction + split.test_fraction >= 1 for split in (self, self.resolve_fractions("target"))):
            raise ValueError("`val` and `test` must add up to less than 1, or the train split is empty")
        return self
