"""Runs a Triton `model.py` as a provider. The daemon starts one process for each instance."""
