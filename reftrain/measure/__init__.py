"""Memory meters, state digests, and the listener that turns a run into a record."""
