"""The published studies, repeated on a project's own images."""
