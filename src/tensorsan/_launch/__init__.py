"""Running a program with every one of its Python processes traced.

The launcher (`supervisor`) starts the command with `boot/` on PYTHONPATH. Each Python process then loads
`boot/sitecustomize.py`, which starts an `agent` once PyTorch is imported. Agents leave their `parts` of the report
in the `mailbox`, a temporary folder, and the launcher `merge`s them.
"""
