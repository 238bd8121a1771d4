"""Sees inside `torch.compile`: counts what each kernel writes, and replays a graph eagerly to explain a bad count."""
