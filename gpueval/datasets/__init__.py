"""Files to tables and back, and torch Datasets. No scoring rules."""
