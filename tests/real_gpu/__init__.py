"""Checks NVML's readings, and sgpu's figures, against loads of known duty on a real GPU.

docs/real-gpu.md describes the check. `procedure.py` has the order of events, and `steps/` has
the verdicts. `amd/` has the same for AMD's cards, which are only read.

The main process never loads NVML or CUDA, and starts no thread. It forks a child for everything
that calls the driver, so a call that crashes or hangs costs only the steps that needed it.
All times are seconds on the monotonic clock, which every process shares.
"""
