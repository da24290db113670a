"""CRISS: mining and training in turns. docs/criss.md is the manual."""
