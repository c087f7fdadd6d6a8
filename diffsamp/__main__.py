import sys

from diffsamp.cli import main

sys.exit(main())
