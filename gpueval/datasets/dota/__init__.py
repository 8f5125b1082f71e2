"""DOTA's layout, and oriented boxes in memory."""
