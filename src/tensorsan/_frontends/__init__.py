"""One frontend for each framework. It emits records, and knows no analysis."""
