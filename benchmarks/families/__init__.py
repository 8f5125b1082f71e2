"""One module for each family of measurements. Its `MEASUREMENTS` are functions that take a `Bench`."""
