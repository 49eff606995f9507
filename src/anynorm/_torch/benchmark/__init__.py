"""`anynorm.benchmark`. The project's own benchmarks of models use its steps and its timing too."""
