"""The sweep and the race of `gpu_check.py`."""
