"""The tables, and the other values that pass between the layers."""
