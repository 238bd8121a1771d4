"""The calls that watch a program or read a file. Each picks a source, and loads it on first use."""

import tensorsan._render  # noqa: F401  # lets the reports show themselves in a notebook
