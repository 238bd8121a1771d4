"""The analyses of a tape. They know no framework."""
