"""The calls that watch a program or read a file. Each picks a source, and loads it on first use."""
