"""Long runs that measure accuracy and speed. Run each as `python -m benchmarks.<name>`."""
