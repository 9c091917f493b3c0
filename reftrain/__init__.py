"""A conformance suite and reference MoE trainer for FP8 parameter gather.

The public surface is the command line, the pytest options and the file formats. Modules are internal.
"""

__version__ = "0.3.0"
