"""Decides which runs a comparison needs, and makes one report of what they show."""
