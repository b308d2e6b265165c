"""The steps for AMD's cards. Each states what it found, or that the readings could not show it."""
