"""From a launch file to the flags of a run."""
