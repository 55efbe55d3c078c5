"""The ways to run an attention call. Each has `forward` and `backward`, and `plan.py` picks one."""
