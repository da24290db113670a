"""The text files that `mnmt mine` and `mnmt embed` read and write."""
