"""``python -m cubesr``."""

from cubesr.cli import main

raise SystemExit(main())
