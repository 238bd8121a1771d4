"""The guard: one cheap check of each step, and a traced replay of the step that goes bad."""
