"""CRISS: mining and training in turns. docs/mining.md is the manual."""
