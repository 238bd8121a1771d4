"""Watches NumPy and pandas, to tell where the bad values of an array came from when it enters a framework."""
