"""`python -m rlstore`."""

from rlstore.cli import main

raise SystemExit(main())
