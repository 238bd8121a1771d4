"""The tape, its symptoms, and the blame that leads from a symptom to its origin. No framework is known here."""
