"""Data types that all packages share: boxes, masks and part ids."""
