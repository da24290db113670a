"""Drop-ins for other trainers. Each subpackage imports its host; this package imports none."""
