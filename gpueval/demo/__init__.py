"""A whole evaluation with no data set and no network: drawn shapes and a tiny SSD trained on such drawings."""
