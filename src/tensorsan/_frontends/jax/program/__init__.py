"""Watches a whole JAX program: each call runs as compiled, and is replayed if a NaN or an Inf goes in or comes out."""
