"""For each framework: its frontend and the blame in one session, from the start of a run to its report."""
