"""The inspection database and its exports."""
