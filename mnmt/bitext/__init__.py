"""The text files that `mnmt mine` reads and writes."""
