"""The check-up of a machine that `mnmt doctor` prints."""
