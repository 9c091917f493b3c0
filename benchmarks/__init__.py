"""What measures the manual's figures. Run each from the repository's root, as `python -m benchmarks.NAME`."""
