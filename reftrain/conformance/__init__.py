"""The tests that ship: `pytest --pyargs reftrain.conformance`."""
