"""A reader for each file format. It lists where the tensors lie, and reads none of their values."""
