"""The `mnmt` command."""
