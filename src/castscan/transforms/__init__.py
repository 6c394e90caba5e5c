"""Image preprocessing, denoising and augmentation."""
