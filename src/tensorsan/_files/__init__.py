"""Stored tensors as a source of views: finds checkpoints, lists what they hold, and counts it in bounded memory."""
