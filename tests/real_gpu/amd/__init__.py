"""Checks AMD's files in sysfs against each other, and sgpu's figures against those files.

It runs no load, writes to no card, and opens no device file. It decodes the files by itself, so
that it is a second witness for sgpu. `procedure.py` has the order of events.
"""
