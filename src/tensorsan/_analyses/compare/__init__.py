"""Compares the tapes of two runs, or a run with its own shadow, and says where they part."""
