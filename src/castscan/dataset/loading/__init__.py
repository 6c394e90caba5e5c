"""Read a directory of images and labels into a `Dataset`."""
