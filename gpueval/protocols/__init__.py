"""Each benchmark's rules: tables in, `Scores` out. No files and no printing."""
