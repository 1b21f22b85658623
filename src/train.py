"""`python -m src.train ...` in a checkout is `pomona train ...`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent))
    from pomona.cli.main import main

    raise SystemExit(main(["train", *sys.argv[1:]]))
