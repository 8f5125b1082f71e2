"""Why a number is what it is. One module for each family turns a result's evidence into plain content."""
