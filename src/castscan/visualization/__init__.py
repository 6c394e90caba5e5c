"""Draw records, augmentations and filters as images."""
