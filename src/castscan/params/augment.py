"""Augmentation of the training images."""

from pydantic import Field

from castscan.params.section import Section


class AugmentParams(Section):
    augmentation_count: int = Field(30, ge=0, le=1000, alias="copies")
    """The number of augmented versions of each image, in addition to the original."""
    rotation_probability: float = Field(0.5, ge=0, le=1, alias="turn")
    """The fraction of augmented images that are rotated: by any angle where the labels have masks, and by multiples
    of 90 degrees otherwise."""
    scale_jitter: float = Field(0.3, ge=0, le=1, alias="scale")
    """The maximum relative change in an augmented image's size."""
    aspect_ratio_jitter: float = Field(0.2, ge=0, le=1, alias="stretch")
    """The maximum relative change in an augmented image's aspect ratio."""
    intensity_jitter: float = Field(0.2, ge=0, le=1, alias="light")
    """The maximum change in contrast, brightness and gamma."""
    max_hue_shift: float = Field(6, ge=0, le=180, alias="hue")
    """The maximum hue shift, in degrees. Keep it small, because color may be what distinguishes defect classes."""
    blur_probability: float = Field(0.15, ge=0, le=1, alias="blur")
    """The fraction of augmented images that are blurred, by up to 1.3 pixels, so that a drift in focus does not
    cause escapes."""
    noise_probability: float = Field(0.3, ge=0, le=1, alias="noise")
    """The fraction of augmented images that get sensor noise of up to 4 gray levels."""
