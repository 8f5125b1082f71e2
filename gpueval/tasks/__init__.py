"""All that is particular to a task, in one folder each."""
