"""`anynorm.zscore`, against SciPy and against float64."""
