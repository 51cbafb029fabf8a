import sys

from asv_bench.dashboard import main

sys.exit(main())
