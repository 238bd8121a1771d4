"""The tape: the records that frontends emit, and the session that hands them to analyses."""
