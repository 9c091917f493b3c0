"""What ranks on real GPUs run. It is copied next to a copy of the package, so other machines need none installed.

Every process that Megatron spawns imports this file again, so it does nothing when it is imported.
"""

import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    pickle.loads(Path(sys.argv[1]).read_bytes())()
