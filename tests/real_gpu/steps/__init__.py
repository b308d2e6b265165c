"""The steps of the check. Each one states what it found, and fails on what would mislead sgpu."""
